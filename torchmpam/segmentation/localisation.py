"""Finding the organ in a whole scan, by votes from context."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.pairwise import kernel_sum
from torchmpam.geometry.transforms import fit_transform, homogeneous, transform_points
from torchmpam.geometry.volume import Volume, world_grid
from torchmpam.priors.appearance.context import ContextModel, Whereabouts

# All in organ radii.
_VOTER_SPACING, _VOTE_WIDTH, _CANDIDATES_APART = 0.5, 0.3, 1.2
_MOST_VOTERS = 1000
# Enough to search a whole body for an organ of 3 ml.
_MOST_POINTS = 5_000_000
_MOST_STRETCH = 1.33
# The expected error of a position is never trusted below this.
_LEAST_ERROR = 0.05


def candidate_poses(
    context: ContextModel, levels: Sequence[Volume], radius: float, count: int
) -> tuple[Tensor, Tensor]:
    """The likeliest places of the organ, best first.

    Points all over the scan say where they lie relative to the organ, and so vote for its centre. Around each peak of
    the votes, a denser set of points then gives a whole affine pose.

    Returns:
        ``(count, 4, 4)`` poses of the reference, and ``(count,)`` the weight of the votes for each.
    """
    grid = world_grid(levels[0].corners.to(levels[0].data), _VOTER_SPACING * radius)
    if grid.data.numel() > _MOST_POINTS:
        extent = " x ".join(f"{size:.0f}" for size in grid.corners[-1] - grid.corners[0])
        raise InputError(f"the scan spans {extent} mm, too much for an organ of radius {radius:.0f} mm; check its unit")
    points = grid.points().view(-1, 3)
    said = context.survey(levels, points)
    weights, voters = (_trust(said) * levels[0].contains(points)).topk(min(_MOST_VOTERS, len(points)))
    votes = (points - radius * said.position)[voters]
    density = kernel_sum(votes, votes, weights[:, None], _VOTE_WIDTH * radius)[:, 0]
    poses, strengths = [], []
    for _ in range(count):
        strength, peak = density.max(0, keepdim=True)
        poses.append(_pose_at(context, levels, votes[peak][0], radius))
        strengths.append(strength)
        density = density * ((votes - votes[peak]).norm(dim=1) > _CANDIDATES_APART * radius)
    return torch.stack(poses), torch.cat(strengths)


def _trust(said: Whereabouts) -> Tensor:
    return said.near.sigmoid() / (1 + (said.log_error.exp() / _LEAST_ERROR).square())


def _pose_at(context: ContextModel, levels: Sequence[Volume], centre: Tensor, radius: float) -> Tensor:
    """A robust affine regression of points near a centre on the positions that they report."""
    line = torch.linspace(-1.4 * radius, 1.4 * radius, 11, dtype=centre.dtype, device=centre.device)
    points = centre + torch.cartesian_prod(line, line, line)
    said = context.survey(levels, points)
    positions, trust = radius * said.position, _trust(said) * levels[0].contains(points) + 1e-9
    placed = centre + positions
    for _ in range(5):
        weights = trust / (1 + ((placed - points).norm(dim=1) / (_VOTE_WIDTH * radius)).square()).square()
        pose = _bounded_affine(positions, points, weights)
        placed = transform_points(pose, positions)
    return pose


def _bounded_affine(source: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """A rotation after a stretch of limited size: where the votes are noise, a free fit may be flat or mirrored."""
    rotation = fit_transform(source, target, "rigid", weights)[:3, :3]
    # The source is the noisy side, so the regression runs towards it.
    strain = fit_transform(target, source, "affine", weights)[:3, :3] @ rotation
    shrinkages, axes = torch.linalg.eigh((strain + strain.mT) / 2)
    linear = rotation @ (axes / shrinkages.clamp(1 / _MOST_STRETCH, _MOST_STRETCH)) @ axes.mT
    return homogeneous(linear, (weights / weights.sum()) @ (target - source @ linear.mT))
