"""Scans in any format."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import dicom, itk, nifti, nrrd
from torchmpam.io.files import AnyPath, reading, replacing
from torchmpam.io.grids import Voxels

SUFFIXES = nifti.SUFFIXES + nrrd.SUFFIXES + itk.SUFFIXES

type Source = Path | dicom.Series
"""Where one volume is stored."""

_NIFTI = (*nifti.SUFFIXES, ".img")
_TORCH_TYPES = (np.uint8, np.int8, np.int16, np.int32, np.float32)


def read_volume(
    path: AnyPath | Sequence[AnyPath],
    orientation: str | None = None,
    dtype: torch.dtype | None = torch.float32,
    channels: int = 1,
) -> Volume:
    """Read NIfTI, Analyze, MGH, NRRD, MetaImage or DICOM.

    Args:
        path: The scan: a file, a folder with one DICOM series, or a case from :func:`find_cases`. Several on one grid
            become the channels of one volume.
        orientation: Where the array's axes point, such as ``"RAS"``. It is used only if the header does not say.
        dtype: ``None`` keeps small integer types, which saves memory.
        channels: How many a single file's fourth axis may hold, as the sequences in the Decathlon's images.
    """
    paths = list(path) if isinstance(path, Sequence) and not isinstance(path, str) else [path]
    has_channels = len(paths) == 1 and channels > 1 and count_channels(paths[0]) == channels
    first, *others = (_read(each, orientation, has_channels) for each in paths)
    for each, other in zip(paths[1:], others, strict=True):
        if not other.same_grid(first):
            raise InputError(f"{each}: is not on the grid of {paths[0]}; resample a case's channels to one grid")
    volume = first.with_data(torch.stack([first.data, *(other.data for other in others)])) if others else first
    return volume if dtype is None else volume.to(dtype)


def read_channels(path: AnyPath, orientation: str | None) -> Volume:
    """A file with any number of channels, as it is stored."""
    return _read(path, orientation, count_channels(path) > 1)


def count_channels(path: AnyPath) -> int:
    """How many a file's header gives it."""
    with reading(path, "a 3D scan"):
        if _has_suffix(path, _NIFTI):
            return nifti.count_channels(Path(path))
        return nrrd.count_layers(Path(path)) if _has_suffix(path, nrrd.SUFFIXES) else 1


def stored_in(path: AnyPath) -> list[Path]:
    """The files that hold a scan, a label or an atlas: a header comes with its voxels, and a folder with its files."""
    if isinstance(path, dicom.Series):
        return path.files
    path = Path(path)
    if path.is_dir():
        return sorted(file for file in path.rglob("[!.]*") if file.is_file())
    if path.suffix.lower() in (".hdr", ".img"):
        return sorted(file for file in path.parent.iterdir() if file.stem == path.stem and file.is_file())
    if path.suffix.lower() in (".nhdr", ".mhd") and path.is_file():
        with path.open(errors="replace") as header:
            named = re.search(r"(?im)^(?:data ?file:|ElementDataFile *=) *(.+?) *$", header.read(2**20))
        return [path, *([path.parent / named[1]] if named and named[1].upper() != "LOCAL" else [])]
    return [path]


def _read(path: AnyPath, orientation: str | None, has_channels: bool) -> Volume:
    with reading(path, "a 3D scan"):
        if _has_suffix(path, _NIFTI):
            return to_volume(nifti.read(Path(path), orientation, has_channels))
        if _has_suffix(path, nrrd.SUFFIXES):
            return to_volume(nrrd.read(Path(path), orientation, has_channels))
        if _has_suffix(path, itk.SUFFIXES):
            return to_volume(itk.read_metaimage(Path(path)))
        if Path(path).is_file() and not dicom.is_dicom(Path(path)):
            raise InputError(f"is of no known format; give {', '.join(SUFFIXES)}, or DICOM")
        return to_volume(dicom.read(path if isinstance(path, dicom.Series) else dicom.only_series(Path(path))))


def _has_suffix(path: AnyPath, suffixes: tuple[str, ...]) -> bool:
    return Path(path).name.lower().endswith(suffixes) and not Path(path).is_dir()


def to_volume(voxels: Voxels) -> Volume:
    """In a type and byte order that torch computes with."""
    if voxels.array.dtype.kind not in "buif":
        raise InputError(f"holds {voxels.array.dtype} voxels, not plain numbers; save it in grey values")
    native = voxels.array.dtype.newbyteorder("=")
    array = np.require(voxels.array, native if native in _TORCH_TYPES else np.float32, "W")
    return Volume(torch.from_numpy(array), torch.from_numpy(voxels.affine))


def write_volume(volume: Volume, path: AnyPath, like: AnyPath | None = None) -> None:
    """Write NIfTI, whole or not at all. It takes the unit and the header's placing of the scan ``like``."""
    if not str(path).lower().endswith((".nii", ".nii.gz")):
        raise InputError(f"{path}: volumes are written as NIfTI; end the name with .nii.gz")
    array = np.asarray(volume)
    array = np.moveaxis(array, 0, -1) if array.ndim == 4 else array
    with replacing(path) as scratch:
        voxels = Voxels(array.view(np.uint8) if array.dtype == bool else array, volume.affine.numpy())
        nifti.write(voxels, scratch, Path(like) if like else None)
