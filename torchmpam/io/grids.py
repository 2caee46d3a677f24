"""What every reader of voxels shares: world spaces, units, and the checks on a header before voxels are read."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchmpam.errors import InputError

MOST_VOXELS = 2**30
"""Larger scans are refused. This is 512 x 512 x 4,096."""

FLIP_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
"""From LPS, the space of DICOM, ITK and most NRRD files, to RAS; and back."""

_MILLIMETRES = {
    "|mm|millimet(er|re)s?": 1.0,
    "m|met(er|re)s?": 1000.0,
    "cm|centimet(er|re)s?": 10.0,
    "[uμ]m|microns?|micromet(er|re)s?": 1e-3,
    "nm|nanomet(er|re)s?": 1e-6,
}


class Voxels(NamedTuple):
    """A file's content."""

    array: np.ndarray
    affine: np.ndarray
    """To RAS mm."""


def check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The three sizes of a scan, once trailing axes of length 1 are dropped."""
    shape = tuple(int(size) for size in shape)
    if math.prod(shape[3:]) != 1:
        raise InputError(
            f"is 4D, of shape {shape}; save the one 3D volume that you want as its own file, "
            "or, to train on its sequences, declare them in dataset.json"
        )
    if len(shape) < 3 or min(shape[:3]) < 2:
        raise InputError(f"is not a 3D scan, as its shape is {shape}; give the whole volume")
    if math.prod(shape) > MOST_VOXELS:
        raise InputError(f"has {math.prod(shape):,} voxels, over the limit of {MOST_VOXELS:,}; crop or resample it")
    return shape[:3]


def check_length(available: int, needed: int) -> None:
    """Refuse a file that is too short for the bytes that its header promises."""
    if needed > available:
        raise InputError(f"is too short for the {needed:,} bytes of voxels that its header promises; copy it again")


def stated_affine(orientation: str | None, spacing: Sequence[float]) -> np.ndarray:
    """The affine of a file whose header has no orientation, from the user's three letters."""
    if orientation is None:
        raise InputError("its header has no orientation; say where its axes point with --orientation, such as RAS")
    directions = {"R": (0, 1), "L": (0, -1), "A": (1, 1), "P": (1, -1), "S": (2, 1), "I": (2, -1)}
    axes = [directions.get(letter, (-1, 0)) for letter in orientation.upper()]
    if sorted(axis for axis, _ in axes) != [0, 1, 2]:
        raise InputError(f"an orientation has one letter of each of R/L, A/P and S/I, got {orientation!r}")
    affine = np.diag([0.0, 0.0, 0.0, 1.0])
    for column, (axis, sign) in enumerate(axes):
        affine[axis, column] = sign * abs(spacing[column])
    return affine


def scaled(affine: np.ndarray, factor: float) -> np.ndarray:
    """An affine in another unit."""
    return np.diag([factor, factor, factor, 1.0]) @ affine


def millimetres(unit: str) -> float:
    """How many there are in a unit that a header names. Where it names none, mm are meant."""
    for spellings, factor in _MILLIMETRES.items():
        if re.fullmatch(spellings, unit.strip().casefold()):
            return factor
    raise InputError(f"has lengths in the unknown unit {str(unit)!r}; save it in mm")
