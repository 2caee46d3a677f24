"""Labelled data sets: Decathlon and nnU-Net folders, a pair of plain folders, or a CSV of pairs."""

import json
import logging
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchmpam.errors import InputError, listed
from torchmpam.io import dicom
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.folders import case_name, find_cases, find_masks
from torchmpam.io.tables import PATIENT, read_table
from torchmpam.io.volumes import Source

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    """One labelled scan."""

    name: str
    images: tuple[Source, ...]
    """One for each channel, or one that holds them all."""
    label: Source
    patient: str | None = None
    """Whose it is, if a table says. One patient's scans are never both learned from and scored."""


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
            CSV with the columns ``image`` and ``label``; a tree of DICOM scans with their SEG or RTSTRUCT files;
            or, with ``label_folder``, a folder of scans.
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
        if images and labels:
            dataset = replace(dataset, cases=_paired(images, labels, len(dataset.modalities)))
        elif drawn := dicom.find_labels(path):
            dataset = replace(dataset, cases=_exported(path, drawn))
        else:
            raise InputError(f"{path}: has no imagesTr and labelsTr; if these are the scans, add --label-folder")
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
    series = {files[0]: name for name, files in images.items() if isinstance(files[0], dicom.Series)}
    if not by_name.keys() >= {name.casefold() for name in series.values()}:
        drawn = dicom.paired(
            [each for each in series if isinstance(each, dicom.Series)], dicom.find_labels(label_folder)
        )
        by_name |= {series[scan].casefold(): label for scan, label in drawn.items()}
    if lacking := [name for name in images if name.casefold() not in by_name]:
        raise InputError(f"{label_folder}: has no label for {', '.join(lacking)}; name each label as its scan")
    return tuple(Case(name, files, by_name[name.casefold()]) for name, files in images.items())


def _exported(folder: Path, labels: list[Path]) -> tuple[Case, ...]:
    """From a planning system or an archive, which also hold scans that nothing was drawn on."""
    scans = dicom.find_series(folder)
    pairs = dicom.paired(scans, labels)
    if unused := [each.name for each in scans if each not in pairs] + [
        str(n) for n in labels if n not in pairs.values()
    ]:
        logger.warning("%s: left out, as only a scan or only a label: %s", folder, listed(unused))
    return tuple(Case(scan.name, (scan,), pairs[scan]) for scan in scans if scan in pairs)


def _from_table(path: Path) -> tuple[Case, ...]:
    cases = []
    table = read_table(path, ("image", "label"))
    for row in table.rows:
        images, labels = table.cells(row, "image"), table.cells(row, "label")
        if len(labels) > 1 or not all(images + labels):
            raise InputError(f"{path}: line {row.line} must have each image and one label; fill it in or remove it")
        files = tuple(_located(path.parent, cell) for cell in images)
        patient = next((cell.casefold() for word in PATIENT for cell in table.cells(row, word) if cell), None)
        cases.append(Case(case_name(files[0]), files, _located(path.parent, labels[0]), patient))
    if len(set(cases)) < len(cases):
        raise InputError(f"{path}: lists {Counter(cases).most_common(1)[0][0].images[0]} twice; remove one row")
    if len({case.name for case in cases}) < len(cases):  # Such as a/ct.nii and b/ct.nii.
        cases = [replace(case, name=f"{case.name}-{number}") for number, case in enumerate(cases, 1)]
    return tuple(cases)


def _located(folder: Path, written: str) -> Path:
    return folder / Path(os.path.expandvars(written).replace("\\", "/")).expanduser()
