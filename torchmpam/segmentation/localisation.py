"""Finding the anatomy in a whole scan, however the patient lies, by votes from context."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.pairwise import kernel_sum
from torchmpam.geometry.pyramid import Pyramid
from torchmpam.geometry.transforms import (
    fit_transform,
    homogeneous,
    quarter_turns,
    rotation_matrix,
    scale_of,
    transform_points,
)
from torchmpam.geometry.volume import Volume
from torchmpam.priors.context import NEAR, ContextModel, Whereabouts
from torchmpam.settings import Settings

_MOST_POINTS = 625_000  # Enough to search a whole body for an organ of 3 ml.
_LEAST_POINTS, _VOTERS, _WITNESSES_A_SIDE, _REWEIGHTINGS = 400, 100, 8, 4
_MIRROR = torch.tensor([-1.0, 1.0, 1.0])


@dataclass(frozen=True)
class LocalisationConfig(Settings):
    """The search for the anatomy. Lengths are in its radii.

    Args:
        any_orientation: Whether the patient may lie any way. If not, it is as the header says, to about 30°.
        turned_share: What the votes for another orientation than the header's count. A structure's twin, upside down,
            can look much like it.
        mirror_lead: An upright place with so many times more votes in a mirror holds that twin. A turned one does
            unless its own votes, at their share, are more.
        candidates: How many peaks of the votes are looked at closely.
        rivals: At how many of those, at most, the structures are placed.
        rival_share: The share of the best one's votes that another needs for that.
        vote_width: How close votes must be to agree.
        least_error: A vote's expected error is never trusted below this.
        sizes: The sizes of patient that the context network is asked for.
        most_stretch: By what factor the anatomy's size may differ from the patient's.
    """

    any_orientation: bool = True
    turned_share: float = 0.7
    mirror_lead: float = 2.0
    candidates: int = 10
    rivals: int = 3
    rival_share: float = 0.3
    vote_width: float = 0.3
    least_error: float = 0.08
    sizes: tuple[float, ...] = (0.83, 1.0, 1.2)
    most_stretch: float = 1.1


def voted_poses(
    context: ContextModel, pyramid: Pyramid, radius: float, config: LocalisationConfig, near: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The likely ``(H, 4, 4)`` similarities from the anatomy's frame to a scan, and the ``(H,)`` votes for each.

    For each way in which the patient may lie, points all over the scan vote for the anatomy's centre. Around the best
    peaks of those votes, denser points are regressed on the positions that they report.
    Only poses ``near`` a point of the anatomy count, if one is given. A twin has no votes.
    """
    turns = _orientations(config).to(pyramid.values)
    shares = config.turned_share ** _turnedness(turns)
    points = pyramid.snapped(_scouts(pyramid.grids[0], radius))
    said = context.survey(pyramid, points.expand(len(turns), -1, -1), turns[:, None])
    trust = _trust(said, config) * pyramid.grids[0].contains(points)
    weights, voters = trust.topk(min(_VOTERS, len(points)))
    votes = (points - radius * said.position @ turns.mT).take_along_dim(voters[..., None], 1)
    density = kernel_sum(votes, votes, weights[..., None], 2 * config.vote_width * radius)[..., 0] * shares[:, None]
    if near is not None:  # With no vote in reach, the point itself is the centre.
        votes = torch.cat([near.expand(len(turns), 1, 3), votes], 1)
        density = torch.cat([1e-9 * shares[:, None], density], 1) * ((votes - near).norm(dim=-1) < NEAR * radius)
    density[0, density[0].argmax(0, keepdim=True)] += density.max()  # The header's orientation is always tried.
    ways, centres = _peaks(votes, density, radius, config.candidates)
    poses, supports = _regressed(context, pyramid, homogeneous(turns[ways], centres), radius, config)
    poses[:, :3, :3] /= scale_of(poses)[:, None, None]
    turned = _turnedness(poses[:, :3, :3])
    # A place that is as familiar in a mirror holds the anatomy's twin, from the other side of an upright patient.
    _, mirrored = _regressed(context, pyramid, homogeneous(_MIRROR.to(poses).diag(), poses[:, :3, 3]), radius, config)
    share = config.turned_share ** (1 / context.structures)  # Each structure bears witness.
    is_twin = mirrored > supports * torch.where(turned > 0.5, share, config.mirror_lead)
    merits = (supports * config.turned_share**turned).masked_fill(is_twin, -1e9)
    poses = _rivals(poses, merits, radius, config)
    sized = poses[:, None] * poses.new_tensor([[size, size, size, 1] for size in config.sizes])[:, None]
    fitted, supports = _regressed(context, pyramid, sized, radius, config)
    # The mean of each place's poses, which favours the sizes that many points agree on.
    means = ((4 * supports.log()).softmax(1)[..., None, None] * fitted).sum(1)
    return means, supports.amax(1) * ~is_twin.all()


