"""Gaussian mixtures: the M-step, EM, and merging of modes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.pairwise import nearest


class Gaussians(NamedTuple):
    """K weighted Gaussians in D dimensions."""

    counts: Tensor
    """``(..., K)`` how many points each stands for."""
    means: Tensor
    """``(..., K, D)``"""
    covariances: Tensor
    """``(..., K, D, D)``"""

    def log_joint(self, points: Tensor) -> Tensor:
        """``(..., K, N)`` log π_k N(x; μ_k, Σ_k)."""
        factor = torch.linalg.cholesky(self.covariances)
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        whitening = torch.linalg.solve_triangular(factor, identity, upper=False)
        whitened = (whitening.flatten(-3, -2) @ points.mT).unflatten(-2, self.means.shape[-2:])
        constant = (self.counts / self.counts.sum(-1, keepdim=True)).log() - points.shape[-1] * math.log(math.tau) / 2
        constant = constant + whitening.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return constant[..., None] - (whitened - whitening @ self.means[..., None]).square().sum(-2) / 2


class Mixture(NamedTuple):
    """The result of EM."""

    modes: Gaussians
    responsibilities: Tensor
    """``(..., N, K)`` posterior probabilities."""
    log_likelihood: Tensor
    """``(...,)`` mean over the points."""
    converged: bool


def fit_gaussians(points: Tensor, responsibilities: Tensor, ridge: float) -> Gaussians:
    """The M-step, from ``(..., N, D)`` points and ``(..., N, K)`` weights; ``ridge`` is added to every variance."""
    weights, size = responsibilities.mT, points.shape[-1]
    counts = weights.sum(-1).clamp_min(1e-6)
    means = weights @ points / counts[..., None]
    centred = points.mT[..., None, :, :] - means[..., None]
    covariances = (centred * weights[..., None, :]) @ centred.mT / counts[..., None, None]
    return Gaussians(counts, means, covariances + ridge * torch.eye(size, dtype=points.dtype, device=points.device))


def gray_code_centres(count: int, dimensions: int) -> Tensor:
    """``(count, dimensions)`` corners of the cube inside the unit sphere, in Gray-code order.

    The bits that vary fall on the coordinates after the first, since the first eigenvector is trivial.
    """
    index = torch.arange(count)
    bits = (index ^ index >> 1)[:, None] >> torch.arange(dimensions).roll(1) & 1
    return (1 - 2 * bits) / dimensions**0.5


def expectation_maximisation(
    points: Tensor, centres: Tensor, ridge: float = 1e-3, iterations: int = 50, tolerance: float = 3e-3
) -> Mixture:
    """Fit a mixture with full covariances to each ``(..., N, D)`` set of points, from ``(..., K, D)`` centres.

    A centre that is nearest to no point is first moved to the point that is farthest from all centres.
    """
    distances = torch.cdist(centres.to(points), points)
    for mode in range(distances.shape[-2]):
        closest = distances.min(-2)
        farthest = points.take_along_dim(closest.values.argmax(-1)[..., None, None], -2)
        is_empty = (closest.indices != mode).all(-1, keepdim=True)
        distances[..., mode, :] = torch.cdist(farthest, points)[..., 0, :].where(is_empty, distances[..., mode, :])
    weights = torch.zeros_like(distances).scatter_(-2, distances.min(-2, keepdim=True).indices, 1)

    likelihood, converged = torch.full_like(points[..., 0, 0], -torch.inf), False
    for _ in range(iterations):
        modes = fit_gaussians(points, weights.mT, ridge)
        joint = modes.log_joint(points)
        peak = joint.amax(-2, keepdim=True)
        weights = (joint - peak).clamp_min(-30).exp()  # Smaller weights would be denormal floats, which are slow.
        total = weights.sum(-2, keepdim=True)
        weights, before, likelihood = weights / total, likelihood, (total.log() + peak).mean((-1, -2))
        if converged := bool(((likelihood - before).abs() < tolerance).all()):
            break
    return Mixture(modes, weights.mT, likelihood, converged)


def k_means(points: Tensor, centres: Tensor, iterations: int = 20) -> Tensor:
    """``(N, K)`` ones and zeros that give each of ``(N, D)`` points its cluster, by Lloyd's method."""
    for _ in range(iterations):
        members = torch.eye(len(centres), dtype=points.dtype, device=points.device)[nearest(points, centres)]
        members = members[:, members.any(0)]
        centres = members.mT @ points / members.sum(0)[:, None]
    return members


def merge_gaussians(modes: Gaussians, cap: int) -> tuple[Gaussians, Tensor]:
    """Merge similar modes until at most ``cap`` are left, keeping the mixture's mean and covariance.

    The pair whose union adds least scatter goes first (Ward's rule), so near-equal and small modes merge early.

    Returns:
        The merged modes, and the ``(K, cap)`` table of ones and zeros that says which mode went into which.
    """
    counts, means = modes.counts.clone(), modes.means.clone()
    group = torch.arange(len(counts), device=counts.device)

    def costs(rows: Tensor) -> Tensor:
        cost = torch.cdist(means[rows], means).square() / (1 / counts[rows, None] + 1 / counts)
        return cost.masked_fill((counts == 0) | (rows[:, None] == indices), torch.inf)

    indices = group.clone()
    table = costs(indices)
    for _ in range(len(counts) - cap):
        kept, dropped = divmod(int(table.view(-1).min(0).indices), len(counts))
        means[kept] = means[kept].lerp(means[dropped], counts[dropped] / (counts[kept] + counts[dropped]))
        counts[kept], counts[dropped] = counts[kept] + counts[dropped], 0
        group[group == dropped] = kept
        table[dropped] = table[:, dropped] = torch.inf
        table[kept] = table[:, kept] = costs(indices[kept, None])[0]

    membership = (group[:, None] == group.unique()).to(means)
    weights = membership * modes.counts[:, None]
    between = fit_gaussians(modes.means, weights, 0.0)
    within = torch.einsum("km,kde->mde", weights / between.counts, modes.covariances)
    return between._replace(covariances=between.covariances + within), membership
