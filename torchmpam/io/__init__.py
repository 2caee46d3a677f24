"""Files and folders. Nothing outside this package knows of any space but RAS+ mm."""

from torchmpam.io.datasets import Case, Dataset, read_dataset
from torchmpam.io.labels import Organ, read_mask
from torchmpam.io.markups import read_points
from torchmpam.io.surfaces import read_surface, write_surface
from torchmpam.io.volumes import read_volume, write_volume

__all__ = [
    "Case",
    "Dataset",
    "Organ",
    "read_dataset",
    "read_mask",
    "read_points",
    "read_surface",
    "read_volume",
    "write_surface",
    "write_volume",
]
