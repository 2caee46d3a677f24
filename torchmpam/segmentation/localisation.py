"""Finding the organ in a whole scan: by votes from context, by its boundary, or by a rough mask."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.pairwise import kernel_sum
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import fit_transform, homogeneous, transform_points
from torchmpam.geometry.volume import Volume, world_grid
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.priors.appearance.context import NEAR, ContextModel, Whereabouts
from torchmpam.priors.appearance.prior import AppearancePrior
from torchmpam.priors.intensity import Scan, interior_points

# All in organ radii.
_VOTER_SPACING, _VOTE_WIDTH, _CANDIDATES_APART = 0.5, 0.3, 1.2
_SWEEP_SPACING = 0.35
_SWEEP_STEPS, _SWEEP_VERTICES = 5, 48
_MOST_VOTERS, _SCOUTS, _OVERLAP_POINTS = 1000, 300, 150
_OVERLAP_SPACINGS = 0.6, 0.25, 0.1
# Enough to search a whole body for an organ of 3 ml.
_MOST_POINTS = 5_000_000
# The context model knows a smaller or a larger patient only if its probes are spread to match.
_PATIENT_SIZES, _MOST_STRETCH = (1 / 1.2, 1.0, 1.2), 1.13
_SIZE_SHARPNESS = 4  # A size counts by the weight of the points that agree on its pose, to this power.
# The expected error of a position is never trusted below this.
_LEAST_ERROR = 0.05


def voted_poses(
    context: ContextModel, levels: Sequence[Volume], radius: float, near: Tensor | None = None
) -> Iterator[Tensor]:
    """The likeliest ``(4, 4)`` poses of the reference in a whole scan, or ``near`` a point of the organ, best first.

    Points all over the scan say where they lie relative to the organ, and so vote for its centre. Around each peak of
    the votes, a denser set of points then gives a whole affine pose.
    """
    grid = world_grid(levels[0].corners.to(levels[0].data), _VOTER_SPACING * radius)
    if grid.data.numel() > _MOST_POINTS:
        extent = " x ".join(f"{size:.0f}" for size in grid.corners[-1] - grid.corners[0])
        raise InputError(f"the scan spans {extent} mm, too much for an organ of radius {radius:.0f} mm; check its unit")
    points = _promising(context, levels, grid.points(), near)
    said = context.survey(levels, points)
    weights, voters = (_trust(said) * levels[0].contains(points)).topk(min(_MOST_VOTERS, len(points)))
    votes = (points - radius * said.position)[voters]
    density = kernel_sum(votes, votes, weights[:, None], _VOTE_WIDTH * radius)[:, 0]
    if near is not None:  # With no vote in reach, the point itself is the centre.
        density = density * ((votes - near).norm(dim=1) < NEAR * radius)
        votes, density = torch.cat([near[None], votes]), torch.cat([torch.zeros_like(near[:1]), density])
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
    points, normals = centres[:, None] + reference.vertices[:_SWEEP_VERTICES], reference.normals()[:_SWEEP_VERTICES]
    inner = view.levels[0].sample(centres[:, None] + interior_points(reference, _SWEEP_VERTICES))
    organs = inner.median(1, keepdim=True).values.expand(-1, len(normals), -1)
    costs = view.search(0, points, normals.expand_as(points), organs, reach=4).mean_cost(2.0)
    upright = torch.eye(3).to(centre)
    return (homogeneous(upright, best) for best in _peaks(centres, (-costs).exp(), 2.1 * _SWEEP_SPACING * radius))


def resized(pose: Tensor, factor: float) -> Tensor:
    """A ``(4, 4)`` pose, scaled about the organ's centre."""
    return homogeneous(factor * pose[:3, :3], pose[:3, 3])


def overlapping_pose(reference: Surface, mask: Volume) -> Tensor:
    """The upright ``(4, 4)`` pose that best overlaps a mask, which may have strays, or show part of the organ."""
    like, radius = reference.vertices, float(reference.radius())
    voxels = mask.data.nonzero()
    marked = transform_points(mask.affine.to(like), _some(voxels).to(like))
    organ = surface_to_mask(reference, world_grid(like, radius / 5, radius / 4)).to(like.dtype)
    line = torch.arange(-2, 3).to(like)
    shifts, middle = torch.cartesian_prod(line, line, line), marked.median(0).values
    volume, inner, centre = len(voxels) * mask.voxel_volume, _some(organ.points()[organ.data > 0]), middle
    for spacing in _OVERLAP_SPACINGS:
        centres = centre + shifts * spacing * radius
        shared = volume * organ.sample(marked - centres[:, None]).mean(1)
        in_view = reference.volume() * mask.contains(centres[:, None] + inner).to(like).mean(1)
        centre = centres[(2 * shared / (volume + in_view) - 0.05 * (centres - middle).norm(dim=1) / radius).argmax()]
    return homogeneous(torch.eye(3).to(like), centre)


