"""Labelled data sets: Decathlon and nnU-Net folders, a pair of plain folders, or a CSV of pairs."""

import json
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchmpam.errors import InputError
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.folders import case_name, find_cases, find_masks
from torchmpam.io.tables import read_table
from torchmpam.io.volumes import Source


@dataclass(frozen=True)
class Case:
    """One labelled scan."""

    name: str
    images: tuple[Source, ...]
    """One for each channel, or one that holds them all."""
    label: Source


@dataclass(frozen=True)
class Dataset:
    """Labelled cases, and what is declared about them."""

    cases: tuple[Case, ...] = ()
    names: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The values of each named label."""
    modalities: tuple[str, ...] = ()
    """One for each channel."""


def read_dataset(path: AnyPath, label_folder: AnyPath | None = None) -> Dataset:
    """Find the labelled cases, without reading their voxels.

    Args:
        path: A folder with ``dataset.json``, or with ``imagesTr`` and ``labelsTr`` (or ``images`` and ``labels``); a
            CSV with the columns ``image`` and ``label``; or, with ``label_folder``, a folder of scans.
        label_folder: The labels of those scans, under the same case names.
    """
    path = Path(path)
    path = path.parent if path.name == "dataset.json" else path
    with reading(path, "a data set"):
        is_table = path.is_file()
    if is_table:
        dataset = replace(declared_in(path.parent), cases=_from_table(path))
    elif label_folder is not None:
        dataset = declared_in(Path(label_folder).parent)
        dataset = replace(dataset, cases=_paired(path, Path(label_folder), len(dataset.modalities)))
    elif not (dataset := declared_in(path)).cases:
        folders = {entry.name.casefold(): entry for entry in path.iterdir()}
        images, labels = (folders.get(f"{word}tr") or folders.get(word) for word in ("images", "labels"))
        if not images or not labels:
            raise InputError(f"{path}: has no imagesTr and labelsTr; if these are the scans, add --label-folder")
        dataset = replace(dataset, cases=_paired(images, labels, len(dataset.modalities)))
    if not dataset.cases:
        raise InputError(f"{path}: lists no cases; add some")
    return dataset


def declared_in(folder: Path) -> Dataset:
    """What a folder's ``dataset.json`` says, in the Decathlon's or nnU-Net's form; nothing if it has none."""
    path = folder / "dataset.json"
    if not path.exists():
        return Dataset()
    with reading(path, "a data set's description"):
        description = json.loads(path.read_bytes())
        channels = description.get("channel_names") or description.get("modality") or {}
        modalities = tuple(str(channels[key]) for key in sorted(channels, key=int))
        cases = [_listed(folder, entry, len(modalities)) for entry in description.get("training", [])]
        if isinstance(files := description.get("dataset"), dict):  # nnU-Net's, for files that lie elsewhere.
            cases = [
                Case(name, tuple(_located(folder, image) for image in own["images"]), _located(folder, own["label"]))
                for name, own in files.items()
            ]
        return Dataset(tuple(cases), _label_names(description.get("labels", {})), modalities)


def _label_names(labels: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    if all(key.isdigit() for key in labels):
        return {str(name): (int(value),) for value, name in labels.items()}
    return {name: tuple(map(int, value if isinstance(value, list) else [value])) for name, value in labels.items()}


def _listed(folder: Path, entry: dict[str, str], channels: int) -> Case:
    image, label = (_located(folder, entry[key]) for key in ("image", "label"))
    name = case_name(image)
    # nnU-Net's first version lists each case without its files' channel numbers.
    numbered = tuple(image.with_name(f"{name}_{k:04}{image.name[len(name) :]}") for k in range(max(channels, 1)))
    return Case(name, numbered if not image.exists() and numbered[0].exists() else (image,), label)


def _paired(image_folder: Path, label_folder: Path, channels: int) -> tuple[Case, ...]:
    images, labels = find_cases([image_folder], max(channels, 1)), find_masks([label_folder])
    by_name = {name.casefold(): file for name, file in labels.items()}
    if lacking := [name for name in images if name.casefold() not in by_name]:
        raise InputError(f"{label_folder}: has no label for {', '.join(lacking)}; name each label as its scan")
    return tuple(Case(name, files, by_name[name.casefold()]) for name, files in images.items())


def _from_table(path: Path) -> tuple[Case, ...]:
    cases = []
    for line, row in read_table(path, ("image", "label")):
        images, labels = row["image"], row["label"]
        if len(labels) > 1 or not all(images + labels):
            raise InputError(f"{path}: line {line} must have each image and one label; fill it in or remove it")
        files = tuple(_located(path.parent, cell) for cell in images)
        cases.append(Case(case_name(files[0]), files, _located(path.parent, labels[0])))
    if len(set(cases)) < len(cases):
        raise InputError(f"{path}: lists {Counter(cases).most_common(1)[0][0].images[0]} twice; remove one row")
    if len({case.name for case in cases}) < len(cases):  # Such as a/ct.nii and b/ct.nii.
        cases = [replace(case, name=f"{case.name}-{number}") for number, case in enumerate(cases, 1)]
    return tuple(cases)


def _located(folder: Path, written: str) -> Path:
    return folder / Path(os.path.expandvars(written).replace("\\", "/")).expanduser()
