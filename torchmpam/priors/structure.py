"""What an atlas knows of one structure."""

from dataclasses import dataclass

from torch import Tensor, nn

from torchmpam.priors.appearance.prior import AppearancePrior
from torchmpam.priors.shape.model import ShapeModel
from torchmpam.priors.shape.thickness import opposite_vertices


@dataclass
class StructureSummary:
    """What an atlas records of a structure's training. Nothing here identifies a scan."""

    name: str = "organ"
    value: int = 1
    """Its number in a label map of several."""
    cases: int = 0
    """How many training cases have it."""
    clusters: int = 0
    """How many modes boosted clustering found, before merging."""
    profiles_kept: float = 0.0
    registration_dice: float = 0.0
    """The mean overlap of the registered reference with the training labels."""
    boundary: float = 1.0
    """How well the appearance prior supports the true surfaces of the training cases, from 0 to 1."""


class Structure(nn.Module):
    """A closed surface's two priors."""

    opposite: Tensor
    thickness: Tensor

    def __init__(self, shape_prior: ShapeModel, appearance_prior: AppearancePrior, summary: StructureSummary) -> None:
        super().__init__()
        self.shape_prior, self.appearance_prior, self.summary = shape_prior, appearance_prior, summary
        opposite, thickness = opposite_vertices(shape_prior.reference)
        self.register_buffer("opposite", opposite, persistent=False)
        self.register_buffer("thickness", thickness, persistent=False)
