"""Reading DICOM's labels: segmentations (SEG), and a planning system's contours (RTSTRUCT)."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchmpam.errors import InputError
from torchmpam.io.dicom.frames import LABELS, frames_of, is_dicom, open_dataset
from torchmpam.io.grids import FLIP_LPS, check_shape
from torchmpam.io.segments import Drawing, Segment

_ANATOMY = ("", "ORGAN", "OAR", "AVOIDANCE", "CAVITY")  # Of the types that a planning system gives its regions.
_PIXEL, _MOST_PIXELS = 0.5, 1024  # mm, and along a side: for contours that have no scan to lie on.
_FLAT = 0.05  # In slices: how far a contour's heights may differ.

type Grid = tuple[Sequence[int], np.ndarray]
"""A shape, and an affine to RAS mm."""


def open_label(path: Path) -> Any:
    """The data set of a SEG or an RTSTRUCT; ``None`` for any other file."""
    dataset = open_dataset(path, defer_size=1024) if path.is_file() and is_dicom(path) else {}
    return dataset if dataset.get("Modality") in LABELS else None


def segments(path: Path) -> list[Segment]:
    """None, unless the file is a SEG or an RTSTRUCT."""
    if (dataset := open_label(path)) is None:
        return []
    if dataset.Modality == "SEG":
        return [
            Segment(each.SegmentLabel, each.SegmentNumber) for each in dataset.SegmentSequence if each.SegmentNumber
        ]
    observations = dataset.get("RTROIObservationsSequence", [])
    kinds = {each.ReferencedROINumber: each.get("RTROIInterpretedType") or "" for each in observations}
    return [
        Segment(each.ROIName, int(each.ROINumber), is_anatomy=kinds.get(each.ROINumber, "") in _ANATOMY)
        for each in dataset.StructureSetROISequence
    ]


def is_contours(path: Path) -> bool:
    """Whether the file is an RTSTRUCT, which has no grid of its own."""
    return (dataset := open_label(path)) is not None and dataset.Modality == "RTSTRUCT"


def drawing(path: Path, grid: Grid | None) -> Drawing:
    """Contours are filled on the scan's ``grid`` if they lie in its planes, and else on a fine one of their own."""
    dataset = open_dataset(path)
    return _of_frames(dataset, path) if dataset.Modality == "SEG" else _of_contours(dataset, grid)


def _of_frames(dataset: Any, path: Path) -> Drawing:
    frames, groups = frames_of(dataset, path), dataset.PerFrameFunctionalGroupsSequence
    plane, positions = frames[0].plane, np.stack([frame.position for frame in frames])
    shared, heights = dataset.SharedFunctionalGroupsSequence[0], positions @ plane.normal
    stated = (shared.get("PixelMeasuresSequence") or [{}])[0].get("SpacingBetweenSlices")
    step = _step(heights, abs(float(stated or 0)) or None, frames[0].thickness)
    count, lowest = round(np.ptp(heights) / step), positions[heights.argmin()]
    affine = np.eye(4)
    affine[:3, :2], affine[:3, 3] = plane.steps.T, lowest
    affine[:3, 2] = (positions[heights.argmax()] - lowest) / count if count else step * plane.normal
    shape, levels = (*plane.size, count + 1), (heights - heights.min()) / (affine[:3, 2] @ plane.normal)
    check_shape([max(size, 2) for size in shape])
    pixels = dataset.pixel_array.reshape(len(frames), *plane.size[::-1])

    def is_of(index: int, segment: Segment) -> bool:
        named = groups[index].get("SegmentIdentificationSequence") or shared.get("SegmentIdentificationSequence")
        return not named or named[0].ReferencedSegmentNumber == segment.value

    def fill(index: int, segment: Segment) -> np.ndarray:
        if dataset.SegmentationType == "LABELMAP":
            return segment.value == pixels[index].T
        return dataset.get("MaximumFractionalValue", 0) / 2 < pixels[index].T

    def mask(segment: Segment) -> np.ndarray:
        own = [index for index in range(len(frames)) if is_of(index, segment)]
        return _stacked(shape, levels, own, lambda index: fill(index, segment))

    return Drawing(shape, FLIP_LPS @ affine, mask)


