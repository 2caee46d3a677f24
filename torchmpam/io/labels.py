"""An organ's mask, from a label map, a Slicer segmentation or a mesh."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.resampling import resample_mask
from torchmpam.geometry.volume import Volume
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.io import nifti, nrrd, surfaces
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.volumes import read_volume, to_volume

type Role = Literal["reference", "prediction", "start"]


@dataclass(frozen=True)
class Organ:
    """Which part of a label file is meant.

    Args:
        labels: Names or values, whose union it is. With none, it is all that is not zero.
        names: The values that each name stands for, as a data set declares them.
    """

    labels: Sequence[str | int] = ()
    names: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def values(self) -> list[int]:
        """The values meant in a plain label map."""
        values: list[int] = []
        for label in self.labels:
            number = _number(label)
            values += self.names[_find(label, self.names)] if number is None else [number]
        if 0 in values:
            raise InputError("label 0 is the background; choose an organ with --label")
        return values

    def identity(self) -> tuple[str, int]:
        """A name for the organ, and its number in a label map of several."""
        by_value = {values: name for name, values in self.names.items()}
        names = [
            str(label) if (number := _number(label)) is None else by_value.get((number,), f"label {number}")
            for label in self.labels
        ]
        has_values = bool(self.labels) and (bool(self.names) or all(map(_number, self.labels)))
        return " + ".join(names) or "organ", min(self.values()) if has_values else 1


def read_mask(
    path: AnyPath,
    organ: Organ | None = None,
    grid: Volume | None = None,
    orientation: str | None = None,
    role: Role = "reference",
) -> Volume:
    """Read a boolean mask, which may be empty.

    Args:
        path: A label map, a ``.seg.nrrd`` or a closed mesh.
        organ: Which labels are meant.
        grid: The mask is placed on this by world coordinates. A mesh needs it.
        orientation: For a header that has none.
        role: In a prediction or a start with one non-zero value, that is the organ, whatever the labels. A start with
            several needs labels, and may also be a network's probabilities or logits. What is not empty must overlap
            the grid, unless it is a prediction to be scored.
    """
    path, organ = Path(path), organ or Organ()
    with reading(path, "a label"):
        if path.suffix.lower() in surfaces.SUFFIXES:
            surface = surfaces.read_surface(path)
            if grid is None or not surface.topology.is_closed:
                raise InputError("is a mesh, which as a label must be closed, and have a scan to lie on")
            mask, has_organ = surface_to_mask(surface, grid), True
        else:
            if segments := nrrd.segments(path):
                mask = _from_segments(path, segments, organ)
            else:
                mask = _from_map(_read_map(path, orientation, role), organ, role)
            has_organ = bool(mask.data.any())
            mask = mask if grid is None else resample_mask(mask, grid)
        if role != "prediction" and has_organ and not mask.data.any():
            raise InputError("does not overlap its image in world space; check that the two belong together")
    return mask


def predicted_mask(prediction: Volume) -> Volume:
    """The organ in a network's output that has no other: a mask, probabilities or logits, in one channel or two."""
    return _from_map(prediction, Organ(), "start")


def _read_map(path: Path, orientation: str | None, role: Role) -> Volume:
    if role == "start" and path.name.lower().endswith(nifti.SUFFIXES):
        return to_volume(nifti.read(path, orientation, classes=True))
    return read_volume(path, orientation, dtype=None)


def _from_map(volume: Volume, organ: Organ, role: Role) -> Volume:
    volume = _decided(volume) if role == "start" else volume
    voxels = volume.data.nan_to_num(0.0).round() if volume.data.is_floating_point() else volume.data
    anything, highest = voxels != 0, int(voxels.max())
    # Many editors save one structure as 0 and 255, whatever number the data set gives it.
    may_be_binary = role != "reference" or (highest == 255 and len(set(organ.names.values()) - {(0,)}) <= 1)
    if may_be_binary and torch.equal(voxels == highest, anything):
        return volume.with_data(anything)
    if not organ.labels:
        if role == "start" and highest:
            raise InputError(
                "has several non-zero values; choose the organ's with --label, or scale probabilities to 1"
            )
        return volume.with_data(anything)
    return volume.with_data(_any_of(voxels, [value for value in organ.values() if value <= highest]))


def _decided(volume: Volume) -> Volume:
    """A label map as it is, or else the likeliest class of a network's output. Rounding decides one probability."""
    values = volume.channels.nan_to_num(0.0).squeeze(0)
    are_logits = values.is_floating_point() and values.min() < -0.5 and bool(values.frac().any())
    if values.ndim == 3:
        return volume.with_data(values > 0 if are_logits else values)
    if not are_logits and (values.sum(0) - 1).abs().mean() > 0.02:
        raise InputError("has channels that are neither logits nor probabilities that sum to 1; save the organ's alone")
    return volume.with_data(values.max(0).indices)


def _from_segments(path: Path, segments: list[nrrd.Segment], organ: Organ) -> Volume:
    layers, names = to_volume(nrrd.read(path, None, layers=True)), [segment.name for segment in segments]
    chosen = [] if organ.labels else segments
    for label in organ.labels:
        if (number := _number(label)) is None:
            chosen += [segment for segment in segments if segment.name == _find(label, names)]
        else:
            chosen += [segment for segment in segments if segment.value == number]
            if len({segment.layer for segment in segments if segment.value == number}) > 1:
                raise InputError(f"has value {number} on several layers; choose by name, from {', '.join(names)}")
    mask = torch.zeros(layers.shape, dtype=torch.bool)
    for segment in chosen:
        mask |= layers.data[segment.layer] == segment.value
    return layers.with_data(mask)


def _any_of(voxels: Tensor, values: Iterable[int]) -> Tensor:
    mask = torch.zeros_like(voxels, dtype=torch.bool)
    for value in values:
        mask |= voxels == value
    return mask


def _number(label: str | int) -> int | None:
    return int(float(label)) if re.fullmatch(r"\d+(\.0*)?", str(label).strip()) else None


def _find(label: str | int, names: Iterable[str]) -> str:
    """The name that a user means, whatever its letter case and its spaces, hyphens or underscores."""
    known = {re.sub(r"[\s_-]", "", name).casefold(): name for name in names}
    found = known.get(re.sub(r"[\s_-]", "", str(label)).casefold())
    if found is None:
        fix = f"choose from {', '.join(known.values())}" if known else "no names are declared, so give its number"
        raise InputError(f"there is no label {label!r}; {fix}")
    return found
