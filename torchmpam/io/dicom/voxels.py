"""From a series' frames to an even grid of voxels."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchmpam.errors import InputError, listed
from torchmpam.io import itk
from torchmpam.io.dicom.frames import Frame, open_dataset
from torchmpam.io.dicom.series import EVEN, Series, grouped, heights, is_even
from torchmpam.io.files import reading
from torchmpam.io.grids import FLIP_LPS, Voxels, check_shape

_GAP = 1.5  # A step this many times the slices' thickness, and the usual step, leaves room for a slice that is missing.
_PIXEL_MODULE = ("Rows", "Columns", "NumberOfFrames", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")


def read(series: Series) -> Voxels:
    """Each frame is placed by its own position and scaled by its own slope, so a tilted gantry gives a sheared grid."""
    if series.damaged:
        names = listed([path.name for path in series.damaged])
        raise InputError(f"has {len(series.damaged)} file(s) that are cut short or damaged: {names}; copy them again")
    frames, plane = series.frames, series.frames[0].plane
    check_shape((*plane.size, len(frames)))
    _check_steps(frames)
    planes = _pixels(frames) if is_even(frames) else _evened(frames)
    affine = np.eye(4)
    affine[:3, :2], affine[:3, 3] = plane.steps.T, frames[0].position
    affine[:3, 2] = (frames[-1].position - frames[0].position) / (len(planes) - 1)
    return Voxels(planes.T, FLIP_LPS @ affine)


def _check_steps(frames: Sequence[Frame]) -> None:
    steps = np.diff(heights(frames))
    usual = np.quantile(steps, 0.5, method="lower")
    # Three equal steps in a row are a part of the scan with another spacing.
    alike = np.isclose(steps[1:], steps[:-1], rtol=EVEN)
    middles = np.flatnonzero(alike[1:] & alike[:-1]) + 1
    regular = {*(middles - 1), *middles, *(middles + 1)}
    for index, step in enumerate(steps):
        lower, upper = frames[index : index + 2]
        between = f"{lower.path.name} and {upper.path.name}"
        if step < EVEN * usual or not step:
            raise InputError(f"has different slices at one position, such as {between}; keep one scan in the folder")
        if step > _GAP * max(usual, lower.thickness, upper.thickness) and index not in regular:
            raise InputError(f"has missing slices: {step:g} mm lie between {between}; export it again, whole")


def _evened(frames: Sequence[Frame]) -> np.ndarray:
    """Linear interpolation at about the finest usual step, along the line from the first frame to the last."""
    from scipy import ndimage

    places, positions = heights(frames), np.stack([frame.position for frame in frames])
    places = (places - places[0]) / (places[-1] - places[0])
    count = round(1 / np.quantile(np.diff(places), 0.25, method="lower")) + 1
    check_shape((*frames[0].plane.size, count))
    aside = positions - positions[0] - places[:, None] * (positions[-1] - positions[0])
    planes = _pixels(frames).astype(np.float32, copy=False)
    for pixels, shift in zip(planes, aside @ np.linalg.pinv(frames[0].plane.steps), strict=True):
        if np.abs(shift).max() > EVEN:
            pixels[:] = ndimage.shift(pixels, shift[::-1], order=1, mode="nearest")
    even = np.empty((count, *planes.shape[1:]), np.float32)
    for pixels, source in zip(even, np.interp(np.linspace(0, 1, count), places, range(len(frames))), strict=True):
        lower = min(int(source), len(frames) - 2)
        pixels[:] = planes[lower] + np.float32(source - lower) * (planes[lower + 1] - planes[lower])
    return even


def _pixels(frames: Sequence[Frame]) -> np.ndarray:
    """``(frames, rows, columns)`` rescaled values, in 16 bits for as long as those hold them."""
    size = frames[0].plane.size[::-1]
    planes: np.ndarray = np.empty((len(frames), *size), np.int16)
    for indices in grouped(range(len(frames)), lambda index: frames[index].path):
        with reading(frames[indices[0]].path, "a DICOM image"):
            stored = _decoded(open_dataset(frames[indices[0]].path)).reshape(-1, *size)
        for index in indices:
            (slope, intercept), pixels = frames[index].rescale, stored[frames[index].number[1]]
            values = pixels.astype(np.float32) * np.float32(slope) + np.float32(intercept)
            is_whole = pixels.dtype.kind != "f" and slope.is_integer() and intercept.is_integer()
            if not (is_whole and -(2**15) <= values.min() <= values.max() < 2**15):
                planes = planes.astype(np.float32, copy=False)
            planes[index] = values
    return planes


def _decoded(dataset: Any) -> np.ndarray:
    """pydicom's own decoders for the JPEG of most archives are under the GPL, so ITK's get the bare pixels."""
    from pydicom import Dataset, uid

    syntax = dataset.file_meta.TransferSyntaxUID
    if not syntax.is_compressed:
        return dataset.pixel_array
    bare = Dataset({dataset[key].tag: dataset[key] for key in (*_PIXEL_MODULE, "PixelData") if key in dataset})
    bare.SOPClassUID, bare.SOPInstanceUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage, uid.generate_uid()
    bare.SamplesPerPixel, bare.PhotometricInterpretation = 1, "MONOCHROME2"
    bare.ensure_file_meta()
    bare.file_meta.TransferSyntaxUID = syntax
    with tempfile.TemporaryDirectory() as folder:
        bare.save_as(path := Path(folder, "pixels.dcm"), enforce_file_format=True)
        return itk.dicom_pixels(path)
