"""Rigid registration of Gaussian mixtures by their L2 distance (Jian and Vemuri 2005)."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.pairwise import kernel_sum
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.transforms import fit_transform, homogeneous, transform_points


class Alignment(NamedTuple):
    """The result of registering one point set to another."""

    matrix: Tensor
    """``(..., 4, 4)``, which takes the source to the target."""
    converged: bool
    """Whether the last level stopped because the points had settled."""


def spread_of(points: Tensor) -> Tensor:
    """``(...,)`` root mean square distance of ``(..., N, 3)`` points from their centre."""
    return points.var(-2, correction=0).sum(-1).sqrt()


def match_centres(source: Tensor, target: Tensor, scale: Tensor | None = None) -> Tensor:
    """``(..., 4, 4)`` transforms that put the source's centre on the target's, scaled by ``(...,)`` factors."""
    scale = source.new_ones(()) if scale is None else scale
    linear = scale[..., None, None] * torch.eye(3, dtype=source.dtype, device=source.device)
    return homogeneous(linear, target.mean(-2) - scale[..., None] * source.mean(-2))


@torch.no_grad()
@full_precision()
def gmm_rigid(
    source: Tensor,
    target: Tensor,
    widths: tuple[float, ...] = (0.3, 0.15),
    iterations: int = 60,
    tolerance: float = 3e-4,
) -> Alignment:
    """Align two point sets rigidly, without correspondences.

    Each set is a mixture of equal Gaussians. A rigid motion keeps each mixture's own norm, so the L2 distance between
    them is least where the overlap Σ_ij exp(-|T x_i - y_j|² / 2σ²) is greatest. Each step is the Procrustes fit
    under the present kernel weights, which never lowers the overlap. Far outliers have no weight.

    Args:
        source: ``(..., N, 3)`` points.
        target: ``(..., M, 3)`` points.
        widths: σ at each level, as a share of the target's spread.
        iterations: The most steps at one level.
        tolerance: A level ends when no point moves by more than this share of the spread.
    """
    spread = spread_of(target)[..., None, None]
    padded = torch.cat([target, torch.ones_like(target[..., :1])], -1)
    matrix, converged = match_centres(source, target), False
    moved = transform_points(matrix, source)
    for width in widths:
        for _ in range(iterations):
            sums, weights = kernel_sum(moved, target, padded, width * spread).split(3, -1)
            matrix = fit_transform(source, sums / weights, "rigid", weights[..., 0])
            before, moved = moved, transform_points(matrix, source)
            if converged := bool(((moved - before).abs() < tolerance * spread).all()):
                break
    return Alignment(matrix, converged)
