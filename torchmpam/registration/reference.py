"""The reference surface: the mean of the training shapes, and its registration to each of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from torchmpam.geometry.meshing import remesh
from torchmpam.geometry.pairwise import nearest, spread_order
from torchmpam.geometry.surface import Surface, split_pieces
from torchmpam.geometry.transforms import fit_transform, transform_points
from torchmpam.progress import ForEach, silently
from torchmpam.registration.currents import CurrentsConfig, register_currents
from torchmpam.registration.gmm import gmm_rigid
from torchmpam.settings import Settings

_RIGID_POINTS = 300


@dataclass(frozen=True)
class ReferenceConfig(Settings):
    """Building the reference surface.

    Args:
        vertices: The most vertices that it gets. It has fewer where an edge would be shorter than a voxel.
        refinement: How many times finer than that, and so than each case's own mesh, it is then made.
        direction: Whether it is deformed onto each case, or each case onto it.
        rounds: How often it is registered to the cases and replaced by their mean.
        round_cases: The most cases in one round; the mean of more hardly differs.
        round_levels: How many of the coarsest currents levels a round uses.
        round_iterations: And how many steps it takes at each, at most.
        currents: The registration.
    """

    vertices: int = 4000
    refinement: float = 1.0
    direction: Literal["to_case", "to_reference"] = "to_case"
    rounds: int = 2
    round_cases: int = 8
    round_levels: int = 3
    round_iterations: int = 8
    currents: CurrentsConfig = field(default_factory=CurrentsConfig)

    may_be_zero = ("rounds",)


def align_surface(reference: Surface, target: Surface) -> Surface:
    """Scale a reference to the target's volume, and align it rigidly."""
    scaled = reference.with_vertices(reference.vertices * (target.radius() / reference.radius()))
    moving, fixed = (each.vertices[spread_order(each.vertices, _RIGID_POINTS)] for each in (scaled, target))
    return scaled.transformed(gmm_rigid(moving, fixed).matrix)


def register_surface(reference: Surface, target: Surface, config: ReferenceConfig | None = None) -> Surface:
    """The reference's faces over the places on a target that correspond to its vertices."""
    if len(reference.topology.pieces) == len(target.topology.pieces) > 1:
        vertices = torch.empty_like(reference.vertices)
        for piece, pair in zip(reference.topology.pieces, _paired_pieces(reference, target), strict=True):
            vertices[piece] = register_surface(*pair, config).vertices
        return reference.with_vertices(vertices)
    config, aligned = config or ReferenceConfig(), align_surface(reference, target)
    if config.direction == "to_case":
        return register_currents(aligned, target, config.currents)
    deformed = register_currents(target, aligned, config.currents).vertices
    undoing = (target.vertices - deformed)[nearest(aligned.vertices, deformed)]
    return aligned.with_vertices(aligned.vertices + aligned.topology.smoothed(undoing))


def build_reference(
    surfaces: Sequence[Surface], config: ReferenceConfig | None = None, for_each: ForEach = silently
) -> Surface:
    """The mean of surfaces of any topologies, at their mean size and orientation, centred on the origin.

    Its vertices are in farthest-point order, so the first n of them are an even sample for coarse work.
    """
    config = config or ReferenceConfig()
    widths, steps = (
        config.currents.widths[: config.round_levels],
        min(config.currents.iterations, config.round_iterations),
    )
    coarse = replace(config, currents=replace(config.currents, widths=widths, iterations=steps))
    radius = torch.stack([surface.radius() for surface in surfaces]).mean()
    reference = _most_typical(surfaces)
    vertices = len(reference.vertices)
    for index in range(config.rounds if len(surfaces) > 1 else 0):
        chosen = [surfaces[(index * config.round_cases + k) % len(surfaces)] for k in range(config.round_cases)]
        register = partial(_registered_vertices, reference, coarse)
        shapes = torch.stack(for_each(register, chosen[: len(surfaces)], f"Averaging shapes, round {index + 1}")).to(
            radius
        )
        mean = transform_points(fit_transform(shapes, shapes.mean(0), "rigid"), shapes).mean(0)
        reference = remesh(reference.with_vertices(mean), vertices)
    if config.refinement != 1:
        reference = remesh(reference, round(config.refinement * vertices))
    order = spread_order(reference.vertices, len(reference.vertices))
    centred = (reference.vertices - reference.vertices.mean(0)) * (radius / reference.radius())
    return Surface(centred[order], order.argsort()[reference.faces])


def _paired_pieces(reference: Surface, target: Surface) -> list[tuple[Surface, Surface]]:
    """Each of the reference's pieces, with the target's that lies in the same place among the others."""
    from scipy.optimize import linear_sum_assignment

    ours, theirs = split_pieces(reference), split_pieces(target)
    here, there = (torch.stack([piece.vertices.mean(0) for piece in each]) for each in (ours, theirs))
    _, order = linear_sum_assignment(torch.cdist(here - here.mean(0), there - there.mean(0)).square().cpu())
    return [(own, theirs[index]) for own, index in zip(ours, order, strict=True)]


def _registered_vertices(reference: Surface, config: ReferenceConfig, target: Surface) -> Tensor:
    """On the CPU, so that ranks can share them."""
    return register_surface(reference, target, config).vertices.cpu()


def _most_typical(surfaces: Sequence[Surface]) -> Surface:
    """Of the surfaces with the fewest handles, the one whose second moments are nearest the mean, whatever its size."""
    moments = torch.stack([surface.vertices.mT.cov() / surface.radius() ** 2 for surface in surfaces])
    oddness = (moments - moments.mean(0)).norm(dim=(1, 2)).tolist()
    return surfaces[min(range(len(surfaces)), key=lambda index: (surfaces[index].topology.genus, oddness[index]))]
