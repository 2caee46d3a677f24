"""What an atlas knows: each structure's shapes and boundary, their surroundings, and how they lie together."""

from torchmpam.priors.appearance.config import AppearanceConfig
from torchmpam.priors.appearance.edges import EdgePrior
from torchmpam.priors.appearance.mpam import MPAM
from torchmpam.priors.appearance.prior import AppearancePrior
from torchmpam.priors.appearance.published import NearestMode
from torchmpam.priors.arrangement import Arrangement, ArrangementConfig
from torchmpam.priors.context import ContextConfig, ContextModel
from torchmpam.priors.corrections import BoundaryPoints, MeshesLoss
from torchmpam.priors.intensity import Normalisation, Scan
from torchmpam.priors.shape.model import ShapeConfig, ShapeModel
from torchmpam.priors.structure import Structure
from torchmpam.priors.terms import EnergyTerm

__all__ = [
    "MPAM",
    "AppearanceConfig",
    "AppearancePrior",
    "Arrangement",
    "ArrangementConfig",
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
    "Structure",
]
