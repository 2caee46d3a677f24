"""The losses by which an appearance prior learns to find a boundary, and the context network an anatomy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.volume import VolumeBatch
from torchmpam.priors import AppearancePrior, ContextModel
from torchmpam.priors.appearance.outline import mask_endings
from torchmpam.priors.appearance.prior import Rays
from torchmpam.registration.gmm import spread_of
from torchmpam.training.augmentation import AugmentationConfig, Draws, vary_intensities, wash_out, with_lesions
from torchmpam.training.cases import ContextCase, StructureCase
from torchmpam.training.patients import imagined

_PLACES = 500  # The reference's first vertices are an even sample of it.
# The boundary is taught this many of the finest steps outside the label. Flat faces cut a convex organ's corners, and a
# fit misses thin parts more often than it invents them.
_MARGIN = 0.1
_NAMING_WEIGHT = 4.0  # Of which structure a point is in, against where it is.


def boundary_loss(
    prior: AppearancePrior,
    scale: int,
    cases: Sequence[StructureCase],
    count: int,
    config: AugmentationConfig,
    draws: Draws,
) -> Tensor:
    """The cross-entropy of where the label ends, along ``count`` rays a case that start off the surface."""
    reach, step = prior.sampling.config.rays.reach, prior.sampling.steps[scale]
    margin = _MARGIN * prior.sampling.steps[-1]
    parts = []
    for case in cases:
        vertex = draws.index(len(case.normals), count)
        normals = F.normalize(case.normals[vertex] + config.tilt * draws.normal(count, 3), dim=-1)
        # Most rays hold the boundary; the tails teach the modes to say which way it lies.
        away = 0.6 * reach * step * draws.normal(count, 1) * (1 + 2 * (draws.uniform(count, 1) < 0.1))
        points = case.surface.vertices[vertex] + away * normals + step * draws.normal(count, 3)
        directions = normals * (config.stretch * draws.normal(count, 1)).exp()
        endings = mask_endings(case.mask, points - margin * normals, directions, step, reach)
        endings = endings if case.ignored is None else endings * _drawn(case, points, directions, step, reach)
        parts.append((points, directions, vertex, case.organ[vertex], endings))
    points, directions, vertices, organ, truth = map(torch.cat, zip(*parts, strict=True))
    slipped = prior.vertices[vertices] + config.slip * spread_of(prior.vertices) * draws.normal(*points.shape)
    level = _Varied([case.levels[scale] for case in cases], cases, vertices, organ, step, config, draws)
    rays = Rays(points, directions, nearest(slipped, prior.vertices[:_PLACES]), organ)
    predicted = prior.probabilities(level, scale, rays, reach)
    return (
        -(F.pad(truth, [(predicted.shape[-1] - truth.shape[-1]) // 2] * 2) * (predicted + 1e-20).log()).sum(-1).mean()
    )


@dataclass(frozen=True)
class _Varied(VolumeBatch):
    """The cases' levels as one, in which each of N rays, a case at a time, sees a scan that is changed its own way."""

    cases: Sequence[StructureCase]
    vertices: Tensor
    organ: Tensor
    step: float
    config: AugmentationConfig
    draws: Draws

    def sample(self, points: Tensor) -> Tensor:
        config, draws, organ = self.config, self.draws, self.organ[:, None]
        shares = (each.chunk(len(self.cases)) for each in (points.reshape(len(points), -1, 3), self.vertices))
        values = [
            with_lesions(level.sample(places), places, vertex, case, self.step, config.lesions, draws)
            for level, case, places, vertex in zip(self.volumes, self.cases, *shares, strict=True)
        ]
        washed, own = wash_out(torch.cat(values), organ, config, draws)
        return (organ + vary_intensities(washed - own, config, draws)).view(*points.shape[:-1], -1)


def _drawn(case: StructureCase, points: Tensor, directions: Tensor, step: float, reach: int) -> Tensor:
    """``(N, 2 reach + 3)`` how far the label was drawn on both sides of each offset, and for the two ends all along."""
    edges = (torch.arange(2 * reach + 2, device=points.device) - reach - 0.5) * step
    known = case.known(points[:, None] + edges[:, None] * directions[:, None])
    throughout = known.mean(1, keepdim=True)
    return torch.cat([throughout, known[:, 1:] * known[:, :-1], throughout], 1)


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
