"""The losses by which the MPAM learns to find the boundary, and the context model to find the organ."""

from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class AugmentationConfig(Settings):
    """Standard deviations of the random changes made in tuning. Intensities are in quarters of the window.

    Args:
        tilt: Of a ray's direction, in radians.
        slip: Of the place on the reference that a ray is taken to be from, as a share of the reference's spread.
            Without it, the MPAM learns each training scan's quirks by place. With K scans, it is √K times less.
        turn: Of the whole scan, for the context model, in radians about each axis.
        stretch: Of log length.
        gain: Of log contrast.
        bias: Of the organ's own intensity as it is estimated, or for the context model of all intensities.
        bend: Of a smooth remapping of intensities, which stands for another sequence or scanner.
        washout: Not a deviation, but the share of samples whose bright tissues lose contrast, as in an unenhanced scan.
        noise: Of each sample.
    """

    tilt: float = 0.25
    slip: float = 0.4
    turn: float = 0.15
    stretch: float = 0.12
    gain: float = 0.25
    bias: float = 0.04
    bend: float = 0.15
    washout: float = 0.25
    noise: float = 0.06

    may_be_zero = ("tilt", "slip", "turn", "stretch", "gain", "bias", "bend", "washout", "noise")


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
    rays, truth, vertices, organs = [], [], [], _organs(cases, count)
    for case in cases:
        vertex = draws.index(len(case.normals), count)
        normals = F.normalize(case.normals[vertex] + config.tilt * draws.normal(count, 3), dim=-1)
        # Most rays hold the boundary; the tails teach the modes to say which way it lies.
        away = 0.6 * layout.reach * step * draws.normal(count, 1) * (1 + 2 * (draws.uniform(count, 1) < 0.1))
        points = case.surface.vertices[vertex] + away * normals + step * draws.normal(count, 3)
        directions = normals * (config.stretch * draws.normal(count, 1)).exp()
        rays.append(cast_rays(case.boundary_levels[scale], points, directions, step, layout.reach, layout))
        truth.append(mask_endings(case.mask, points, directions, step, layout.reach))
        vertices.append(vertex)
    values, organs = _wash_out(torch.cat(rays), organs[:, None, None], config, draws)
    varied = _vary_intensities(values - organs, config, draws)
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
        points = _context_points(case, count, draws)
        warps = torch.eye(3, device=draws.device) * (config.stretch * draws.normal(count, 1, 1)).exp()
        warps = rotation_matrix(config.turn * draws.normal(count, 3)) @ (
            warps + config.stretch / 2 * draws.normal(count, 3, 3)
        )
        # A shorter scan repeats its last slice, as sampling beyond any scan does.
        ends = 8 * context.spacings[-1] * draws.uniform(2, count, 1, 3)
        ends[..., :2] *= 3
        offsets = (context.constellation.flatten(0, 1) @ warps).maximum(-ends[0]).minimum(ends[1])
        places = (points[:, None] + offsets).chunk(len(case.context_levels), 1)
        readings.append(torch.cat([level.sample(at) for level, at in zip(case.context_levels, places, strict=True)], 1))
        positions.append(transform_points(case.to_reference, points))
        inside.append(case.mask.sample(points, padding="zeros"))
    position = torch.cat(positions)
    values, _ = _wash_out(torch.cat(readings), _organs(cases, count)[:, None], config, draws)
    shift = 3 * config.bias * draws.normal(len(values), 1, values.shape[-1])
    said = context(_vary_intensities(values + 1, config, draws) - 1 + shift)
    near = (position.norm(dim=-1) < NEAR).float()
    misplaced = (said.position - position).abs().mean(-1) / said.log_error.exp() + said.log_error
    return (
        (near * misplaced).mean()
        + F.binary_cross_entropy_with_logits(said.near, near)
        + 3 * F.binary_cross_entropy_with_logits(said.inside, torch.cat(inside))
    )


def _context_points(case: TuningCase, count: int, draws: Draws) -> Tensor:
    """Half close to the boundary, a quarter in the neighbourhood, and a quarter anywhere in the scan."""
    quarter = count // 4
    radius = 1 / case.to_reference[:3, :3].norm(dim=0).mean()
    spread = torch.where(torch.arange(count - quarter, device=draws.device) < quarter, 1.5, 0.25)[:, None] * radius
    around = case.surface.vertices[draws.index(len(case.normals), len(spread))] + spread * draws.normal(len(spread), 3)
    return torch.cat([around, transform_points(case.from_unit_cube, draws.uniform(quarter, 3))])


def _organs(cases: Sequence[TuningCase], count: int) -> Tensor:
    return torch.cat([case.organ.expand(count, -1) for case in cases])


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
