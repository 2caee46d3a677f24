"""MetaImage files and DICOM series, through SimpleITK."""

import math
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from torchmpam.errors import InputError
from torchmpam.io.grids import FLIP_LPS, Voxels, check_length, check_shape

SUFFIXES = (".mha", ".mhd")


def read_metaimage(path: Path, orientation: str | None) -> Voxels:
    """The format's own default is LPS, so a header always has an orientation."""
    reader = _header(path, "MetaImageIO")
    check_shape((*reader.GetSize(), reader.GetNumberOfComponents()))
    width = _sitk().Image(1, 1, reader.GetPixelID()).GetSizeOfPixelComponent()
    _check_metaimage_length(path, width * math.prod(reader.GetSize()))
    return _voxels(reader.Execute())


def _check_metaimage_length(path: Path, needed: int) -> None:
    """ITK would fill in, without a word, what a compressed file lacks."""
    with path.open("rb") as file:
        head = file.read(2**16)
    place = re.search(rb"ElementDataFile *= *(.*?) *\r?\n", head + b"\n")
    if not place or not re.search(rb"CompressedData *= *[Tt1]", head[: place.start()]):
        return
    is_local = place[1].upper() == b"LOCAL"
    inflater, length = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
    with (path if is_local else path.parent / os.fsdecode(place[1])).open("rb") as file:
        file.seek(place.end() if is_local else 0)
        while length < needed and (chunk := file.read(2**14)):
            length += len(inflater.decompress(chunk))
    check_length(length, needed)


def series_in(folder: Path) -> tuple[str, ...]:
    """The identifiers of the DICOM series whose slices lie directly in a folder."""
    return tuple(_sitk().ImageSeriesReader.GetGDCMSeriesIDs(str(folder)))


def read_series(folder: Path, orientation: str | None) -> Voxels:
    """The slices are placed by their positions, so neither their names nor a tilted gantry matters."""
    reader, series = _sitk().ImageSeriesReader(), series_in(folder)
    if len(series) != 1:
        cause = f"holds {len(series)} DICOM series; put each in its own folder" if series else "holds no DICOM series"
        raise InputError(cause)
    names = reader.GetGDCMSeriesFileNames(str(folder), series[0])
    headers = [_header(Path(name), "GDCMImageIO") for name in names]
    if len(headers) == 1:  # One file with many frames.
        check_shape((*headers[0].GetSize(), headers[0].GetNumberOfComponents()))
        return _voxels(headers[0].Execute())
    check_shape((*headers[0].GetSize()[:2], len(names), headers[0].GetNumberOfComponents()))
    steps = np.diff([header.GetOrigin() for header in headers], axis=0)
    gaps = np.linalg.norm(steps, axis=1)
    if gaps.min() < 1e-3:
        raise InputError("has several slices at one position, as a 4D series does; keep one phase in the folder")
    if np.linalg.norm(steps - steps.mean(0), axis=1).max() > 0.1 * gaps.min():
        raise InputError(
            f"has missing slices: the gaps are {gaps.min():g} to {gaps.max():g} mm; export it again, whole"
        )
    # Read one by one, as each slice may have its own scale slope.
    planes = [_voxels(header.Execute()) for header in headers]
    affine = planes[0].affine
    affine[:3, 2] = FLIP_LPS[:3, :3] @ steps.mean(0)
    return Voxels(np.concatenate([plane.array.T for plane in planes]).T, affine)


def _sitk() -> Any:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    return SimpleITK


def _header(path: Path, format_name: str) -> Any:
    reader = _sitk().ImageFileReader()
    reader.SetImageIO(format_name)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _voxels(image: Any) -> Voxels:
    size, affine = image.GetDimension(), np.eye(4)
    affine[:3, :3] = (np.reshape(image.GetDirection(), (size, size)) * image.GetSpacing())[:3, :3]
    affine[:3, 3] = image.GetOrigin()[:3]
    return Voxels(_sitk().GetArrayFromImage(image).T.reshape(image.GetSize()[:3], order="A"), FLIP_LPS @ affine)
