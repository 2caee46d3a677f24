"""An organ's mask, from a label map, named segments, a mesh or a network's output."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.resampling import resample_mask
from torchmpam.geometry.volume import Volume
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.io import dicom, nrrd, predictions, surfaces
from torchmpam.io.files import AnyPath, naming, reading
from torchmpam.io.organ import Organ, as_number, find_name, is_ignore
from torchmpam.io.segments import Segment
from torchmpam.io.volumes import read_volume

type Role = Literal["reference", "prediction", "start"]


class Label(NamedTuple):
    """Two boolean masks on one grid."""

    mask: Volume
    ignored: Volume | None = None
    """What was not drawn, and so is neither organ nor background; ``None`` if there is no such voxel."""

    def on(self, grid: Volume) -> Label:
        """Placed on another grid by world coordinates."""
        return Label(resample_mask(self.mask, grid), self.ignored and resample_mask(self.ignored, grid))


def read_mask(
    path: AnyPath,
    organ: Organ | None = None,
    grid: Volume | None = None,
    orientation: str | None = None,
    role: Role = "reference",
) -> Volume:
    """Read a boolean mask, which may be empty.

    Args:
        path: A label map, a ``.seg.nrrd``, a DICOM SEG or RTSTRUCT, or a closed mesh.
        organ: Which labels are meant.
        grid: The mask is placed on this by world coordinates, and must overlap it. A mesh or an ``.npz`` needs it.
        orientation: For a header that has none.
        role: A prediction or a start may also be a network's probabilities or logits. If it holds only 0 and 1, that
            is the organ, whatever the labels. A start with several organs needs labels.
    """
    label = read_label(path, organ or Organ(), grid, orientation, role)
    return label.mask if grid is None else placed(label, grid, path).mask


def read_label(
    path: AnyPath,
    organ: Organ,
    grid: Volume | None,
    orientation: str | None,
    role: Role = "reference",
    is_of_several: Callable[[], bool] = bool,
) -> Label:
    """As :func:`read_mask`, but on the file's own grid, if it has one, and with what is ignored.

    ``is_of_several`` is asked, of a prediction that holds only 0 and 1, whether its method predicts other labels too.
    """
    with reading(path, "a label"):
        if Path(path).suffix.lower() in surfaces.SUFFIXES:
            surface = surfaces.read_surface(path)
            if grid is None or not surface.topology.is_watertight:
                raise InputError("is a mesh, which as a label must be closed, and have a scan to lie on")
            if not (mask := surface_to_mask(surface, grid)).data.any() and role != "prediction":
                raise _apart()
            return Label(mask)
        if segments := segments_in(path):
            label = segment_labels(Path(path), segments, grid)(organ)
        elif role == "reference":
            label = _from_map(read_volume(path, orientation, dtype=None), organ)
        else:
            decision = predictions.read_prediction(path, organ, grid, orientation)
            label = Label(_from_decision(decision, organ, role, is_of_several))
        if grid is not None and role != "start":
            check_header(label.mask, grid)
        return label


def placed(label: Label, grid: Volume, path: AnyPath) -> Label:
    """A file's label on the grid of its scan, which it must overlap unless it is empty."""
    moved = label.on(grid)
    if not moved.mask.data.any() and label.mask.data.any():
        with naming(path):
            raise _apart()
    return moved


def check_names(path: AnyPath, organ: Organ) -> None:
    """Refuse, from a file's header alone, labels that cannot be looked up in it."""
    with naming(path):
        with reading(path, "a label"):
            if segments := segments_in(path):
                _chosen(segments, organ)
                return
        if Path(path).suffix.lower() not in surfaces.SUFFIXES:
            organ.values()


def predicted_mask(prediction: Volume) -> Volume:
    """The organ in a network's output that has no other: a mask, probabilities or logits, in one channel or two."""
    return _from_decision(predictions.decide(prediction, Organ()), Organ(), "start", bool)


def _apart() -> InputError:
    return InputError("does not overlap its image in world space; check that the two belong together")


