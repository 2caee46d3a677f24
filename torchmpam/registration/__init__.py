"""Bringing point sets and surfaces together without known correspondences."""

from torchmpam.registration.currents import CurrentsConfig, currents_distance, register_currents
from torchmpam.registration.gmm import Alignment, gmm_rigid
from torchmpam.registration.icp import em_icp, matching_vertices
from torchmpam.registration.reference import ReferenceConfig, build_reference, register_surface

__all__ = [
    "Alignment",
    "CurrentsConfig",
    "ReferenceConfig",
    "build_reference",
    "currents_distance",
    "em_icp",
    "gmm_rigid",
    "matching_vertices",
    "register_currents",
    "register_surface",
]
