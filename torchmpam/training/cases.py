"""A training case, reduced to what building and tuning need."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume


@dataclass(frozen=True)
class TuningCase:
    """Its size follows from the organ's, and not from the scan's number of voxels."""

    boundary_levels: list[Volume]
    """The MPAM's pyramid around the organ, coarsest first."""
    context_levels: list[Volume]
    """The context model's pyramid of the whole scan, finest first."""
    mask: Volume
    """The label around the organ, as floats. Beyond the scan it repeats, so that a cut face is not a boundary."""
    surface: Surface
    """The reference, registered to the label."""
    normals: Tensor
    """``(V, 3)`` its normals."""
    organ: Tensor
    """``(C,)`` the organ's own intensity."""
    to_reference: Tensor
    """``(4, 4)`` from the scan to the reference's frame, in organ radii."""

    def to(self, device: torch.device) -> TuningCase:
        levels = ([level.to(device) for level in each] for each in (self.boundary_levels, self.context_levels))
        rest = (each.to(device) for each in (self.mask, self.surface, self.normals, self.organ, self.to_reference))
        return TuningCase(*levels, *rest)  # type: ignore[arg-type]
