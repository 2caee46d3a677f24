"""Laying the anatomy over another method's label map, which may be a patch of it, and may be wrong in parts."""

from collections.abc import Sequence
from itertools import permutations, product
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.resampling import downsample
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import homogeneous, transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.priors import Arrangement, Structure
from torchmpam.priors.appearance.outline import Outline
from torchmpam.segmentation.placement import PlacementConfig, by_body, energy, hypotheses, place

_CELLS = 30_000  # Of the coarse grid, at most.
_TURNED_TRIED = 3
# In lost bodies: what a start away from the predicted centres costs, and a turned one, times the root of those in view.
_SHIFTED_COST, _TURNED_COST = 0.2, 0.4
_MISNAMED = 0.3  # A body on another's label is by so much less lost. That tells a swapped pair from a flipped patch.


class Overlay(NamedTuple):
    surfaces: list[Surface]
    """Each structure's mean shape, in place."""
    affine: Tensor
    """The label map's own; or, if its axes have been flipped or swapped since, the one that makes it upright."""


def overlay(
    structures: Sequence[Structure],
    arrangement: Arrangement,
    classes: Volume,
    config: PlacementConfig,
    may_be_turned: bool = False,
) -> Overlay:
    """Place all the structures, given each voxel's, numbered from 1. Some voxel must have one."""
    shares, like = _shares(classes, arrangement), arrangement.poses
    masses = shares.data.flatten(1).sum(1)
    seen, to_world = (masses > 0).nonzero()[:, 0], classes.affine.to(like)[:3, :3]
    centres = (shares.data.flatten(1) @ shares.points().view(-1, 3))[seen] / masses[seen, None]
    members = (arrangement.owners == seen[:, None]) * arrangement.volumes[:, 0]
    usual = members @ arrangement.centres / members.sum(1, keepdim=True)
    # A structure that is mostly out of view, or is only a speck, says little of where the rest are.
    fullness = (masses[seen] * shares.voxel_volume / members.sum(1)).clamp_max(1)
    turns = to_world @ _axis_changes().to(like)[: 48 if may_be_turned else 1] @ to_world.inverse()
    poses = homogeneous(turns, _geometric_median(centres - usual @ turns.mT, fullness.square() * masses[seen].sqrt()))
    starts, cost = poses[0] @ hypotheses(arrangement, config), _TURNED_COST * config.weight * len(seen) ** 0.5
    hidden = torch.ones_like(masses).index_copy(0, seen, 1 - fullness)[arrangement.owners]
    count, others = len(starts), seen[:0]
    if may_be_turned:
        at_rest = like.new_zeros(len(poses) - 1, arrangement.n_coefficients)
        energies = energy(
            arrangement, by_body(arrangement, shares, config.widths[0]), at_rest, poses[1:], config, hidden
        )
        others = 1 + energies.topk(_TURNED_TRIED, largest=False).indices
    starts = torch.cat([starts, poses[others]])
    costs = like.new_tensor([0, *[_SHIFTED_COST * config.weight] * (count - 1), *[cost] * len(others)])
    maps, energies = place(arrangement, shares, starts, config, hidden)
    points = transform_points(maps, arrangement.points[:, 0])
    covered = shares.with_data(shares.data.sum(0)).sample(points, padding="zeros").mean(-1).sum(-1)
    best = int((energies + costs - _MISNAMED * config.weight * covered).argmin())
    back = torch.eye(4).to(like) if best < count else homogeneous(starts[best, :3, :3].inverse(), 0 * centres[0])
    references = [each.shape_prior.reference for each in structures]
    return Overlay(arrangement.surfaces(references, back @ maps[best]), back.to(classes.affine) @ classes.affine)


def outline_near(structure: Structure, classes: Volume, number: int, near: Surface, share: float = 1.0) -> Outline:
    """The term that draws a surface to the voxels of one class."""
    sampling, box = structure.appearance_prior.sampling, classes.around(near.vertices, structure.shape_prior.radius)
    mask = downsample(box.with_data(box.data == number), sampling.steps[-1])
    return Outline(mask.to(near.vertices.dtype), sampling, share)


def agreement(surface: Surface, classes: Volume, number: int) -> tuple[Volume, float]:
    """A surface's mask on the part of a label map around it, and its Dice with one class there."""
    box = classes.around(surface.vertices, float(surface.radius()) / 2)
    inside, predicted = surface_to_mask(surface, box), box.data == number
    total = inside.data.count_nonzero() + predicted.count_nonzero()
    return inside, float(2 * (inside.data & predicted).count_nonzero() / total.clamp_min(1))


def _shares(classes: Volume, arrangement: Arrangement) -> Volume:
    """``(S, X, Y, Z)`` of each structure in the cells of a coarse grid."""
    box = classes.around(classes.trimmed().corners, 1.5 * arrangement.radius)
    cell = max(float(arrangement.sizes.min()) / 4, (box.data.numel() * box.voxel_volume / _CELLS) ** (1 / 3))
    shape = (torch.tensor(box.shape) * box.spacing / cell).round().clamp_min(1).minimum(torch.tensor(box.shape))
    steps, voxels = torch.tensor(box.shape) / shape, box.data.nonzero()
    cells = ((voxels + 0.5) / steps.to(voxels.device)).long()
    counts = arrangement.poses.new_zeros(len(arrangement.poses), *shape.long().tolist())
    counts.index_put_((box.data[voxels.unbind(1)].long() - 1, *cells.unbind(1)), counts.new_ones(()), accumulate=True)
    return Volume(counts / float(steps.prod()), box.affine @ homogeneous(steps.diag(), (steps - 1) / 2))


def _axis_changes() -> Tensor:
    """``(48, 3, 3)`` all ways to flip and swap an array's axes, from none on."""
    orders = torch.eye(3)[list(permutations(range(3))), :]
    return (orders[:, None] * torch.tensor(list(product((1, -1), repeat=3)))[..., None]).flatten(0, 1)


def _geometric_median(points: Tensor, weights: Tensor) -> Tensor:
    """``(..., 3)`` of ``(..., N, 3)`` points with ``(N,)`` weights, by Weiszfeld's method."""
    shares = weights.expand(points.shape[:-1])
    for _ in range(6):
        middle = (shares[..., None] * points).sum(-2) / shares.sum(-1, keepdim=True)
        shares = weights / ((points - middle[..., None, :]).norm(dim=-1) + 1e-3)
    return middle
