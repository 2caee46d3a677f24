"""Hufnagel's maximum a posteriori estimate of a shape model, from point sets without correspondences."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.pairwise import SoftMatches, soft_matches
from torchmpam.geometry.transforms import TransformKind, fit_transform, transform_points
from torchmpam.progress import ForEach, silently
from torchmpam.registration.gmm import spread_of
from torchmpam.registration.icp import em_icp

# A point that no observation claims stays where it is: each is given this much of a match with its own position.
_INERTIA = 0.02
# The least spread of a mode, in mm a point, as a share of the shape's spread. Without it log λ has no lower bound.
_SPREAD_FLOOR = 1e-3


class ShapeEstimate(NamedTuple):
    """Every parameter of the criterion: shape k is pose_k(mean + Σ_p ω_kp v_p)."""

    mean: Tensor
    """``(M, 3)``"""
    modes: Tensor
    """``(P, M, 3)`` orthonormal v_p."""
    spreads: Tensor
    """``(P,)`` standard deviations λ_p."""
    poses: Tensor
    """``(K, 4, 4)``"""
    coefficients: Tensor
    """``(K, P)`` ω_kp."""

    def unposed(self) -> Tensor:
        """``(K, M, 3)`` the shapes in the model's frame."""
        return self.mean + torch.einsum("kp,pmc->kmc", self.coefficients, self.modes)

    def shapes(self) -> Tensor:
        """``(K, M, 3)`` the shapes where they were observed."""
        return transform_points(self.poses, self.unposed())


def learn_shapes(
    observations: Sequence[Tensor],
    template: Tensor,
    widths: Sequence[float],
    modes: int,
    transform: TransformKind = "affine",
    correspondences: Tensor | None = None,
    for_each: ForEach = silently,
) -> ShapeEstimate:
    """Minimise :func:`criterion` over the mean, modes, spreads, poses and coefficients.

    Args:
        observations: K point sets ``(N_k, 3)`` of any sizes.
        template: ``(M, 3)`` a first mean, which also fixes the model's frame and scale.
        widths: σ in mm for each iteration. It should fall to about half the distance between neighbouring points.
        modes: The most modes; there are never more than K - 1.
        transform: The family of the poses.
        correspondences: ``(K, M, 3)`` where each point lies in each observation, if that is known. Otherwise the
            start is EM-ICP's pose and its soft matches.
        for_each: How to go through the observations in an E-step, which is nearly all of the work.
    """
    if correspondences is None:
        poses = torch.stack([em_icp(template, points, transform).matrix for points in observations])
        correspondences = expectation(observations, transform_points(poses, template), widths[0]).targets
    poses = fit_transform(template, correspondences, transform)
    estimate = _from_shapes(transform_points(poses.inverse(), correspondences), poses, modes)
    for sigma in widths:
        matches = expectation(observations, estimate.shapes(), sigma, for_each)
        estimate = update_poses(estimate, matches, transform)
        estimate = update_coefficients(estimate, matches, sigma)
        estimate = update_modes(update_mean(estimate, matches), matches)
        # The criterion falls without bound as modes or poses grow, so restore the frame and orthonormality.
        frame = fit_transform(estimate.mean, template, transform)
        estimate = _from_shapes(transform_points(frame, estimate.unposed()), estimate.poses @ frame.inverse(), modes)
    return estimate


def criterion(estimate: ShapeEstimate, observations: Sequence[Tensor], sigma: float) -> Tensor:
    """Σ_k [Σ_p (log λ_p + ω_kp² / 2λ_p²) - Σ_i log Σ_j exp(-|s_ki - T_k m_kj|² / 2σ²)], the paper's equation 1."""
    prior = estimate.spreads.log() + (estimate.coefficients / estimate.spreads).square() / 2
    return prior.sum() - expectation(observations, estimate.shapes(), sigma).log_likelihood.sum()


