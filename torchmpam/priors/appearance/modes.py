"""The MPAM at one scale: Gaussian profile modes, and each vertex's weights over them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmpam.clustering.mixture import Gaussians


class _LessHalfSquares(torch.autograd.Function):
    """``(...,)`` - Σ ``(R, ...)``² / 2, in place, which autograd would pass over several times."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, terms: Tensor) -> Tensor:
        ctx.save_for_backward(terms)
        ctx.mark_dirty(base)
        for term in terms:
            base.addcmul_(term, term, value=-0.5)
        return base

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.saved_tensors[0] * -gradient


class ProfileModes(nn.Module):
    """score(x, v) = log Σ_k weight(v, k) exp(-Mahalanobis_k(x) / 2), with diagonal plus low-rank precisions.

    Three sets of weights share the modes: for a profile that is centred on the boundary, inside it, and outside it.

    Args:
        means: ``(K, D)``.
        diagonals: ``(K, D)`` square roots of the diagonal parts of the precisions.
        factors: ``(R, K, D)`` the rows U of their low-rank parts UᵀU.
        weights: ``(H, 3, K)`` log weights, as coefficients of the surface's harmonics, so that they vary smoothly.
    """

    def __init__(self, means: Tensor, diagonals: Tensor, factors: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.means, self.diagonals = nn.Parameter(means), nn.Parameter(diagonals)
        self.factors, self.weights = nn.Parameter(factors), nn.Parameter(weights)

    @classmethod
    def from_clusters(cls, modes: Gaussians, posteriors: Tensor, harmonics: Tensor, rank: int) -> ProfileModes:
        """Start from clusters and their ``(V, K)`` posteriors on the reference, whose ``(V, H)`` harmonics are given.

        A profile's samples are far from independent, so the distances are tempered to count as a few dimensions.
        """
        temper = 4 / modes.means.shape[1]
        variances, axes = torch.linalg.eigh(modes.covariances)
        # Of the leading axes, the later ones say most about position and are still more signal than noise.
        factors = (axes * (temper / variances[:, None]).sqrt())[..., -rank:].permute(2, 0, 1)
        diagonals = (temper / modes.covariances.diagonal(dim1=1, dim2=2)).sqrt()
        smooth = harmonics @ (harmonics.mT @ posteriors) / len(harmonics)
        weights = harmonics.mT @ (smooth.clamp_min(0) + 0.3 / posteriors.shape[1]).log() / len(harmonics)
        return cls(modes.means.clone(), diagonals, factors.contiguous(), weights[:, None].repeat(1, 3, 1))

    def exponents(self, profiles: Tensor) -> Tensor:
        """``(M, K)`` -Mahalanobis / 2 of ``(M, D)`` profiles, multiplied out so that nothing large needs a shift."""
        precisions, along = self.diagonals.square(), (self.factors * self.means).sum(-1, keepdim=True)
        linear = precisions * self.means + (along * self.factors).sum(0)
        exponents = F.linear(profiles, linear, (linear * self.means).sum(-1) / -2)
        exponents.addmm_(profiles * profiles, precisions.mT, alpha=-0.5)
        return _LessHalfSquares.apply(exponents, profiles.expand(len(self.factors), -1, -1) @ self.factors.mT)

    def log_weights(self, harmonics: Tensor) -> Tensor:
        """``(N, 3, K)`` at vertices with ``(N, H)`` values of the harmonics."""
        return (harmonics @ self.weights.flatten(1)).unflatten(-1, self.weights.shape[1:]).clamp(-15, 15)

    def forward(self, profiles: Tensor, harmonics: Tensor) -> Tensor:
        """``(..., N, T, 3)`` scores of ``(..., N, T, D)`` profiles, at vertices with ``(N, H)`` harmonics."""
        exponents = self.exponents(profiles.flatten(0, -2))
        best, shape = exponents.detach().amax(-1, keepdim=True), (*profiles.shape[:-1], -1)
        # The clamps keep denormal floats away, which are very slow on a CPU.
        shares = F.threshold(exponents.sub_(best), -25, -25).exp_().view(shape)
        return (shares @ self.log_weights(harmonics).exp().mT).log() + best.view(shape)