def check_header(mask: Volume, grid: Volume) -> None:
    """An array of its scan's very shape was almost surely made on that scan, so its header should agree."""
    if mask.shape != grid.shape:
        return
    # Its axes may run the other way, so each corner need only be at some corner of the scan.
    apart = float(torch.cdist(mask.corners, grid.corners).amin(1).max())
    if apart > float((grid.corners[-1] - grid.corners[0]).norm()):
        raise _apart()
    if apart > float(grid.spacing.min()) / 2:
        own, other = (
            f"origin {_rounded(each.affine[:3, 3])} and spacing {_rounded(each.spacing)}" for each in (mask, grid)
        )
        raise InputError(
            f"has the array shape of its image, but their headers disagree by up to {apart:.3g} mm: {own}, "
            f"against {other}; give it the image's header, or resample it to the image's grid"
        )


def _rounded(values: Tensor) -> str:
    return f"({', '.join(f'{value:.5g}' for value in values.tolist())})"


def whole_numbers(voxels: Tensor) -> Tensor:
    """A label's values, which may have gone through floats."""
    return voxels.nan_to_num(0.0).round() if voxels.is_floating_point() else voxels


def _from_map(volume: Volume, organ: Organ) -> Label:
    voxels = whole_numbers(volume.data)
    ignored, highest = _any_of(voxels, organ.ignored), int(voxels.max())
    # Many editors save one structure as 0 and 255, whatever number the data set gives it.
    is_binary = highest == 255 and len(set(organ.declared.values())) <= 1 and torch.equal(voxels == 255, voxels != 0)
    mask = _any_of(voxels, organ.values()) if organ.labels and not is_binary else (voxels != 0) & ~ignored
    return Label(volume.with_data(mask), volume.with_data(ignored) if organ.ignored and ignored.any() else None)


def _from_decision(
    decision: predictions.Decision, organ: Organ, role: Role, is_of_several: Callable[[], bool]
) -> Volume:
    classes = decision.classes
    if classes.data.dtype == torch.bool:
        return classes
    if not decision.has_several:
        is_another = organ.labels and 1 not in _values_if_named(organ) and is_of_several()
        return classes.with_data(classes.data.bool() & (not is_another))
    mask = _from_map(classes, organ).mask
    if role == "start" and not organ.labels and len(classes.data[mask.data].unique()) > 1:
        raise InputError("has several non-zero values; choose the organ's with --label")
    return mask


def _values_if_named(organ: Organ) -> list[int]:
    """Names from a Slicer segmentation have no values in another file."""
    return organ.values() if organ.names or all(map(as_number, organ.labels)) else [1]


def segments_in(path: AnyPath) -> list[Segment]:
    """Those of a Slicer segmentation, a DICOM SEG or an RTSTRUCT; none for any other file."""
    return nrrd.segments(Path(path)) or dicom.segments(Path(path))


def segment_labels(path: Path, segments: list[Segment], grid: Volume | None) -> Callable[[Organ], Label]:
    """Reads a file of segments once, for any number of organs. Contours are filled on the ``grid`` of their scan."""
    is_nrrd = path.name.lower().endswith(nrrd.SUFFIXES)
    drawing = (
        nrrd.drawing(path) if is_nrrd else dicom.drawing(path, (grid.shape, grid.affine.numpy()) if grid else None)
    )

    def union(chosen: Iterable[Segment]) -> Volume:
        mask = np.zeros(drawing.shape, bool, order="F")
        for segment in chosen:
            mask |= drawing.mask(segment)
        return Volume(torch.from_numpy(mask), torch.from_numpy(drawing.affine))

    def label_of(organ: Organ) -> Label:
        mask, ignored = union(_chosen(segments, organ)), union(each for each in segments if is_ignore(each.name))
        return Label(mask, ignored.with_data(ignored.data & ~mask.data) if ignored.data.any() else None)

    return label_of


def _chosen(segments: list[Segment], organ: Organ) -> list[Segment]:
    segments = [segment for segment in segments if not is_ignore(segment.name)]
    names, chosen = (
        [each.name for each in segments],
        [each for each in segments if each.is_anatomy and not organ.labels],
    )
    for label in organ.labels:
        if (number := as_number(label)) is None:
            chosen += [segment for segment in segments if segment.name == find_name(label, names)]
        else:
            chosen += [segment for segment in segments if segment.value == number]
            if len({segment.layer for segment in segments if segment.value == number}) > 1:
                raise InputError(f"has value {number} on several layers; choose by name, from {', '.join(names)}")
    return chosen


def _any_of(voxels: Tensor, values: Iterable[int]) -> Tensor:
    mask = torch.zeros_like(voxels, dtype=torch.bool)
    for value in values:
        if voxels.is_floating_point() or value <= torch.iinfo(voxels.dtype).max:
            mask |= voxels == value
    return mask