def _of_contours(dataset: Any, grid: Grid | None) -> Drawing:
    from matplotlib.path import Path as Polygon

    owned = [
        (int(region.ReferencedROINumber), points @ FLIP_LPS[:3, :3])
        for region in dataset.get("ROIContourSequence", [])
        for each in region.get("ContourSequence") or []
        if each.ContourGeometricType.startswith("CLOSED") and len(points := _points(each)) > 2
    ]
    contours = [points for _, points in owned]
    if not (contours or grid):
        return Drawing((2, 2, 2), np.eye(4), lambda _: np.zeros((2, 2, 2), bool))
    if grid is None or (axis := _flat_axis(contours, grid[1])) is None:
        grid, axis = _own_grid(contours), 2
    shape, affine, order = tuple(grid[0]), grid[1], [*(each for each in range(3) if each != axis), axis]
    voxels, sizes = [_in_voxels(each, affine)[:, order] for each in contours], np.take(shape, order)
    levels = np.array([each[:, 2].mean() for each in voxels])

    def fill(index: int) -> np.ndarray:
        corners, filled = voxels[index][:, :2], np.zeros(sizes[:2], bool)
        low, high = (np.ceil(each).clip(0, sizes[:2]).astype(int) for each in (corners.min(0), corners.max(0)))
        box = slice(low[0], high[0]), slice(low[1], high[1])
        filled[box] = Polygon(corners).contains_points(np.mgrid[box].reshape(2, -1).T).reshape(high - low)
        return filled

    def mask(segment: Segment) -> np.ndarray:
        own = [index for index, (owner, _) in enumerate(owned) if owner == segment.value]
        return np.moveaxis(_stacked(tuple(sizes), levels, own, fill), 2, axis)

    return Drawing(shape, affine, mask)


def _points(contour: Any) -> np.ndarray:
    """pydicom would make an object of each number, which takes seconds for a patient."""
    numbers = contour.get_item("ContourData").value or []
    return np.array(numbers.rstrip(b"\0 ").split(b"\\") if isinstance(numbers, bytes) else numbers, float).reshape(
        -1, 3
    )


def _stacked(
    shape: tuple[int, ...], levels: np.ndarray, own: Sequence[int], fill: Callable[[int], np.ndarray]
) -> np.ndarray:
    """A mask from some of a file's flat parts, which lie at ``levels`` of the last axis. An overlap is a hole."""
    mask, slices = np.zeros(shape, bool, order="F"), _slices(levels)
    for index in own:
        first, last = slices[round(levels[index], 1)]
        mask[..., max(first, 0) : max(last, 0)] ^= fill(index)[..., None]
    return mask


def _slices(levels: np.ndarray) -> Mapping[float, tuple[int, int]]:
    """The slices that each plane stands for: halfway to the next, unless that gap is wider than those beside it."""
    planes = np.unique([round(each, 1) for each in levels])
    gaps = np.diff(planes)
    beside = np.maximum(np.pad(gaps, (1, 0))[:-1], np.pad(gaps, (0, 1))[1:]).clip(min=1)
    reach = np.pad(np.where(gaps < 1.5 * beside, gaps / 2, 0.5), 1, constant_values=0.5)
    first, last = (np.ceil(each.round(3)).astype(int).tolist() for each in (planes - reach[:-1], planes + reach[1:]))
    return dict(zip(planes.tolist(), zip(first, last, strict=True), strict=True))


def _step(heights: np.ndarray, stated: float | None, thickness: float) -> float:
    """The mm between slices, of which only some may have something drawn."""
    gaps = np.diff(np.sort(heights))
    return min([*gaps[gaps > _FLAT], *filter(None, [stated])], default=thickness or 1.0)


def _in_voxels(points: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return (points - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T


def _flat_axis(contours: Sequence[np.ndarray], affine: np.ndarray) -> int | None:
    spans = np.max([np.zeros(3), *(np.ptp(_in_voxels(each, affine), axis=0) for each in contours)], axis=0)
    return int(spans.argmin()) if spans.min() < 10 * _FLAT else None


def _own_grid(contours: Sequence[np.ndarray]) -> Grid:
    axes = np.linalg.eigh(np.cov(np.concatenate([each - each.mean(0) for each in contours]).T))[1][:, ::-1]
    points, heights = np.concatenate(contours) @ axes, np.array([each.mean(0) @ axes[:, 2] for each in contours])
    low, spans = np.append(points.min(0)[:2], heights.min()), np.append(np.ptp(points, axis=0)[:2], np.ptp(heights))
    steps = np.append([max(_PIXEL, spans[:2].max() / _MOST_PIXELS)] * 2, _step(heights, None, 1.0))
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = axes * steps, axes @ low
    if _flat_axis(contours, affine) is None:
        raise InputError("has contours that are not in parallel planes; export them on the scan's slices")
    return check_shape((spans / steps).round() + 2), affine
