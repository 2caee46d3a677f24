"""NRRD, and 3D Slicer's segmentations, through pynrrd."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchmpam.errors import InputError
from torchmpam.io.grids import FLIP_LPS, MILLIMETRES, Voxels, check_shape, scaled, stated_affine

SUFFIXES = (".seg.nrrd", ".nrrd", ".nhdr")

_TO_RAS = {"RAS": np.eye(4), "LAS": np.diag([-1.0, 1.0, 1.0, 1.0]), "LPS": FLIP_LPS}


class Segment(NamedTuple):
    """One structure of a Slicer segmentation. Those that overlap are on different layers."""

    name: str
    layer: int
    value: int


def read(path: Path, orientation: str | None, layers: bool = False) -> Voxels:
    """With ``layers``, the array is ``(L, X, Y, Z)``, as a Slicer segmentation's may be."""
    import nrrd

    header = nrrd.read_header(str(path))
    sizes = list(header["sizes"])
    directions = np.array(header.get("space directions", np.diag(header.get("spacings", np.ones(len(sizes))))), float)
    spatial = np.isfinite(directions.diagonal() if "space directions" not in header else directions[:, 0])
    others = [size for size, kept in zip(sizes, spatial, strict=True) if not kept]
    shape = check_shape([size for size, kept in zip(sizes, spatial, strict=True) if kept] + ([] if layers else others))
    check_shape((math.prod(others) * shape[0], *shape[1:]))
    affine = scaled(_affine(header, directions[spatial][:3], orientation), _millimetres(header))
    array = np.moveaxis(nrrd.read(str(path))[0], np.flatnonzero(spatial)[:3], (-3, -2, -1))
    return Voxels(array.reshape((-1, *shape) if layers else shape, order="A"), affine)


def segments(path: Path) -> list[Segment]:
    """Those of a Slicer segmentation; none for any other file."""
    import nrrd

    header: dict[str, Any] = nrrd.read_header(str(path)) if path.name.lower().endswith(SUFFIXES) else {}
    numbers = [int(match[1]) for key in header if (match := re.fullmatch(r"Segment(\d+)_Name", key))]
    return [
        Segment(
            header[f"Segment{number}_Name"],
            int(header.get(f"Segment{number}_Layer", number)),
            int(header.get(f"Segment{number}_LabelValue", 1)),
        )
        for number in numbers
    ]


def _affine(header: dict[str, Any], directions: np.ndarray, orientation: str | None) -> np.ndarray:
    space = header.get("space", "").upper()
    space = "".join(word[0] for word in space.split("-")[:3]) if space.count("-") >= 2 else space[:3]
    if space not in _TO_RAS:
        return stated_affine(orientation, np.linalg.norm(np.nan_to_num(directions), axis=1))
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = directions[:, :3].T, header.get("space origin", np.zeros(3))[:3]
    return _TO_RAS[space] @ affine


def _millimetres(header: dict[str, Any]) -> float:
    units = set(header.get("space units", ["mm"])[:3])
    if len(units) > 1:
        raise InputError(f"its axes have different units, {sorted(units)}; save it in mm")
    return MILLIMETRES.get(units.pop(), 1.0)
