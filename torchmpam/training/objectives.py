"""The losses by which an appearance prior learns to find a boundary, and the context network an anatomy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.packing import PackedBatch
from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.volume import Volume, VolumeBatch
from torchmpam.priors import AppearancePrior, ContextModel
from torchmpam.priors.appearance.outline import between_offsets, mask_endings
from torchmpam.priors.appearance.prior import Rays
from torchmpam.registration.gmm import spread_of
from torchmpam.training.augmentation import AugmentationConfig, Lesions, vary_intensities, wash_out
from torchmpam.training.cases import ContextCase, StructureCase
from torchmpam.training.draws import Draws
from torchmpam.training.patients import imagined

_PLACES = 500  # The reference's first vertices are an even sample of it.
# The boundary is taught this many of the finest steps outside the label. Flat faces cut a convex organ's corners, and a
# fit misses thin parts more often than it invents them.
_MARGIN = 0.1
_NAMING_WEIGHT = 4.0  # Of which structure a point is in, against where it is.


def boundary_losses(
    prior: AppearancePrior, cases: Sequence[StructureCase], count: int, config: AugmentationConfig, draws: Draws
) -> Tensor:
    """``(S,)`` each scale's cross-entropy of where the label ends, on ``count`` rays a case that start off the surface.

    The scales share no parameter, so the same draws serve all.
    """
    sampling, reach, shape = prior.sampling, prior.sampling.config.rays.reach, (len(cases), count)
    vertices = draws.index(len(prior.vertices), *shape)
    parts = [
        (each.surface.vertices[own], each.normals[own], each.organ[own])
        for each, own in zip(cases, vertices, strict=True)
    ]
    origins, true_normals, organ = map(torch.stack, zip(*parts, strict=True))
    normals = F.normalize(true_normals + config.tilt * draws.normal(*shape, 3), dim=-1)
    directions = normals * (config.stretch * draws.normal(*shape, 1)).exp()
    # Most rays hold the boundary; the tails teach the modes to say which way it lies.
    away = 0.6 * reach * draws.normal(*shape, 1) * (1 + 2 * (draws.uniform(*shape, 1) < 0.1))
    away = away * normals + draws.normal(*shape, 3)
    points = torch.stack([origins + step * away for step in sampling.steps], 1)
    strides = torch.stack([step * directions for step in sampling.steps], 1)
    inner = points - _MARGIN * sampling.steps[-1] * normals[:, None]
    masks = PackedBatch([case.mask for case in cases])
    truth = mask_endings(masks, inner, strides, 1.0, reach)
    for case, own, starts, along in zip(cases, truth, points, strides, strict=True):
        if case.ignored is not None:
            own *= _drawn(case.ignored, starts, along, reach)

    slipped = prior.vertices[vertices] + config.slip * spread_of(prior.vertices) * draws.normal(*shape, 3)
    places, struck = nearest(slipped.flatten(0, 1), prior.vertices[:_PLACES]), math.ceil(config.lesions * count)
    sizes = torch.stack([case.radius for case in cases])
    lesions = Lesions.under(origins[:, :struck], true_normals[:, :struck], organ[:, :struck], sizes, draws)
    directions, organ, losses = directions.flatten(0, 1), organ.flatten(0, 1), []
    for scale, step in enumerate(sampling.steps):
        level = _Varied([case.levels[scale] for case in cases], masks, lesions, organ, step, config, draws)
        rays = Rays(points[:, scale].flatten(0, 1), directions, places, organ)
        predicted = prior.probabilities(level, scale, rays, reach)
        wanted = F.pad(truth[:, scale].flatten(0, 1), [(predicted.shape[-1] - truth.shape[-1]) // 2] * 2)
        losses.append(-(wanted * (predicted + 1e-20).log()).sum(-1).mean())
    return torch.stack(losses)


@dataclass(frozen=True)
class _Varied(PackedBatch):
    """The cases' levels as one, in which each of N rays, a case at a time, sees a scan that is changed its own way."""

    masks: VolumeBatch
    lesions: Lesions
    organ: Tensor
    step: float
    config: AugmentationConfig
    draws: Draws

    def sample(self, points: Tensor) -> Tensor:
        config, draws, organ = self.config, self.draws, self.organ[:, None]
        places = points.reshape(len(self.volumes), len(points) // len(self.volumes), -1, 3)
        values = self.lesions.pasted(super().sample(places), places, self.masks, self.step)
        washed, own = wash_out(values.flatten(0, 1), organ, config, draws)
        return (organ + vary_intensities(washed - own, config, draws)).view(*points.shape[:-1], -1)


def _drawn(ignored: Volume, points: Tensor, strides: Tensor, reach: int) -> Tensor:
    """``(..., 2 reach + 3)`` how far the label was drawn on both sides of each offset; for the two ends, all along."""
    known = 1 - between_offsets(ignored, points, strides, 1.0, reach)
    throughout = known.mean(-1, keepdim=True)
    return torch.cat([throughout, known[..., 1:] * known[..., :-1], throughout], -1)


def context_loss(
    context: ContextModel, cases: Sequence[ContextCase], count: int, config: AugmentationConfig, draws: Draws
) -> Tensor:
    """The negative log-likelihood of what and where ``count`` points a case are."""
    lesson = imagined(context, cases, count, config, draws)
    said = context(lesson.readings)
    misplaced = (said.position - lesson.position).abs().mean(-1) / said.log_error.exp() + said.log_error
    # The clamp keeps denormal floats out of the backward pass, which they would slow many times over.
    logits = F.pad(said.inside, (1, 0))
    logits = logits.maximum(logits.detach().amax(-1, keepdim=True) - 30)
    misnamed = logits.logsumexp(-1) - logits.masked_fill(~lesson.answers, -torch.inf).logsumexp(-1)
    return (lesson.near * misplaced + _NAMING_WEIGHT * misnamed).mean() + F.binary_cross_entropy_with_logits(
        said.near, lesson.near
    )