def _some(points: Tensor) -> Tensor:
    return points[torch.linspace(0, len(points) - 1, _OVERLAP_POINTS, dtype=torch.float64, device=points.device).long()]


def _promising(context: ContextModel, levels: Sequence[Volume], lattice: Tensor, near: Tensor | None) -> Tensor:
    """The voters of an ``(X, Y, Z, 3)`` lattice: in a large one, those beside the best of every eighth point."""
    if lattice.numel() <= 3 * 8 * _SCOUTS or near is not None:
        return lattice.view(-1, 3)
    scouts = lattice[::2, ::2, ::2]
    odds = context.survey(levels, scouts.reshape(-1, 3)).near.view(scouts.shape[:3])
    chosen = torch.zeros_like(lattice[..., 0])
    chosen[::2, ::2, ::2] = odds >= odds.flatten().topk(_SCOUTS).values[-1]
    return lattice[F.max_pool3d(chosen[None], 3, 1, 1)[0] > 0]


def _peaks(points: Tensor, heights: Tensor, apart: float) -> Iterator[Tensor]:
    """The highest of ``(N, 3)`` points, then the highest that is not near it, and so on without end."""
    while True:
        yield (peak := points[heights.argmax(0, keepdim=True)][0])
        heights = heights * ((points - peak).norm(dim=1) > apart)


def _trust(said: Whereabouts) -> Tensor:
    return said.near.sigmoid() / (1 + (said.log_error.exp() / _LEAST_ERROR).square())


def _pose_at(context: ContextModel, levels: Sequence[Volume], centre: Tensor, radius: float) -> Tensor:
    """The mean of the poses near a centre in patients of each size, which favours those that many points agree on."""
    fits = [_regressed(context, levels, centre, radius, size) for size in _PATIENT_SIZES]
    poses, supports = (torch.stack(each) for each in zip(*fits, strict=True))
    return ((_SIZE_SHARPNESS * supports.log()).softmax(0)[:, None, None] * poses).sum(0).to(centre)


def _regressed(
    context: ContextModel, levels: Sequence[Volume], centre: Tensor, radius: float, size: float
) -> tuple[Tensor, Tensor]:
    """A robust affine regression of points near a centre on the positions that they report, and its total weight."""
    radius *= size
    line = torch.linspace(-1.4 * radius, 1.4 * radius, 8, dtype=centre.dtype, device=centre.device)
    points = centre + torch.cartesian_prod(line, line, line)
    said = context.survey(levels, points, size * torch.eye(3).to(centre))
    positions, trust = radius * said.position, _trust(said) * levels[0].contains(points) + 1e-9
    # These small decompositions would each make a GPU wait, so they run on the CPU.
    placed, positions, points, trust = (each.cpu() for each in (centre + positions, positions, points, trust))
    for _ in range(5):
        weights = trust / (1 + ((placed - points).norm(dim=1) / (_VOTE_WIDTH * radius)).square()).square()
        pose = _bounded_affine(positions, points, weights)
        placed = transform_points(pose, positions)
    return resized(pose, size), weights.sum()


def _bounded_affine(source: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """A rotation after a stretch of limited size: where the votes are noise, a free fit may be flat or mirrored."""
    rotation = fit_transform(source, target, "rigid", weights)[:3, :3]
    # The source is the noisy side, so the regression runs towards it.
    strain = fit_transform(target, source, "affine", weights)[:3, :3] @ rotation
    shrinkages, axes = torch.linalg.eigh((strain + strain.mT) / 2)
    linear = rotation @ (axes / shrinkages.clamp(1 / _MOST_STRETCH, _MOST_STRETCH)) @ axes.mT
    return homogeneous(linear, (weights / weights.sum()) @ (target - source @ linear.mT))
