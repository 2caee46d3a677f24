"""What an atlas knows: the organ's shapes, its boundary's appearance, and its surroundings."""

from torchmpam.priors.appearance.config import AppearanceConfig
from torchmpam.priors.appearance.context import ContextConfig, ContextModel
from torchmpam.priors.appearance.edges import EdgePrior
from torchmpam.priors.appearance.mpam import MPAM
from torchmpam.priors.appearance.prior import AppearancePrior
from torchmpam.priors.appearance.published import NearestMode
from torchmpam.priors.corrections import BoundaryPoints, MeshesLoss
from torchmpam.priors.intensity import Normalisation, Scan
from torchmpam.priors.shape.model import ShapeConfig, ShapeModel
from torchmpam.priors.terms import EnergyTerm

__all__ = [
    "MPAM",
    "AppearanceConfig",
    "AppearancePrior",
    "BoundaryPoints",
    "ContextConfig",
    "ContextModel",
    "EdgePrior",
    "EnergyTerm",
    "MeshesLoss",
    "NearestMode",
    "Normalisation",
    "Scan",
    "ShapeConfig",
    "ShapeModel",
]
