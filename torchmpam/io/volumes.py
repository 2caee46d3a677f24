"""Scans in any format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import itk, nifti, nrrd
from torchmpam.io.files import AnyPath, reading, replacing
from torchmpam.io.grids import Voxels

SUFFIXES = nifti.SUFFIXES + nrrd.SUFFIXES + itk.SUFFIXES

_READERS = {(*nifti.SUFFIXES, ".img"): nifti.read, nrrd.SUFFIXES: nrrd.read, itk.SUFFIXES: itk.read_metaimage}
_TORCH_TYPES = (np.uint8, np.int8, np.int16, np.int32, np.float32)


def read_volume(
    path: AnyPath | Sequence[AnyPath], orientation: str | None = None, dtype: torch.dtype | None = torch.float32
) -> Volume:
    """Read NIfTI, Analyze, MGH, NRRD, MetaImage, or a folder with one DICOM series.

    Args:
        path: The scan. Several files on one grid become the channels of one volume.
        orientation: Where the array's axes point, such as ``"RAS"``. It is used only if the header does not say.
        dtype: ``None`` keeps small integer types, which saves memory.
    """
    if isinstance(path, Sequence) and not isinstance(path, str):
        first, *others = (read_volume(each, orientation, dtype) for each in path)
        for each, other in zip(path[1:], others, strict=True):
            if not other.same_grid(first):
                raise InputError(f"{each}: is not on the grid of {path[0]}; resample a case's channels to one grid")
        return first.with_data(torch.stack([first.data, *(other.data for other in others)])) if others else first
    path = Path(path)
    with reading(path, "a 3D scan"):
        readers = [reader for suffixes, reader in _READERS.items() if path.name.lower().endswith(suffixes)]
        if not readers and not path.is_dir():
            raise InputError(f"is of no known format; give {', '.join(SUFFIXES)}, or a DICOM series' folder")
        volume = to_volume((itk.read_series if path.is_dir() else readers[0])(path, orientation))
    return volume if dtype is None else volume.to(dtype)


def to_volume(voxels: Voxels) -> Volume:
    """In a type and byte order that torch computes with."""
    if voxels.array.dtype.kind not in "buif":
        raise InputError(f"holds {voxels.array.dtype} voxels, not plain numbers; save it in grey values")
    native = voxels.array.dtype.newbyteorder("=")
    array = np.require(voxels.array, native if native in _TORCH_TYPES else np.float32, "W")
    return Volume(torch.from_numpy(array), torch.from_numpy(voxels.affine))


def write_volume(volume: Volume, path: AnyPath, like: AnyPath | None = None) -> None:
    """Write NIfTI, whole or not at all. Its unit is that of the scan ``like``, or else mm."""
    if not str(path).lower().endswith((".nii", ".nii.gz")):
        raise InputError(f"{path}: volumes are written as NIfTI; end the name with .nii.gz")
    array = np.asarray(volume)
    array = np.moveaxis(array, 0, -1) if array.ndim == 4 else array
    with replacing(path) as scratch:
        voxels = Voxels(array.view(np.uint8) if array.dtype == bool else array, volume.affine.numpy())
        nifti.write(voxels, scratch, Path(like) if like else None)
