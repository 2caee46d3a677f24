"""Imagined patients for the context network: each point of a step sees its training scan changed in its own way."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.transforms import quarter_turns, rotation_matrix, transform_points
from torchmpam.priors.appearance.rays import SHADING_MM
from torchmpam.priors.context import NEAR, ContextModel
from torchmpam.training.augmentation import (
    DARKEST_LESION,
    LESION_RADII,
    AugmentationConfig,
    vary_intensities,
    wash_out,
)
from torchmpam.training.cases import ContextCase
from torchmpam.training.draws import Draws

_SIFTED = 4  # Of so many random points, the one that most misleads the network is a look-alike.
_TURNED_SIFTED = 0.6  # The share of those that are turned.
_CLOSE, _FAR = 0.3, 1.2  # How far points stray from a structure, in its radii.
_LONGEST_CUT = 5.0  # A simulated end of the scan is up to this many of the anatomy's radii from a point,
_CUT_SIDES = 0.25  # on this share of the six sides.


class Lesson(NamedTuple):
    """N points, and what the network should say of them."""

    readings: Tensor
    """``(N, L, P, C)``"""
    answers: Tensor
    """``(N, S + 1)`` which of the background and the structures are right."""
    position: Tensor
    """``(N, 3)``"""
    near: Tensor
    """``(N,)``"""


def imagined(
    context: ContextModel, cases: Sequence[ContextCase], count: int, config: AugmentationConfig, draws: Draws
) -> Lesson:
    """A lesson of ``count`` points a case. Its changes range from none to ``config.severity`` times the usual."""
    severities = config.severity * draws.uniform(len(cases), count, 1, 1)
    lesson = _seen(context, cases, severities, config, draws)
    values = lesson.readings
    if config.washout:
        values, _ = wash_out(values, values[:, -1:, :1].clamp_min(0.5), config, draws)
    if config.shading:
        values = _shaded(values, context, config.shading * severities.view(-1, 1), draws)
    values = vary_intensities(values + 1, config, draws, severities.view(-1, 1, 1, 1)) - 1
    return lesson._replace(readings=_mixed(values, context, config, draws))


def _seen(
    context: ContextModel, cases: Sequence[ContextCase], severity: Tensor, config: AugmentationConfig, draws: Draws
) -> Lesson:
    """What ``(K, N, 1, 1)`` points see of their cases, each with its own warp, lesion and tones."""
    shape, count = severity.shape[:2], severity.shape[1]
    points, ways, radii = _points(context, cases, count, config, draws)
    points = torch.stack([case.pyramid.snapped(own) for case, own in zip(cases, points, strict=True)])
    identity, stretch = torch.eye(3, device=draws.device), config.stretch * severity
    strains = identity * (stretch * draws.normal(*shape, 1, 1)).exp() + stretch / 2 * draws.normal(*shape, 3, 3)
    warps = _turns(draws.device)[ways] @ rotation_matrix(config.turn * draws.normal(*shape, 3)) @ strains
    values, seen, classes = _read(context, cases, points, warps, config, draws)

    rows = slice(None), slice(first := round(config.upset * count), first + round(config.lesions * count))
    before, among, warps, radii = (each[rows].flatten(0, 1) for each in (values, seen, warps, radii))
    values[rows] = _with_lesions(context, before, among, warps, radii, draws).view_as(values[rows])
    # Each structure is brighter or darker by itself, as with another contrast phase or sequence.
    tones = config.tone * severity * draws.normal(*shape, len(cases[0].meanings), values.shape[-1])
    seen += tones.shape[2] * torch.arange(math.prod(shape), dtype=seen.dtype, device=draws.device).view(*shape, 1, 1)
    for channel, tone in zip(values.unbind(-1), tones.unbind(-1), strict=True):
        channel += tone.flatten().index_select(0, seen.flatten()).view_as(seen)

    position = transform_points(torch.stack([case.to_anatomy for case in cases]), points)
    near = (position.norm(dim=-1) < NEAR) & (ways == 0)
    classes = classes.masked_fill((ways > 0) & (classes > 0), context.structures + 1)
    answers = torch.cat([case.meanings[own] for case, own in zip(cases, classes, strict=True)])
    return Lesson(values.flatten(0, 1), answers, position.flatten(0, 1), near.flatten().to(values.dtype))


def _read(
    context: ContextModel,
    cases: Sequence[ContextCase],
    points: Tensor,
    warps: Tensor,
    config: AugmentationConfig,
    draws: Draws,
) -> tuple[Tensor, Tensor, Tensor]:
    """The ``(K, N, L, P, C)`` intensities around ``(K, N, 3)`` points, the classes there, and their own classes."""
    count, levels = points.shape[1], len(context.constellation)
    to_places = torch.stack([case.pyramid.to_places for case in cases])
    # The further a level reaches, the more its surroundings slide past the point.
    reaches = config.slide * context.reading.spacings[0] * (2 ** torch.arange(levels, device=draws.device) - 1)
    slides = (to_places[:, :3, :3] @ draws.normal(len(cases), 3, count * levels)).unflatten(-1, (count, -1)) * reaches
    # A shorter scan repeats its last slice, as reading beyond any scan does.
    radii = to_places[:, :3, :3].norm(dim=-1) / torch.stack([case.to_anatomy[:3, :1] for case in cases]).norm(dim=1)
    ends = _LONGEST_CUT * radii[..., None] * draws.uniform(2, len(cases), 3, count)
    ends = ends.where(draws.uniform(*ends.shape) < _CUT_SIDES, torch.inf)[..., None, None]
    own = transform_points(to_places, points).mT[..., None, None]
    lows, highs, parts = own - ends[0], own + ends[1], []
    for k, case in enumerate(cases):
        places = context.places(case.pyramid, points[k], warps[k]).add_(slides[k, ..., None])
        indices = case.pyramid.indices(places.clamp_min_(lows[k]).clamp_max_(highs[k]))
        parts.append((case.pyramid.read(indices), case.classes.index_select(0, indices.flatten()).view_as(indices)))
    values, seen = map(torch.stack, zip(*parts, strict=True))
    return values, seen.int(), seen[:, :, 0, 0].long()  # The finest level does not slide, and begins at the point.


@cache
def _turns(device: torch.device) -> Tensor:
    """The identity, and then the wrong ways round. Half turns come often: one makes an organ's twin look like it."""
    return quarter_turns()[[0, *[1, 2, 3] * 6, *range(4, 24)]].to(device)


