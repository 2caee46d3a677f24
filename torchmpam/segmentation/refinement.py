"""Correcting another method's labels: the atlas's own fit where the scan speaks against them, and else the labels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmpam.geometry.distances import distances_to
from torchmpam.geometry.pairwise import kernel_sum, nearest
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.priors.appearance.prior import View
from torchmpam.segmentation.fitting import Stage, run_stages
from torchmpam.segmentation.predictions import agreement, outline_near, overlay
from torchmpam.segmentation.segmenter import Attempts, Fit, Segmenter
from torchmpam.segmentation.verdict import Signs, Status, Verdict, shape_sign
from torchmpam.settings import Settings

_BELIEVED = 0.75
_TRACING = (
    Stage(0, 4, 4.0, 1.5, vertices=1000),
    Stage(2, 3, 4.0, 1.5, vertices=1500),
    Stage(2, 2, 3.0, 1.5, moves="free"),
    Stage(2, 2, 1.5, 1.0, moves="free"),
)


@dataclass(frozen=True)
class RefinementConfig(Settings):
    """When a prediction is believed. *Support* is the MPAM's for the prediction's outline, over that for its own fit.

    Args:
        guidance: The prediction's weight in the first stage, beside the appearance prior's.
        overall: From no belief to full belief, by the support where the two are close. On held-out training scans,
            true labels have about 0.9, and a U-Net with three times the atlas's error 0.7.
        agreement: Likewise by its Dice with that fit.
        local: Likewise by the support in one patch, where the two are far apart.
        far: What is far, in organ radii.
        patch: A patch's σ, in organ radii.
        branch: How far beyond a surface's box a believed prediction may reach, in its radii.
    """

    guidance: float = 0.5
    overall: tuple[float, float] = (0.72, 0.82)
    agreement: tuple[float, float] = (0.55, 0.8)
    local: tuple[float, float] = (0.3, 0.55)
    far: float = 0.1
    patch: float = 0.1
    branch: float = 3.0


class Refined(NamedTuple):
    fit: Fit
    status: Status
    belief: Tensor
    """``(V,)`` in the prediction, from 0 to 1."""


def refine(segmenter: Segmenter, scan: Volume, classes: Volume, config: RefinementConfig) -> list[Refined]:
    """Fit each structure to a scan, and to a map on its grid of the predicted structures, numbered from 1."""
    predicted = set(classes.data.unique().tolist())
    attempts, signs = _own_fits(segmenter, scan, classes, predicted, config)
    traces, overalls, locals_, confidences = {}, {}, {}, {}
    for n, (structure, attempt) in enumerate(zip(segmenter.structures, attempts, strict=True)):
        if n + 1 in predicted:
            shape, appearance, own = structure.shape_prior, structure.appearance_prior, attempt.surface
            outline = outline_near(structure, classes, n + 1, own)
            *_, traces[n] = run_stages(own, _TRACING, shape, appearance.sampling, [outline], segmenter.config)
            overalls[n], locals_[n] = _belief(own, traces[n], View(appearance, attempt.levels), config)
            overalls[n] *= _ramp(torch.tensor(agreement(own, classes, n + 1)[1]), *config.agreement)
            # An odd shape may be the patient's, so it counts only as far as the prediction's is less odd.
            oddness = signs[n]._replace(shape=signs[n].shape / min(1, float(shape_sign(traces[n], shape))))
            confidences[n] = Verdict.of(oddness, segmenter.config.confidence).confidence
    # A doubtful fit overrules nothing, unless the prediction has failed where the atlas is sure.
    discredit = sum(confidences[n] * (1 - float(overalls[n])) for n in traces) / max(1, sum(confidences.values()))
    refined = []
    for n, attempt in enumerate(attempts):
        own, belief = attempt.surface, torch.zeros_like(attempt.surface.vertices[:, 0])
        if n in traces:
            belief = 1 - max(confidences[n], discredit) * (1 - overalls[n] * locals_[n])
            belief = (3 * belief.logit()).sigmoid()  # Halfway between two boundaries there is none.
            belief = belief[own.topology.neighbours].amin(0)  # A leak's flank is on the vertices beside it.
            # Should the last of these be tangled beyond repair, an earlier one serves.
            blends = (own.vertices.lerp(traces[n].vertices, belief[:, None] * k / 8) for k in range(1, 9))
            attempt = attempt._replace(path=[*attempt.path, *map(own.with_vertices, blends)])
        fit = segmenter.judge(n, attempt)
        is_given = n in traces and (len(attempts) == 1 or belief.mean() > _BELIEVED)
        refined.append(
            Refined(fit, "doubtful" if is_given and fit.verdict.status == "not_found" else fit.verdict.status, belief)
        )
    return refined


def with_detail(ours: Volume, theirs: Volume, refined: Sequence[Refined], config: RefinementConfig) -> Volume:
    """The surfaces' classes, with the prediction's own voxels near each surface where that believes it."""
    detailed = ours.with_data(ours.data.clone())
    for number, (fit, status, belief) in enumerate(refined, 1):
        if status == "not_found" or not (belief > _BELIEVED).any():
            continue
        surface, near = fit.surface, theirs.around(fit.surface.vertices, config.branch * float(fit.surface.radius()))
        near = near.with_data(near.data == number)
        extent = torch.cat([surface.vertices.cpu().double(), *([near.trimmed().corners] if near.data.any() else [])])
        box, predicted = (each.around(extent, float(ours.spacing.max())) for each in (detailed, theirs))
        own, wanted = box.data == number, predicted.data == number
        voxels = (own ^ wanted).nonzero()
        points = transform_points(box.affine.to(surface.vertices), voxels.to(surface.vertices))
        voxels = voxels[belief[nearest(points, surface.vertices)] > _BELIEVED]
        kept = _solid(own.index_put(voxels.unbind(1), wanted[voxels.unbind(1)]), own)
        box.data.masked_fill_(own & ~kept, 0).masked_fill_(kept, number)
    return detailed


def _solid(mask: Tensor, anchor: Tensor) -> Tensor:
    """The pieces of a mask that meet another, without the cavities that lie within that."""
    from scipy import ndimage

    given, near = mask.numpy(force=True), anchor.numpy(force=True)
    pieces, gaps = ndimage.label(given, np.ones((3, 3, 3)))[0], ndimage.label(~given)[0]
    is_kept = np.isin(pieces, pieces[given & near]) | (~given & ~np.isin(gaps, gaps[~given & ~near]))
    return torch.from_numpy(is_kept).to(mask.device)


def _own_fits(
    segmenter: Segmenter, scan: Volume, classes: Volume, predicted: Collection[int], config: RefinementConfig
) -> tuple[Attempts, list[Signs]]:
    """The atlas's answer, begun at the prediction; or elsewhere, if that place is poor and another is convincing."""
    structures, stages = segmenter.structures, segmenter.config.stages

    def finished(attempts: Attempts) -> tuple[Attempts, list[Signs]]:
        (attempts,) = segmenter.advance([[each._replace(terms=()) for each in attempts]], stages)
        return attempts, [segmenter.signs(*each) for each in enumerate(attempts)]

    def oks(signs: Sequence[Signs]) -> int:
        return sum(Verdict.of(each, segmenter.config.confidence).status == "ok" for each in signs)

    starts = overlay(structures, segmenter.arrangement, classes, segmenter.config.placement).surfaces
    guided = [
        each._replace(
            terms=[outline_near(structures[n], classes, n + 1, each.surface, config.guidance)] * (n + 1 in predicted)
        )
        for n, each in enumerate(segmenter.begin(scan, dict(enumerate(starts))))
    ]
    (drawn,) = segmenter.advance([guided], stages[:1])
    here = finished(drawn)
    # Several structures that all have their shapes and places are no accident, though the atlas may count otherwise.
    dices = [agreement(each.surface, classes, number)[1] for number, each in enumerate(drawn, 1) if number in predicted]
    if 2 * oks(here[1]) >= len(structures) or (len(dices) > 2 and fmean(dices) > config.agreement[1]):
        return here
    elsewhere = finished(segmenter.begin(scan, {}))
    return elsewhere if oks(elsewhere[1]) > oks(here[1]) else here


def _belief(own: Surface, traced: Surface, view: View, config: RefinementConfig) -> tuple[Tensor, Tensor]:
    """How far the scan supports the traced outline: overall, and ``(V,)`` where it strays from the own fit."""
    radius, finest = own.radius(), len(view.levels) - 1
    supports = torch.stack([view.evidence(each, finest).support(1.0) for each in (traced, own)], -1)
    supports = supports * view.levels[0].contains(own.vertices)[:, None]
    gaps = distances_to(own.vertices, traced).maximum(distances_to(traced.vertices, own))
    is_far = (gaps > config.far * radius).to(supports)[:, None]
    values = torch.cat([supports, is_far, torch.ones_like(is_far)], 1)
    theirs, ours, far, count = kernel_sum(own.vertices, own.vertices, values, config.patch * radius).unbind(1)
    strays = (4 * far / count).clamp_max(1)
    close = (1 - strays) @ supports
    overall = _ramp(close[0] / (close[1] + 1e-6), *config.overall)
    return overall, 1 - strays * (1 - _ramp((theirs + 0.01 * count) / (ours + 0.01 * count), *config.local))


def _ramp(value: Tensor, low: float, high: float) -> Tensor:
    return ((value - low) / (high - low)).clamp(0, 1)