def expectation(
    observations: Sequence[Tensor] | Tensor, shapes: Tensor, sigma: float | Tensor, for_each: ForEach = silently
) -> SoftMatches:
    """The E-step of each observation against its ``(K, M, 3)`` shape, with one σ for all or one for each."""
    triples = list(zip(observations, shapes, _per_shape(sigma, shapes), strict=True))
    each = for_each(lambda triple: soft_matches(*triple), triples, "Learning the shape model")
    counts, sums, log_likelihood = (
        torch.stack([part.to(shapes) for part in parts]) for parts in zip(*each, strict=True)
    )
    return SoftMatches(counts + _INERTIA, sums + _INERTIA * shapes, log_likelihood)


def update_poses(estimate: ShapeEstimate, matches: SoftMatches, transform: TransformKind) -> ShapeEstimate:
    return estimate._replace(poses=fit_transform(estimate.unposed(), matches.targets, transform, matches.counts))


def update_coefficients(estimate: ShapeEstimate, matches: SoftMatches, sigma: float | Tensor) -> ShapeEstimate:
    misfits, coefficients = matches.targets - transform_points(estimate.poses, estimate.mean), []
    priors = (_per_shape(sigma, misfits)[:, None] / estimate.spreads).square().diag_embed()
    for pose, counts, misfit, prior in zip(estimate.poses, matches.counts, misfits, priors, strict=True):
        posed = estimate.modes @ pose[:3, :3].mT
        weighted = (posed * counts[:, None]).flatten(1)
        coefficients.append(torch.linalg.solve(weighted @ posed.flatten(1).mT + prior, weighted @ misfit.flatten()))
    return estimate._replace(coefficients=torch.stack(coefficients))


def update_mean(estimate: ShapeEstimate, matches: SoftMatches) -> ShapeEstimate:
    misfits = matches.targets - estimate.shapes()
    step = _best_step(estimate, matches, misfits, torch.ones_like(estimate.poses[:, 0, 0]))
    return estimate._replace(mean=estimate.mean + step)


def update_modes(estimate: ShapeEstimate, matches: SoftMatches) -> ShapeEstimate:
    misfits, modes = matches.targets - estimate.shapes(), estimate.modes.clone()
    for mode, loadings in zip(modes, estimate.coefficients.mT, strict=True):
        step = _best_step(estimate, matches, misfits, loadings)
        mode += step
        misfits = misfits - loadings[:, None, None] * (step @ estimate.poses[:, :3, :3].mT)
    return estimate._replace(modes=modes)


def _per_shape(sigma: float | Tensor, shapes: Tensor) -> Tensor:
    return torch.as_tensor(sigma, dtype=shapes.dtype, device=shapes.device).flatten().expand(len(shapes))


def _best_step(estimate: ShapeEstimate, matches: SoftMatches, misfits: Tensor, loadings: Tensor) -> Tensor:
    """The ``(M, 3)`` field d that minimises Σ_kj n_kj |misfit_kj - loading_k A_k d_j|²."""
    linear, weights = estimate.poses[:, :3, :3], matches.counts * loadings[:, None]
    normal = torch.einsum("km,kcd->mcd", weights * loadings[:, None], linear.mT @ linear)
    return torch.linalg.solve(normal, (weights[..., None] * (misfits @ linear)).sum(0))


def _from_shapes(unposed: Tensor, poses: Tensor, modes: int) -> ShapeEstimate:
    """Principal components of ``(K, M, 3)`` shapes, without those whose spread is below the floor."""
    mean = unposed.mean(0)
    left, singular, right = torch.linalg.svd((unposed - mean).flatten(1), full_matrices=False)
    spreads = singular / len(unposed) ** 0.5
    count = min(modes, int((spreads > _SPREAD_FLOOR * spread_of(mean) * len(mean) ** 0.5).sum()))
    return ShapeEstimate(
        mean, right[:count].unflatten(1, (-1, 3)), spreads[:count], poses, (left * singular)[:, :count]
    )
