"""Named structures in a file, as 3D Slicer's and DICOM's segmentations hold them."""

import colorsys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Segment(NamedTuple):
    name: str
    value: int
    layer: int = 0
    """In a Slicer segmentation, those that overlap are on different layers."""
    is_anatomy: bool = True
    """A planning system also draws the skin, the couch and its targets."""

    @property
    def colour(self) -> tuple[float, float, float]:
        """Red, green and blue from 0 to 1. It is the same in every case, and unlike those of the next few values."""
        return colorsys.hsv_to_rgb(0.381966 * (self.value - 1) % 1, 0.75 - 0.3 * (self.value // 8 % 2), 0.95)


class Drawing(NamedTuple):
    """A file's segments, on one grid."""

    shape: tuple[int, ...]
    affine: np.ndarray
    """To RAS mm."""
    mask: Callable[[Segment], np.ndarray]
