"""Evolutionary search over pose and shape (Hufnagel et al., section II.C), with the population as one batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import homogeneous, rotation_matrix, transform_points
from torchmpam.priors.shape.model import ShapeModel
from torchmpam.settings import Settings


@dataclass(frozen=True)
class EvolutionConfig(Settings):
    """The evolutionary search.

    Args:
        generations: How many there are; none skips the search.
        population: How many shapes are in one.
        vertices: How many vertices each is judged by.
        modes: How many of the learned shape modes are searched.
        shift: The first mutations' standard deviation in position, in organ radii,
        turn: in rotation, in radians,
        growth: in log size,
        deformation: and along each mode, in its standard deviations.
        cooling: Each generation's mutations are this much smaller than the last's.
    """

    generations: int = 5
    population: int = 32
    vertices: int = 128
    modes: int = 5
    shift: float = 0.08
    turn: float = 0.08
    growth: float = 0.05
    deformation: float = 0.5
    cooling: float = 0.85

    may_be_zero = ("generations", "modes")


def evolve(
    model: ShapeModel, pose: Tensor, cost: Callable[[Tensor, Tensor], Tensor], config: EvolutionConfig
) -> Surface:
    """Improve on the mean shape in each of ``(..., 4, 4)`` poses.

    Each generation mutates one parent, and the next parent is a mean of the offspring that favours the fit ones. That
    is smooth in the scan's intensities, as picking the single fittest is not, and the mutations are seeded.

    Args:
        model: The shapes.
        pose: Where to begin.
        cost: Takes ``(..., P, N, 3)`` first vertices of a population and their normals, and gives ``(..., P)`` costs.
        config: The settings.
    """
    modes, count = min(config.modes, len(model.modes)), config.vertices
    spreads = [config.shift * model.radius] * 3 + [config.turn] * 3 + [config.growth] + [config.deformation] * modes
    half = (config.generations, (config.population + 1) // 2, len(spreads))
    mutations = (torch.randn(half, generator=torch.Generator().manual_seed(0)) * torch.tensor(spreads)).to(pose)

    def placement(genes: Tensor) -> Tensor:
        linear = rotation_matrix(genes[..., 3:6]) * genes[..., 6, None, None].exp()
        return pose[..., None, :, :] @ homogeneous(linear, genes[..., :3])

    parent = pose.new_zeros(*pose.shape[:-2], 1, len(spreads))
    moves = (model.modes[:modes, :count] * model.spreads[:modes, None, None]).flatten(1)
    for generation, mutation in enumerate(mutations):
        genes = parent + torch.cat([mutation, -mutation]) * config.cooling**generation
        poses = placement(genes)
        points = transform_points(poses, model.mean[:count] + (genes[..., 7:] @ moves).unflatten(-1, (-1, 3)))
        # A mutation hardly changes the normals in the model's frame, so the parent's serve all.
        normals = model(parent[..., 7:]).normals()[..., :count, :] @ torch.linalg.inv_ex(poses[..., :3, :3]).inverse
        costs = cost(points, F.normalize(normals, dim=-1))[..., None, :]
        parent = (-2 * costs / (costs.std(-1, keepdim=True) + 1e-9)).softmax(-1) @ genes
    return model(parent[..., 0, 7:], placement(parent)[..., 0, :, :])
