"""What an atlas knows: the organ's shapes, its boundary's appearance, and its surroundings."""

from torchmpam.priors.appearance.context import ContextConfig, ContextModel
from torchmpam.priors.appearance.mpam import MPAM, AppearanceConfig
from torchmpam.priors.intensity import Normalisation, Scan
from torchmpam.priors.shape.model import ShapeConfig, ShapeModel
from torchmpam.priors.terms import EnergyTerm

__all__ = [
    "MPAM",
    "AppearanceConfig",
    "ContextConfig",
    "ContextModel",
    "EnergyTerm",
    "Normalisation",
    "Scan",
    "ShapeConfig",
    "ShapeModel",
]
