"""Files and folders. What is read comes back in RAS+ mm, whatever space its file is in."""

from torchmpam.io.datasets import Case, Dataset, read_dataset
from torchmpam.io.folders import find_cases
from torchmpam.io.labels import read_mask
from torchmpam.io.markups import read_points
from torchmpam.io.organ import Organ
from torchmpam.io.surfaces import read_surface, write_surface
from torchmpam.io.volumes import read_volume, write_volume

__all__ = [
    "Case",
    "Dataset",
    "Organ",
    "find_cases",
    "read_dataset",
    "read_mask",
    "read_points",
    "read_surface",
    "read_volume",
    "write_surface",
    "write_volume",
]
