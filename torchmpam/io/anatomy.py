"""The structures that a set of label files holds, and all of a file's structures in one reading."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from torchmpam.errors import InputError
from torchmpam.geometry.resampling import resample_mask
from torchmpam.geometry.volume import Volume, label_type
from torchmpam.io import predictions, surfaces
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.labels import (
    Label,
    Role,
    check_header,
    placed,
    predicted_mask,
    read_label,
    segment_labels,
    segments_in,
    whole_numbers,
)
from torchmpam.io.organ import Organ, is_ignore
from torchmpam.io.segments import Segment
from torchmpam.io.volumes import read_volume

MOST_STRUCTURES = 1000


class LabelMap(NamedTuple):
    """Several structures on one grid."""

    classes: Volume
    """Each voxel's structure, numbered from 1 in the order in which they were asked for."""
    ignored: Volume | None = None
    """What was not drawn."""

    def of(self, index: int) -> Label:
        """One structure's, counting from 0."""
        return Label(self.classes.with_data(self.classes.data == index + 1), self.ignored)

    def placed(self, grid: Volume, path: AnyPath) -> LabelMap:
        """A file's structures on the grid of its scan, which they must overlap."""
        return LabelMap(*placed(Label(*self), grid, path))

    def on(self, grid: Volume) -> LabelMap:
        return LabelMap(resample_mask(self.classes, grid), self.ignored and resample_mask(self.ignored, grid))


def structures_in(paths: Iterable[AnyPath], organ: Organ, separate: bool, orientation: str | None) -> list[Organ]:
    """The union of a user's labels, or each by itself if ``separate``; with none, each that the files have."""
    if organ.labels:
        return [replace(organ, labels=[label]) for label in dict.fromkeys(organ.labels)] if separate else [organ]
    held = [_labels_in(path, organ, orientation) for path in paths]
    labels = sorted({label for own in held for label in own if isinstance(label, int)})
    named = dict.fromkeys(label for own in held for label in own if isinstance(label, str))
    if len(labels) + len(named) > MOST_STRUCTURES:
        raise InputError(f"the labels have over {MOST_STRUCTURES} different values; check that they are not scans")
    # Editors give a file's only structure any name or number, such as 255.
    if max(map(len, held), default=0) <= 1 and len(organ.declared_values) <= 1:
        return [organ]
    structures: list[Organ] = [replace(organ, labels=[value]) for value in labels]
    for name in named:
        if not any(each.is_named(name) for each in structures):
            structures.append(replace(organ, labels=[name]))
    return structures or [organ]


def identities(structures: Sequence[Organ]) -> list[tuple[str, int]]:
    """Each one's name and number. If two would share a number, all are counted from 1."""
    names, values = zip(*(each.identity() for each in structures), strict=True)
    return list(zip(names, values if len(set(values)) == len(values) else range(1, len(names) + 1), strict=True))


def read_structures(
    path: AnyPath, structures: Sequence[Organ], grid: Volume | None, orientation: str | None, role: Role = "reference"
) -> LabelMap:
    """As :func:`read_label`, for several. A voxel that two segments share goes to the smaller."""
    if len(structures) == 1:
        mask, ignored = read_label(path, structures[0], grid, orientation, role)
        return LabelMap(mask.to(torch.uint8), ignored)
    with reading(path, "a label"):
        if Path(path).suffix.lower() in surfaces.SUFFIXES:
            raise InputError("is a mesh, which can hold only one structure; choose one with --label")
        if segments := segments_in(path):
            labels = _from_segments(Path(path), segments, structures, grid)
        elif role == "reference":
            labels = _from_values(read_volume(path, orientation, dtype=None), structures)
        else:
            everything = replace(structures[0], labels=[value for each in structures for value in _values(each)])
            labels = _from_values(predictions.read_prediction(path, everything, grid, orientation).classes, structures)
        if grid is not None and role != "start":
            check_header(labels.classes, grid)
        return labels


def predicted_classes(prediction: Volume, values: Sequence[int]) -> Volume:
    """Which of the structures with these values each voxel of a network's output is, numbered from 1."""
    if len(values) == 1:
        return predicted_mask(prediction).to(torch.uint8)
    if 1 < len(prediction.channels) <= max(values):
        raise InputError(
            f"the prediction needs a channel for each label from 0 to {max(values)}, got {len(prediction.channels)}"
        )
    classes = predictions.decide(prediction, Organ(values)).classes
    if classes.data.dtype == torch.bool and classes.data.any():
        raise InputError("the prediction is of one structure, but the atlas has several; give a label map of them")
    return _from_values(classes.to("cpu"), [Organ([value]) for value in values]).classes


def _labels_in(path: AnyPath, organ: Organ, orientation: str | None) -> list[int] | list[str]:
    """A file that cannot be read has none here; reading its case says why."""
    with suppress(InputError), reading(path, "a label"):
        if Path(path).suffix.lower() in surfaces.SUFFIXES:
            return []
        if segments := segments_in(path):
            return [segment.name for segment in segments if segment.is_anatomy and not is_ignore(segment.name)]
        voxels = whole_numbers(read_volume(path, orientation, dtype=None).in_memory_order().data)
        return [value for value in map(int, voxels[voxels > 0].unique()) if value not in organ.ignored]
    return []


def _values(structure: Organ) -> list[int]:
    try:
        return structure.values()
    except InputError:
        raise InputError(f"has no segment names, so {structure.labels[0]!r} means nothing in it") from None


def _from_values(volume: Volume, structures: Sequence[Organ]) -> LabelMap:
    numbers = {value: number for number, each in enumerate(structures, 1) for value in _values(each)}
    ignored, voxels = structures[0].ignored, whole_numbers(volume.data).int()
    table = torch.zeros(max(*numbers, *ignored, 0) + 2, dtype=label_type(len(structures)))
    table[list(numbers)] = torch.tensor(list(numbers.values()), dtype=table.dtype)
    unknown = torch.isin(voxels, torch.tensor(ignored)) if ignored else None
    classes = volume.with_data(table[voxels.clamp_(0, len(table) - 1)])
    return LabelMap(classes, volume.with_data(unknown) if unknown is not None and unknown.any() else None)


def _from_segments(path: Path, segments: list[Segment], structures: Sequence[Organ], grid: Volume | None) -> LabelMap:
    label_of, voxels = segment_labels(path, segments, grid), {}
    names = [[segment.name for segment in segments if structure.is_named(segment.name)] for structure in structures]
    for number, (structure, own) in enumerate(zip(structures, names, strict=True), 1):
        if own or not any(names):  # Numbers differ from file to file, so they count only where no name is known.
            with suppress(InputError):  # This case lacks the structure.
                voxels[number] = label_of(replace(structure, labels=own or structure.labels)).mask.data.nonzero()
    blank, ignored = label_of(Organ([next(each.name for each in segments if not is_ignore(each.name))]))
    classes = torch.zeros_like(blank.data, dtype=label_type(len(structures)))
    for number in sorted(voxels, key=lambda number: -len(voxels[number])):
        classes[voxels[number].unbind(1)] = number
    return LabelMap(blank.with_data(classes), ignored and ignored.with_data(ignored.data & (classes == 0)))
