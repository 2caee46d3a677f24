"""Where the boundary probably is along each normal, and the external energy that follows from it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.priors.terms import LocalEnergy

# The chance, for each sample, of a boundary that the scores missed. It bounds the pull of a stray one.
_OUTLIER = 0.002


class Evidence(NamedTuple):
    """The result of searching along the normals of a surface's first N vertices."""

    origins: Tensor
    """``(..., N, 3)``"""
    normals: Tensor
    """``(..., N, 3)``"""
    step: float
    """The mm between offsets, which are centred on the origin."""
    probabilities: Tensor
    """``(..., N, T)`` that the boundary is at each offset. The first and the last stand for all that lie beyond."""
    visible: Tensor
    """``(..., N)`` whether the origin is in the scan. The outside exerts no force."""

    @property
    def offsets(self) -> Tensor:
        """``(T,)`` in samples."""
        count = self.probabilities.shape[-1]
        return torch.arange(count, dtype=self.origins.dtype, device=self.origins.device) - (count - 1) / 2

    def support(self, width: float, moves: Tensor | None = None) -> Tensor:
        """``(..., N)`` Σ_t p_t exp(-(t - move)² / 2w²), with the width and the moves along the normals in samples."""
        distances = self.offsets if moves is None else self.offsets - moves[..., None]
        return (self.probabilities * (distances.square() / (-2 * width**2)).clamp_min(-30).exp()).sum(-1)

    def mean_cost(self, width: float, moves: Tensor | None = None) -> Tensor:
        """``(...,)`` the mean of -log support. As the probabilities sharpen, its gradient becomes the paper's force.

        A vertex outside the scan costs what one does whose boundary could be anywhere.
        """
        unknown = math.tau**0.5 * width / self.probabilities.shape[-1]
        return -(self.support(width, moves).where(self.visible, unknown) + _OUTLIER * width).log().mean(-1)

    def local_energy(self, width: float, weight: float) -> LocalEnergy:
        """``weight`` times the mean cost, as a function of where the vertices move to."""
        count = self.origins.shape[-2]

        def value(surface: Surface) -> Tensor:
            moves = ((surface.vertices[..., :count, :] - self.origins) * self.normals).sum(-1) / self.step
            return weight * self.mean_cost(width, moves)

        support, share = self.support(width), self.visible * (weight / count)
        return LocalEnergy(value, share * support / (support + _OUTLIER * width) / (width * self.step) ** 2)