def _points(
    context: ContextModel, cases: Sequence[ContextCase], count: int, config: AugmentationConfig, draws: Draws
) -> tuple[Tensor, Tensor, Tensor]:
    """``(K, N, 3)`` points, which of the turns each sees its scan in, and the radius of the body that it is drawn from.

    Most are in or close to that, and some further off. The first few see it the wrong way round. The last sixth are
    look-alikes.
    """
    shape, sixth, order, parts = (len(cases), count), count // 6, torch.arange(count, device=draws.device), []
    for case in cases:
        bodies = draws.index(len(case.radii), count)
        parts.append((case.inner[bodies, draws.index(case.inner.shape[1], count)], case.radii[bodies]))
    points, radii = map(torch.stack, zip(*parts, strict=True))
    points += (torch.where(order < 4 * sixth, _CLOSE, _FAR) * radii)[..., None] * draws.normal(*shape, 3)
    ways = 1 + draws.index(len(_turns(draws.device)) - 1, *shape)
    ways[:, math.ceil(config.upset * count) :] = 0
    if sixth:
        points[:, -sixth:], ways[:, -sixth:] = _look_alikes(context, cases, sixth, config, draws)
    return points, ways, radii


@torch.no_grad()
def _look_alikes(
    context: ContextModel, cases: Sequence[ContextCase], count: int, config: AugmentationConfig, draws: Draws
) -> tuple[Tensor, Tensor]:
    """``(K, count, 3)`` places anywhere in each scan, and their turns, that most mislead the network."""
    turns, shape = _turns(draws.device), (len(cases), _SIFTED * count)
    points = transform_points(torch.stack([case.from_unit_cube for case in cases]), draws.uniform(*shape, 3))
    ways = draws.index(len(turns), *shape) * (draws.uniform(*shape) < _TURNED_SIFTED * bool(config.upset))
    readings = [context.read(case.pyramid, *own) for case, *own in zip(cases, points, turns[ways], strict=True)]
    positions = transform_points(torch.stack([case.to_anatomy for case in cases]), points)
    is_right = (positions.norm(dim=-1) < 1.1 * NEAR) & (ways == 0)
    worst = context(torch.cat(readings)).near.view(shape).masked_fill(is_right, -2.0).topk(count).indices
    return points.take_along_dim(worst[..., None], 1), ways.gather(1, worst)


def _with_lesions(
    context: ContextModel, values: Tensor, classes: Tensor, warps: Tensor, radii: Tensor, draws: Draws
) -> Tensor:
    """A dark ball near each point, in the structure that the point, or else a place close to it, is in."""
    count, (least, most) = len(values), LESION_RADII
    sizes = radii[:, None, None] * (least + (most - least) * draws.uniform(count, 1, 1))
    offsets = (warps / sizes) @ context.constellation.flatten(0, 1).mT + 0.5 * draws.normal(count, 3, 1)
    is_in_ball = (offsets.square().sum(1) < 1).view_as(classes)
    own = classes[:, :1, :1].where(classes[:, :1, :1] > 0, classes[:, :1].amax(2, keepdim=True))
    darker = (values - DARKEST_LESION * draws.uniform(count, 1, 1, 1)).clamp_min(-2)
    return darker.where((is_in_ball & (classes == own) & (own > 0))[..., None], values)


def _shaded(values: Tensor, context: ContextModel, amounts: Tensor, draws: Draws) -> Tensor:
    """Times a wave of gain across each point's surroundings, with the window's lower end for no signal."""
    count, offsets = len(values), context.constellation.flatten(0, 1)
    waves = torch.addmm(torch.pi * draws.normal(count, 1), draws.normal(count, 3) / SHADING_MM, offsets.mT).sin_()
    return (values + 2) * (waves * (amounts * draws.normal(count, 1))).exp_().view(*values.shape[:3], 1) - 2


def _mixed(values: Tensor, context: ContextModel, config: AugmentationConfig, draws: Draws) -> Tensor:
    """Beyond a random plane, a point sees another's surroundings, so that no one landmark is relied on."""
    count, spacings = len(values), context.reading.spacings
    heights = F.normalize(draws.normal(count, 3), dim=-1) @ context.constellation.flatten(0, 1).mT
    distances = 4 * spacings[0] * 2 ** (4 * draws.uniform(count, 1))
    is_beyond = heights > distances.where(draws.uniform(count, 1) < config.mixing, torch.inf)
    return values.lerp(values.roll(count // 3 + 1, 0), is_beyond.view(*values.shape[:3], 1).to(values.dtype))
