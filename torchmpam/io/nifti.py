"""NIfTI-1 and 2, Analyze and MGH, through nibabel."""

import math
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from torchmpam.io.grids import Voxels, check_length, check_shape, millimetres, scaled, stated_affine

SUFFIXES = (".nii.gz", ".nii", ".hdr", ".mgz", ".mgh")

_BEST_DEFLATE = 1032  # No gzip file inflates by more than this factor.
_PLACING = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)


def read(path: Path, orientation: str | None, channels: bool = False) -> Voxels:
    """With ``channels``, a fourth or fifth axis is taken for channels, and comes first."""
    image: Any = nib.load(path, mmap=False)
    count = math.prod(image.shape[3:]) if channels else 1
    shape, stored = check_shape(image.shape[:3] if channels else image.shape), Path(image.file_map["image"].filename)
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
    return Voxels(np.moveaxis(array, -1, 0) if count > 1 else array, scaled(affine, millimetres(_unit(image))))


def count_channels(path: Path) -> int:
    image: Any = nib.load(path)
    return math.prod(image.shape[3:])


def write(voxels: Voxels, path: Path, like: Path | None) -> None:
    """``like`` is a scan whose unit is kept, and on its grid both its forms: programs differ in which they follow."""
    scan: Any = nib.load(like) if like and like.is_file() and like.name.lower().endswith(SUFFIXES) else None
    unit = _unit(scan) if scan else "mm"
    affine = scaled(voxels.affine, 1 / millimetres(unit))
    image = nib.Nifti1Image(voxels.array, None)
    image.header.set_xyzt_units(unit)
    if scan and isinstance(scan.header, nib.Nifti1Header) and _is_oriented(scan) and np.allclose(scan.affine, affine):
        for name in _PLACING:
            image.header[name] = scan.header[name]
        image.header["pixdim"][:4] = scan.header["pixdim"][:4]
    else:
        image.header.set_sform(affine, "scanner")
        image.header.set_qform(_unsheared(affine), "scanner")
    nib.save(image, path)


def _unsheared(affine: np.ndarray) -> np.ndarray:
    """ITK holds no shear. As when it reads a tilted gantry's series, the slices keep their plane and their spacing."""
    rotation, triangle = np.linalg.qr(affine[:3, :3])
    straight = affine.copy()
    straight[:3, :3] = rotation * np.sign(triangle.diagonal()) * np.linalg.norm(affine[:3, :3], axis=0)
    return straight


def _is_oriented(image: Any) -> bool:
    if isinstance(image.header, nib.Nifti1Header):
        return bool(image.header["sform_code"] or image.header["qform_code"])
    return isinstance(image, nib.MGHImage)


def _unit(image: Any) -> str:
    code = int(image.header["xyzt_units"]) % 8 if isinstance(image.header, nib.Nifti1Header) else 0
    return {1: "meter", 3: "micron"}.get(code, "mm")
