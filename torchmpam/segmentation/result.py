"""What an atlas found in a scan."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchmpam.geometry.volume import Volume
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.segmentation.segmenter import Fit
from torchmpam.segmentation.verdict import Status

# An organ is truncated if more than this share of its vertices is outside the scan.
_TRUNCATED = 0.02


@dataclass(frozen=True)
class Segmentation:
    """What an atlas found in a scan."""

    surface: Any
    """Closed, and in correspondence with every other from this atlas. It is a ``Meshes`` if the start was one, and
    ``None`` if the organ was not found."""
    mask: Volume
    """Boolean, on the scan's grid."""
    confidence: float
    """From 0 to 1."""
    status: Status
    truncated: bool = False
    """Whether the organ reaches out of the scan, where the shape prior alone completes the surface."""
    uncertainty: Tensor | None = None
    """``(V,)`` how far the boundary may be from each vertex, in mm."""
    reason: str | None = None
    """Why the organ was not looked for, if it was not."""

    @classmethod
    def of(cls, fit: Fit, scan: Volume, is_there: bool = False) -> Segmentation:
        """The result of a fit. If the organ ``is_there`` for certain, a poor fit is only doubtful."""
        confidence, status = fit.verdict.confidence, fit.verdict.status
        if status == "not_found" and not is_there:
            return cls.nothing(scan, confidence)
        mask, status = surface_to_mask(fit.surface, scan), "ok" if status == "ok" else "doubtful"
        truncated = bool((~scan.contains(fit.surface.vertices)).float().mean() > _TRUNCATED)
        return cls(fit.surface, mask, confidence, status, truncated, fit.uncertainty)

    @classmethod
    def nothing(cls, scan: Volume, confidence: float, reason: str | None = None) -> Segmentation:
        """The result for a scan in which the organ was not found."""
        empty = scan.with_data(torch.zeros_like(scan.channels[0], dtype=torch.bool))
        return cls(None, empty, confidence, "not_found", reason=reason)

    @property
    def volume_ml(self) -> float:
        """The mask's volume."""
        return self.mask.millilitres()
