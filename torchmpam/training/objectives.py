"""The losses by which the MPAM learns to find the boundary, and the context model to find the organ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from torchmpam.settings import Settings
from torchmpam.training.cases import TuningCase

_PLACES = 500  # The reference's first vertices are an even sample of it.
# The boundary is taught this many of the finest steps outside the label. Flat faces cut a convex organ's corners, and a
# fit misses thin parts more often than it invents them.
_MARGIN = 0.1
_SIFTED = 6  # Of so many random points, the one that most misleads the context model is a look-alike.
_LONGEST_CUT = 5.0  # A simulated end of the scan is up to this many organ radii above or below a point.


@dataclass(frozen=True)
class AugmentationConfig(Settings):
    """Standard deviations of the random changes made in tuning. Intensities are in quarters of the window.

    Args:
        tilt: Of a ray's direction, in radians.
        slip: Of the place on the reference that a ray is taken to be from, as a share of the reference's spread.
            Without it, the MPAM learns each training scan's quirks by place. With K scans, it is √K times less.
        turn: Of the whole scan, for the context model, in radians about each axis.
        slide: Of the organ's surroundings past it, and towards or away from it, for the context model, in organ radii.
        stretch: Of log length.
        gain: Of log contrast.
        bias: Of the organ's own intensity as it is estimated, or for the context model of all intensities.
        bend: Of a smooth remapping of intensities, which stands for another sequence or scanner.
        washout: Not a deviation, but the share of CT samples whose bright tissues lose contrast, as if unenhanced.
        noise: Of each sample.
    """

    tilt: float = 0.2
    slip: float = 0.4
    turn: float = 0.15
    slide: float = 0.3
    stretch: float = 0.12
    gain: float = 0.25
    bias: float = 0.04
    bend: float = 0.15
    washout: float = 0.25
    noise: float = 0.06

    may_be_zero = ("tilt", "slip", "turn", "slide", "stretch", "gain", "bias", "bend", "washout", "noise")

    def suited(self, cases: int, is_ct: bool) -> AugmentationConfig:
        """The changes for a training set."""
        return replace(self, slip=self.slip / cases**0.5, washout=self.washout * is_ct)


class Draws:
    """Seeded random numbers on one device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def index(self, size: int, count: int) -> Tensor:
        return torch.randint(size, (count,), generator=self.generator, device=self.device)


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
        rays.append(cast_rays(case.boundary_levels[scale], points, directions, step, layout.reach, layout))
        truth.append(mask_endings(case.mask, points - margin * normals, directions, step, layout.reach))
        vertices.append(vertex)
        organs.append(case.organ[vertex])
    values, organ = _wash_out(torch.cat(rays), torch.cat(organs)[:, None, None], config, draws)
    varied = _vary_intensities(values - organ, config, draws)
    places = mpam.vertices[torch.cat(vertices)]
    places = places + config.slip * spread_of(mpam.vertices) * draws.normal(*places.shape)
    predicted = mpam(scale, varied, nearest(places, mpam.vertices[:_PLACES]))
    return -(torch.cat(truth) * predicted).sum(-1).mean()


def context_loss(
    context: ContextModel, cases: Sequence[TuningCase], count: int, config: AugmentationConfig, draws: Draws
) -> Tensor:
    """The negative log-likelihood of the whereabouts of ``count`` points a case, in randomly warped and cut scans."""
    readings, positions, inside = [], [], []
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
        places = _slid(points[:, None] + offsets, case, config.slide, draws).chunk(len(case.context_levels), 1)
        readings.append(torch.cat([level.sample(at) for level, at in zip(case.context_levels, places, strict=True)], 1))
        positions.append(transform_points(case.to_reference, points))
        inside.append(case.mask.sample(points, padding="zeros"))
    position = torch.cat(positions)
    organs = torch.cat([case.organ.mean(0).expand(count, 1, -1) for case in cases])
    values, _ = _wash_out(torch.cat(readings), organs, config, draws)
    shift = 3 * config.bias * draws.normal(len(values), 1, values.shape[-1])
    said = context(_vary_intensities(values + 1, config, draws) - 1 + shift)
    near = (position.norm(dim=-1) < NEAR).float()
    misplaced = (said.position - position).abs().mean(-1) / said.log_error.exp() + said.log_error
    return (
        (near * misplaced).mean()
        + F.binary_cross_entropy_with_logits(said.near, near)
        + 3 * F.binary_cross_entropy_with_logits(said.inside, torch.cat(inside))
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


def _slid(places: Tensor, case: TuningCase, slide: float, draws: Draws) -> Tensor:
    """``(N, P, 3)`` places in N other patients, who have the same organ, but whose other organs lie a little apart."""
    count, outward = len(places), F.normalize(places - case.surface.vertices.mean(0), dim=-1)
    push = draws.normal(count, 1, 1) * outward + outward @ draws.normal(count, 3, 3) / 2
    moves = slide * case.radius * (draws.normal(count, 1, 3) + 1.3 * push)
    return places + moves * case.apart.sample(places)[..., None]


def _wash_out(values: Tensor, organs: Tensor, config: AugmentationConfig, draws: Draws) -> tuple[Tensor, Tensor]:
    """Flatten what is above a knee somewhat below each organ's intensity. Bone, at the window's top, stays bright."""
    chance, depth, strength = draws.uniform(3, *organs.shape)
    knee, strength = organs - 1.3 * depth, (0.4 + 0.45 * strength) * (chance < config.washout)
    values, organs = (
        each - strength * (each - knee).relu() * (4 * (2 - each)).clamp(0, 1) for each in (values, organs)
    )
    return values, organs


def _vary_intensities(values: Tensor, config: AugmentationConfig, draws: Draws) -> Tensor:
    """Another gain, bias, tone curve and noise level for each item of an ``(N, ..., C)`` batch."""
    gain, bias, bend, phase, noise = draws.normal(5, len(values), *[1] * (values.ndim - 2), values.shape[-1])
    values = values + config.bend * bend * ((2 * values + 3 * phase).sin() - (3 * phase).sin())
    noise = config.noise * noise * (draws.uniform(*values.shape) - 0.5) * 12**0.5
    return values * (config.gain * gain).exp() + config.bias * bias + noise