def _orientations(config: LocalisationConfig) -> Tensor:
    """``(T, 3, 3)`` the quarter turns, and eighths: all about the long axis, and from upright about the other two."""
    if not config.any_orientation:
        return torch.eye(3)[None]
    eighths = [[0, 0, n] for n in (-3, -1, 1, 3)] + [[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]]
    return torch.cat([quarter_turns(), rotation_matrix(torch.pi / 4 * torch.tensor(eighths))])


def _cosines(turns: Tensor) -> Tensor:
    return (turns.diagonal(dim1=-2, dim2=-1).sum(-1) - 1) / 2


def _turnedness(turns: Tensor) -> Tensor:
    """From 0 within about 35° of the header's orientation, to 1 from a right angle on."""
    return (1 - _cosines(turns) / 0.8).clamp(0, 1)


def _rivals(poses: Tensor, supports: Tensor, radius: float, config: LocalisationConfig) -> Tensor:
    """The best of some rigid poses, and those that lie likewise but elsewhere, with a fair share of its support."""
    on_cpu, supports = poses.cpu(), supports.cpu()
    best, *others = supports.argsort(descending=True).tolist()
    chosen = [best]
    for index in others:
        moves = on_cpu[chosen].inverse() @ on_cpu[index]
        is_rival = (moves[:, :3, 3].norm(dim=1) > radius).all() and _cosines(moves[0, :3, :3]) > 0.5
        if is_rival and supports[index] >= config.rival_share * supports[best]:
            chosen.append(index)
    return poses[chosen[: config.rivals]]


def _scouts(scan: Volume, radius: float) -> Tensor:
    """``(N, 3)`` points all over a scan, at most a radius apart."""
    low, high = scan.corners.aminmax(dim=0)
    extent = (high - low).clamp_min(radius)
    if extent.prod() > _MOST_POINTS * radius**3:
        span = " x ".join(f"{size:.0f}" for size in high - low)
        raise InputError(f"the scan spans {span} mm, too much for an anatomy of radius {radius:.0f} mm; check its unit")
    spacing = min(radius, float(extent.prod() / _LEAST_POINTS) ** (1 / 3))
    lines = [((torch.arange(count) + 0.5) / count) for count in (extent / spacing).round().tolist()]
    return low.lerp(high, torch.cartesian_prod(*lines).double()).to(scan.data)


def _trust(said: Whereabouts, config: LocalisationConfig) -> Tensor:
    return said.near.sigmoid() / (1 + (said.log_error.exp() / config.least_error).square())


def _peaks(votes: Tensor, heights: Tensor, apart: float, count: int) -> tuple[Tensor, Tensor]:
    """The rows and places of the highest of ``(T, N, 3)`` votes, no two of which are close in one row."""
    rows, peaks = torch.arange(len(votes), device=votes.device)[:, None].expand_as(heights).flatten(), []
    votes, heights = votes.flatten(0, 1), heights.flatten()
    for _ in range(count):
        peaks.append(peak := heights.argmax(0, keepdim=True))
        heights = heights * ((rows != rows[peak]) | ((votes - votes[peak]).norm(dim=1) > apart))
    return rows[torch.cat(peaks)], votes[torch.cat(peaks)]


def _regressed(
    context: ContextModel, pyramid: Pyramid, poses: Tensor, radius: float, config: LocalisationConfig
) -> tuple[Tensor, Tensor]:
    """Better ``(..., 4, 4)`` poses, by robust regression, and the ``(...,)`` weight of the points that agree."""
    line = torch.linspace(-1.3 * radius, 1.3 * radius, _WITNESSES_A_SIDE, dtype=poses.dtype, device=poses.device)
    points = pyramid.snapped(transform_points(poses, torch.cartesian_prod(line, line, line)))
    said = context.survey(pyramid, points, poses[..., None, :3, :3])
    trust = _trust(said, config) * pyramid.grids[0].contains(points) + 1e-9
    # These small decompositions would each make a GPU wait, so they run on the CPU.
    fitted, positions, points, trust = (each.cpu() for each in (poses, radius * said.position, points, trust))
    sizes = scale_of(fitted)
    if torch.linalg.det(fitted).max() < 0:  # No turn gives a mirror image, so its positions are mirrored back.
        fitted, positions = homogeneous(fitted[..., :3, :3] * _MIRROR, fitted[..., :3, 3]), positions * _MIRROR
    for _ in range(_REWEIGHTINGS):
        misses = (transform_points(fitted, positions) - points).norm(dim=-1) / (config.vote_width * radius)
        weights = trust / (1 + misses.square()).square()
        # The reported positions are the noisy side, so the regression runs towards them.
        linear = fit_transform(points, positions, "similarity", weights)[..., :3, :3].mT
        shrinkage = linear[..., 0].norm(dim=-1).clamp_min(1e-6)
        size = (1 / shrinkage).clamp(sizes / config.most_stretch, sizes * config.most_stretch)
        linear = fit_transform(positions, points, "rigid", weights)[..., :3, :3] * size[..., None, None]
        shares = weights[..., None] / weights.sum(-1)[..., None, None]
        fitted = homogeneous(linear, (shares * (points - positions @ linear.mT)).sum(-2))
    return fitted.to(poses), weights.sum(-1).to(poses)
