"""Where the boundary probably is along each normal, and the external energy that follows from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.priors.terms import LocalEnergy

# The chance that a ray's scores mean nothing. It bounds the pull of a boundary that disagrees with its neighbours.
_OUTLIER = 0.01


class Evidence(NamedTuple):
    """The result of searching along the normals of a surface's first N vertices."""

    origins: Tensor
    """``(..., N, 3)``"""
    normals: Tensor
    """``(..., N, 3)``"""
    step: float
    """The mm between offsets, which are centred on the origin."""
    probabilities: Tensor
    """``(..., N, T)`` that the boundary is at each offset. The rest of 1 is that it is at none."""
    visible: Tensor
    """``(..., N)`` whether the origin is in the scan. The outside exerts no force."""

    def support(self, width: float, moves: Tensor | None = None) -> Tensor:
        """``(..., N)`` Σ_t p_t exp(-(t - move)² / 2w²), with the width and the moves along the normals in samples."""
        count = self.probabilities.shape[-1]
        offsets = torch.arange(count, dtype=self.origins.dtype, device=self.origins.device) - (count - 1) / 2
        distances = offsets if moves is None else offsets - moves[..., None]
        return (self.probabilities * (distances.square() / (-2 * width**2)).clamp_min(-30).exp()).sum(-1)

    def costs(self, width: float, moves: Tensor | None = None) -> Tensor:
        """``(..., N)`` -log of the support. As the probabilities sharpen, its gradient becomes the paper's force."""
        return -(self.support(width, moves) + self._floor(width)).log()

    def local_energy(self, width: float, weight: float) -> LocalEnergy:
        """``weight`` times the mean cost, as a function of where the vertices move to."""
        count = self.origins.shape[-2]
        share = self.visible * (weight / count)

        def value(surface: Surface) -> Tensor:
            moves = ((surface.vertices[..., :count, :] - self.origins) * self.normals).sum(-1) / self.step
            return (share * self.costs(width, moves)).sum(-1)

        support = self.support(width)
        return LocalEnergy(value, share * support / (support + self._floor(width)) / (width * self.step) ** 2)

    def _floor(self, width: float) -> Tensor:
        """The support that a vertex has wherever it goes: "at none" is spread evenly over a long ray."""
        unexplained = 1 - self.probabilities.sum(-1)
        return (unexplained + _OUTLIER) * (width / self.probabilities.shape[-1])
