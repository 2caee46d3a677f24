"""Volumes and surfaces in RAS+ mm, and the operations between them."""

from torchmpam.geometry.meshing import mask_to_surface, remesh
from torchmpam.geometry.profiles import sample_profiles
from torchmpam.geometry.surface import AnyMesh, Surface
from torchmpam.geometry.volume import Volume
from torchmpam.geometry.voxelising import soft_mask, surface_to_mask

__all__ = [
    "AnyMesh",
    "Surface",
    "Volume",
    "mask_to_surface",
    "remesh",
    "sample_profiles",
    "soft_mask",
    "surface_to_mask",
]
