"""Multi-scale EM-ICP (Granger and Pennec 2002), with Hufnagel's affine form."""

from typing import get_args

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.pairwise import nearest, soft_matches
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import TransformKind, fit_transform, transform_points
from torchmpam.registration.gmm import Alignment, match_centres, spread_of

# Affine EM-ICP shrinks the source when σ is large, so the motion is rigid above this share of the target's spread.
_RIGID_ABOVE = 0.13
# Below the gaps between two samples of one surface, matches are chance, and the fit drifts. So from this share of the
# spread on, σ stops falling at this many times those gaps.
_FINE_BELOW, _LEAST_SIGMA = 0.08, 1.25
# Points slide along a surface slowly under plain EM; each step carries on this share of the one before.
_MOMENTUM = 0.8


@torch.no_grad()
@full_precision()
def em_icp(
    source: Tensor,
    target: Tensor,
    transform: TransformKind = "rigid",
    widths: tuple[float, ...] = (0.3, 0.17, 0.11, 0.07, 0.045, 0.03, 0.02),
    iterations: int = 60,
    tolerance: float = 0.007,
) -> Alignment:
    """Register two point sets of any sizes through correspondence probabilities.

    The E-step shares each target point among the moved source points, in proportion to exp(-distance² / 2σ²); the
    M-step is a weighted least-squares fit. At each σ, the points in one cell of about that size are merged.

    Args:
        source: ``(N, 3)`` points.
        target: ``(M, 3)`` points, turned by less than about 45° from the source.
        transform: ``"rigid"``, ``"similarity"`` or ``"affine"``.
        widths: σ at each level, as a share of the target's spread.
        iterations: The most steps at one level.
        tolerance: A level ends when no point moves by more than this share of σ.
    """
    source = torch.as_tensor(source)
    target = torch.as_tensor(target).to(source)
    if transform not in get_args(TransformKind):
        raise InputError(f"transform must be one of {get_args(TransformKind)}, got {transform!r}")
    for points in (source, target):
        if points.ndim != 2 or points.shape[1] != 3 or len(points) < 4 or not points.isfinite().all():
            raise InputError(f"points must be finite and (N, 3) with N >= 4, got shape {tuple(points.shape)}")

    spread = spread_of(target)
    start = match_centres(source, target, None if transform == "rigid" else spread / spread_of(source))
    source, matrix, converged = transform_points(start, source), torch.eye(4).to(source), False
    floor = torch.zeros_like(spread)
    for width in widths:
        sigma, kind = floor.maximum(width * spread), "rigid" if width > _RIGID_ABOVE else transform
        model, observed = _merge_cells(source, 1.5 * sigma), _merge_cells(target, 1.5 * sigma)
        step = torch.zeros_like(matrix)
        for _ in range(iterations):
            ahead = matrix + _MOMENTUM * step
            matches = soft_matches(observed, transform_points(ahead, model), sigma)
            fitted = fit_transform(model, matches.targets, kind, matches.counts)
            step, matrix = fitted - matrix, fitted
            moves = transform_points(step, model)
            if converged := bool(moves.abs().max() < tolerance * sigma):
                break
            step = step * ((transform_points(fitted - ahead, model) * moves).sum() > 0)  # Restart after an overshoot.
        if sigma <= floor:
            break
        if width < _FINE_BELOW:
            floor = sigma.minimum(_LEAST_SIGMA * _typical_gap(transform_points(matrix, source), target))
    return Alignment(matrix @ start, converged)


def _typical_gap(source: Tensor, target: Tensor) -> Tensor:
    """The root mean square distance to the source from a few hundred of the target's points."""
    some = target[:: max(1, len(target) // 300)]
    return (some - source[nearest(some, source)]).square().sum(-1).mean().sqrt()


def _merge_cells(points: Tensor, size: Tensor) -> Tensor:
    """The mean of the points in each occupied cell of a grid."""
    x, y, z = ((points - points.amin(0)) / size).long().unbind(-1)
    _, cell, counts = (x << 40 | y << 20 | z).unique(return_inverse=True, return_counts=True)
    return points.new_zeros(len(counts), 3).index_add(0, cell, points) / counts[:, None]


def matching_vertices(surface: Surface, reference: Surface) -> Tensor:
    """``(V,)`` the reference vertex that each vertex of a single surface stands for, whatever its topology."""
    if surface.corresponds_to(reference):
        return torch.arange(len(surface.vertices), device=surface.vertices.device)
    pose = em_icp(reference.vertices, surface.vertices.detach(), "affine").matrix
    return nearest(surface.vertices, transform_points(pose, reference.vertices).to(surface.vertices))
