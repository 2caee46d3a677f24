"""NIfTI-1 and 2, Analyze and MGH, through nibabel."""

import math
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from torchmpam.io.grids import MILLIMETRES, Voxels, check_length, check_shape, scaled, stated_affine

SUFFIXES = (".nii.gz", ".nii", ".hdr", ".mgz", ".mgh")

_BEST_DEFLATE = 1032  # No gzip file inflates by more than this factor.


def read(path: Path, orientation: str | None, classes: bool = False) -> Voxels:
    """With ``classes``, a fourth or fifth axis is taken for a network's channels, and comes first."""
    image: Any = nib.load(path, mmap=False)
    count = math.prod(image.shape[3:]) if classes else 1
    shape, stored = check_shape(image.shape[:3] if classes else image.shape), Path(image.file_map["image"].filename)
    if count > 1:
        shape = (*shape, count)
        check_shape((shape[0], shape[1], shape[2] * count))
    most = stored.stat().st_size * (_BEST_DEFLATE if stored.suffix.lower() in (".gz", ".mgz") else 1)
    check_length(most, math.prod(shape) * image.get_data_dtype().itemsize)
    affine = image.affine if _is_oriented(image) else stated_affine(orientation, image.header.get_zooms())
    array, slope, intercept = image.dataobj.get_unscaled(), image.dataobj.slope, image.dataobj.inter
    if (slope, intercept) != (1, 0):  # nibabel would scale in float64, which takes twice the memory.
        array = array.astype(np.float32)
        array *= slope
        array += intercept
    array = array.reshape(shape, order="A")
    return Voxels(np.moveaxis(array, -1, 0) if count > 1 else array, scaled(affine, MILLIMETRES.get(_unit(image), 1.0)))


def write(voxels: Voxels, path: Path, like: Path | None) -> None:
    """``like`` is a scan whose unit is kept, so that a program that ignores units lays the two over each other."""
    unit = _unit(nib.load(like)) if like and like.name.lower().endswith(SUFFIXES) else "mm"
    image = nib.Nifti1Image(voxels.array, scaled(voxels.affine, 1 / MILLIMETRES.get(unit, 1.0)))
    image.header.set_xyzt_units(unit)
    image.set_sform(image.affine, "scanner")
    if np.allclose(image.get_qform(), image.affine, atol=1e-4):  # A qform cannot hold a shear.
        image.set_qform(image.affine, "scanner")
    nib.save(image, path)


def _is_oriented(image: Any) -> bool:
    if isinstance(image.header, nib.Nifti1Header):
        return bool(image.header["sform_code"] or image.header["qform_code"])
    return isinstance(image, nib.MGHImage)


def _unit(image: Any) -> str:
    code = int(image.header["xyzt_units"]) % 8 if isinstance(image.header, nib.Nifti1Header) else 0
    return {1: "meter", 3: "micron"}.get(code, "mm")
