"""MetaImage files and compressed DICOM pixels, through SimpleITK."""

import math
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from torchmpam.io.grids import FLIP_LPS, Voxels, check_length, check_shape

SUFFIXES = (".mha", ".mhd")


def read_metaimage(path: Path) -> Voxels:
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


def dicom_pixels(path: Path) -> np.ndarray:
    """``(frames, rows, columns)`` of a DICOM file in any transfer syntax."""
    return _sitk().GetArrayFromImage(_header(path, "GDCMImageIO").Execute())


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
