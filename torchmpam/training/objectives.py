"""The losses by which the MPAM learns to find the boundary, and the context model to find the organ."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.transforms import rotation_matrix, transform_points
from torchmpam.priors.appearance.context import NEAR, ContextModel
from torchmpam.priors.appearance.mpam import MPAM
from torchmpam.priors.appearance.outline import mask_endings
from torchmpam.priors.appearance.rays import cast_rays
from torchmpam.registration.gmm import spread_of
from torchmpam.training.augmentation import AugmentationConfig, Draws, slid, vary_intensities, wash_out, with_lesions
from torchmpam.training.cases import TuningCase

_PLACES = 500  # The reference's first vertices are an even sample of it.
# The boundary is taught this many of the finest steps outside the label. Flat faces cut a convex organ's corners, and a
# fit misses thin parts more often than it invents them.
_MARGIN = 0.1
_SIFTED = 6  # Of so many random points, the one that most misleads the context model is a look-alike.
_LONGEST_CUT = 5.0  # A simulated end of the scan is up to this many organ radii above or below a point.


def boundary_loss(
    mpam: MPAM, scale: int, cases: Sequence[TuningCase], count: int, config: AugmentationConfig, draws: Draws
) -> Tensor:
    """The cross-entropy of where the label ends, along ``count`` rays a case that start off the surface."""
    layout, step = mpam.sampling.config.rays, mpam.sampling.steps[scale]
    margin = _MARGIN * mpam.sampling.steps[-1]
    rays, truth, vertices, organs = [], [], [], []
    for case in cases:
        vertex = draws.index(len(case.normals), count)
        normals = F.normalize(case.normals[vertex] + config.tilt * draws.normal(count, 3), dim=-1)
        # Most rays hold the boundary; the tails teach the modes to say which way it lies.
        away = 0.6 * layout.reach * step * draws.normal(count, 1) * (1 + 2 * (draws.uniform(count, 1) < 0.1))
        points = case.surface.vertices[vertex] + away * normals + step * draws.normal(count, 3)
        directions = normals * (config.stretch * draws.normal(count, 1)).exp()
        places = cast_rays(points, directions, step, layout.reach, layout)
        values = case.boundary_levels[scale].sample(places)
        rays.append(with_lesions(values, places, vertex, case, step, config.lesions, draws))
        endings = mask_endings(case.mask, points - margin * normals, directions, step, layout.reach)
        truth.append(
            endings if case.ignored is None else endings * _drawn(case, points, directions, step, layout.reach)
        )
        vertices.append(vertex)
        organs.append(case.organ[vertex])
    values, organ = wash_out(torch.cat(rays), torch.cat(organs)[:, None, None], config, draws)
    varied = vary_intensities(values - organ, config, draws)
    origins = mpam.vertices[torch.cat(vertices)]
    slipped = origins + config.slip * spread_of(mpam.vertices) * draws.normal(*origins.shape)
    predicted = mpam(scale, varied, nearest(slipped, mpam.vertices[:_PLACES]))
    return -(torch.cat(truth) * predicted).sum(-1).mean()


def _drawn(case: TuningCase, points: Tensor, directions: Tensor, step: float, reach: int) -> Tensor:
    """``(N, 2 reach + 3)`` how far the label was drawn on both sides of each offset, and for the two ends all along."""
    edges = (torch.arange(2 * reach + 2, device=points.device) - reach - 0.5) * step
    known = case.known(points[:, None] + edges[:, None] * directions[:, None])
    throughout = known.mean(1, keepdim=True)
    return torch.cat([throughout, known[:, 1:] * known[:, :-1], throughout], 1)


def context_loss(
    context: ContextModel, cases: Sequence[TuningCase], count: int, config: AugmentationConfig, draws: Draws
) -> Tensor:
    """The negative log-likelihood of the whereabouts of ``count`` points a case, in randomly warped and cut scans."""
    readings, positions, inside, known = [], [], [], []
    for case in cases:
        points = _context_points(context, case, count, draws)
        warps = torch.eye(3, device=draws.device) * (config.stretch * draws.normal(count, 1, 1)).exp()
        warps = rotation_matrix(config.turn * draws.normal(count, 3)) @ (
            warps + config.stretch / 2 * draws.normal(count, 3, 3)
        )
        # A shorter scan repeats its last slice, as sampling beyond any scan does.
        ends = _LONGEST_CUT * case.radius * draws.uniform(2, count, 1, 3)
        ends[..., :2] *= 3
        offsets = (context.constellation.flatten(0, 1) @ warps).maximum(-ends[0]).minimum(ends[1])
        places = slid(points[:, None] + offsets, case, config.slide, draws).chunk(len(case.context_levels), 1)
        readings.append(torch.cat([level.sample(at) for level, at in zip(case.context_levels, places, strict=True)], 1))
        positions.append(transform_points(case.to_reference, points))
        inside.append(case.mask.sample(points, padding="zeros"))
        known.append(case.known(points))
    position = torch.cat(positions)
    organs = torch.cat([case.organ.mean(0).expand(count, 1, -1) for case in cases])
    values, _ = wash_out(torch.cat(readings), organs, config, draws)
    shift = 3 * config.bias * draws.normal(len(values), 1, values.shape[-1])
    said = context(vary_intensities(values + 1, config, draws) - 1 + shift)
    near = (position.norm(dim=-1) < NEAR).float()
    misplaced = (said.position - position).abs().mean(-1) / said.log_error.exp() + said.log_error
    return (
        (near * misplaced).mean()
        + F.binary_cross_entropy_with_logits(said.near, near)
        + 3 * F.binary_cross_entropy_with_logits(said.inside, torch.cat(inside), torch.cat(known))
    )


def _context_points(context: ContextModel, case: TuningCase, count: int, draws: Draws) -> Tensor:
    """Half close to the boundary, a quarter in the neighbourhood, and a quarter at look-alikes anywhere in the scan."""
    quarter = count // 4
    spread = torch.where(torch.arange(count - quarter, device=draws.device) < quarter, 1.5, 0.25)[:, None] * case.radius
    around = case.surface.vertices[draws.index(len(case.normals), len(spread))] + spread * draws.normal(len(spread), 3)
    anywhere = transform_points(case.from_unit_cube, draws.uniform(_SIFTED * quarter, 3))
    with torch.no_grad():
        odds = context.survey(case.context_levels, anywhere).near
    is_near = transform_points(case.to_reference, anywhere).norm(dim=-1) < 1.25 * NEAR
    return torch.cat([around, anywhere[odds.masked_fill(is_near, -torch.inf).topk(quarter).indices]])
