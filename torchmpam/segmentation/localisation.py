"""Finding the organ in a whole scan, by votes from context."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.pairwise import kernel_sum
from torchmpam.geometry.transforms import fit_transform, homogeneous, transform_points
from torchmpam.geometry.volume import Volume, world_grid
from torchmpam.priors.appearance.context import ContextModel, Whereabouts
from torchmpam.priors.appearance.prior import AppearancePrior
from torchmpam.priors.intensity import Scan, interior_points

# All in organ radii.
_VOTER_SPACING, _VOTE_WIDTH, _CANDIDATES_APART = 0.5, 0.3, 1.2
_SWEEP_SPACING = 0.35
_SWEEP_STEPS, _SWEEP_VERTICES = 5, 48
_MOST_VOTERS = 1000
# Enough to search a whole body for an organ of 3 ml.
_MOST_POINTS = 5_000_000
_MOST_STRETCH = 1.2
# The expected error of a position is never trusted below this.
_LEAST_ERROR = 0.05


def voted_poses(context: ContextModel, levels: Sequence[Volume], radius: float) -> Iterator[Tensor]:
    """The likeliest ``(4, 4)`` poses of the reference in a whole scan, best first.

    Points all over the scan say where they lie relative to the organ, and so vote for its centre. Around each peak of
    the votes, a denser set of points then gives a whole affine pose.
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
    return (_pose_at(context, levels, centre, radius) for centre in _peaks(votes, density, _CANDIDATES_APART * radius))


def swept_poses(appearance: AppearancePrior, scan: Scan, centre: Tensor) -> Iterator[Tensor]:
    """Upright ``(4, 4)`` poses around a centre, best first, by how well the appearance prior likes their boundaries.

    An organ's surroundings say only roughly where it is, above all if they were learned from one scan.
    """
    reference = appearance.reference
    radius = float(reference.radius())
    line = torch.arange(-_SWEEP_STEPS, _SWEEP_STEPS + 1).to(centre) * _SWEEP_SPACING * radius
    shifts = torch.cartesian_prod(line, line, line)
    centres = centre + shifts[shifts.norm(dim=1) <= 1.05 * line[-1]]
    view = appearance.bind(scan, reference.with_vertices(2.2 * reference.vertices + centre))
    organs = view.levels[0].sample(centres[:, None] + interior_points(reference, _SWEEP_VERTICES)).median(1).values
    points = centres[:, None] + reference.vertices[:_SWEEP_VERTICES]
    costs = view.search(0, points, reference.normals()[:_SWEEP_VERTICES].expand_as(points), organs, reach=4).mean_cost(
        2.0
    )
    upright = torch.eye(3).to(centre)
    return (homogeneous(upright, best) for best in _peaks(centres, (-costs).exp(), 2.1 * _SWEEP_SPACING * radius))


def _peaks(points: Tensor, heights: Tensor, apart: float) -> Iterator[Tensor]:
    """The highest of ``(N, 3)`` points, then the highest that is not near it, and so on without end."""
    while True:
        yield (peak := points[heights.argmax(0, keepdim=True)][0])
        heights = heights * ((points - peak).norm(dim=1) > apart)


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
