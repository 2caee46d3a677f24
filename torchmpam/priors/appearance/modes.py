"""The MPAM at one scale: Gaussian profile modes, and each vertex's weights over them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmpam.clustering.mixture import Gaussians


class _PlusSquares(torch.autograd.Function):
    """``(...,)`` + Σ ``(R, ...)``², which autograd would pass over several times; it is most of tuning's work."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, terms: Tensor) -> Tensor:
        ctx.save_for_backward(terms)
        total = base.addcmul(terms[0], terms[0])
        for term in terms[1:]:
            total.addcmul_(term, term)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.saved_tensors[0] * (2 * gradient)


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

    def mahalanobis(self, profiles: Tensor) -> Tensor:
        """``(..., K)`` squared distances of ``(..., D)`` profiles."""
        precisions, factors, rows = self.diagonals.square(), self.factors, profiles.flatten(0, -2)
        diagonal = F.linear(rows, -2 * precisions * self.means, (precisions * self.means.square()).sum(-1))
        diagonal.addmm_(rows * rows, precisions.mT)
        shifts = -(factors * self.means).sum(-1)[:, None]
        projected = torch.baddbmm(shifts, rows.expand(len(factors), -1, -1), factors.mT)
        return _PlusSquares.apply(diagonal, projected).view(*profiles.shape[:-1], -1)

    def log_weights(self, harmonics: Tensor) -> Tensor:
        """``(N, 3, K)`` at vertices with ``(N, H)`` values of the harmonics."""
        return (harmonics @ self.weights.flatten(1)).unflatten(-1, self.weights.shape[1:]).clamp(-15, 15)

    def forward(self, profiles: Tensor, harmonics: Tensor) -> Tensor:
        """``(..., N, T, 3)`` scores of ``(..., N, T, D)`` profiles, at vertices with ``(N, H)`` harmonics."""
        weights, distances = self.log_weights(harmonics).exp(), self.mahalanobis(profiles)
        best = distances.detach().amin(-1, keepdim=True) / 2
        # The clamps keep denormal floats away, which are very slow on a CPU.
        return (F.threshold(best.sub(distances, alpha=0.5), -25, -25).exp_() @ weights.mT).log() - best
