"""Where the boundary probably is along each normal, and the external energy that follows from it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.priors.terms import LocalEnergy

# The chance, for each sample, of a boundary that the scores missed. It bounds the pull of a stray one.
_OUTLIER = 0.002
# A surface on the boundary has about this mean support, or more.
_AMPLE_SUPPORT = 0.7


class Evidence(NamedTuple):
    """The result of searching along the normals of a surface's first N vertices."""

    origins: Tensor
    """``(..., N, 3)``"""
    normals: Tensor
    """``(..., N, 3)``"""
    step: float
    """The mm between offsets, which are centred on the origin."""
    probabilities: Tensor
    """``(..., N, T)`` that the boundary is at each offset."""
    visible: Tensor
    """``(..., N)`` whether the origin is in the scan. The outside exerts no force."""

    @property
    def offsets(self) -> Tensor:
        """``(T,)`` in samples."""
        half = self.probabilities.shape[-1] / 2
        return torch.arange(0.5 - half, half, dtype=self.origins.dtype, device=self.origins.device)

    @property
    def farthest(self) -> float:
        """The last offset, in mm."""
        return (self.probabilities.shape[-1] - 1) / 2 * self.step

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

    def moves(self, surface: Surface) -> Tensor:
        """``(..., N)`` how far a surface's first vertices are from the origins, along the normals, in samples."""
        return ((surface.vertices[..., : self.origins.shape[-2], :] - self.origins) * self.normals).sum(-1) / self.step

    def local_energy(self, width: float, weight: float, is_wary: bool = True) -> LocalEnergy:
        """``weight`` times the mean cost, as a function of where the vertices move to.

        A surface that sees little boundary is lost, or in a scan unlike the training ones. If it ``is_wary``, its
        evidence then counts for less against the shape prior, or a thin organ could collapse.
        """
        seen = (self.support(1.5) * self.visible).sum(-1) / self.visible.sum(-1).clamp_min(1)
        trust = weight * (seen / _AMPLE_SUPPORT).clamp(0 if is_wary else 1, 1).square()
        support, share = self.support(width), self.visible * (trust[..., None] / self.origins.shape[-2])
        stiffness = share * support / (support + _OUTLIER * width) / (width * self.step) ** 2
        return LocalEnergy(lambda surface: trust * self.mean_cost(width, self.moves(surface)), stiffness)

    def spring_energy(self) -> LocalEnergy:
        """Half the sum of squared mm to each likeliest offset. Its gradient is the papers' external force, reversed."""
        best = self.probabilities.max(-1)
        targets, active = self.offsets[best.indices], (self.visible & (best.values > 0)).to(self.origins.dtype)
        return LocalEnergy(
            lambda surface: (active * (self.step * (self.moves(surface) - targets)).square()).sum(-1) / 2, active
        )


def best_offsets(scores: Tensor) -> Tensor:
    """Certainty of each ray's best ``(..., T)`` score, or of the nearest of equals; all zero if none is finite."""
    middle = scores.shape[-1] // 2
    distances = (torch.arange(scores.shape[-1], device=scores.device) - middle).abs()
    best = scores.amax(-1, keepdim=True)
    chosen = distances.where(scores == best, 2 * middle + 1).argmin(-1, keepdim=True)
    return torch.zeros_like(scores).scatter(-1, chosen, best.isfinite().to(scores.dtype))
