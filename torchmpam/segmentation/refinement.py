"""Correcting another method's mask: the atlas's own fit where the scan speaks against the mask, and else the mask."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchmpam.geometry.distances import distances_to
from torchmpam.geometry.meshing import solid_piece
from torchmpam.geometry.pairwise import kernel_sum, nearest
from torchmpam.geometry.resampling import downsample
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.priors.appearance.outline import Outline
from torchmpam.priors.appearance.prior import View
from torchmpam.priors.shape.plausibility import plausibility
from torchmpam.segmentation.fitting import Stage, run_stages
from torchmpam.segmentation.localisation import overlapping_pose
from torchmpam.segmentation.segmenter import Attempt, Fit, Segmenter, Subject
from torchmpam.segmentation.verdict import Verdict
from torchmpam.settings import Settings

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
        local: Likewise by the support in one patch, where the two are far apart.
        far: What is far, in organ radii.
        patch: A patch's σ, in organ radii.
    """

    guidance: float = 0.5
    overall: tuple[float, float] = (0.72, 0.82)
    local: tuple[float, float] = (0.3, 0.55)
    far: float = 0.1
    patch: float = 0.1


def refine(segmenter: Segmenter, subject: Subject, prediction: Volume, config: RefinementConfig) -> tuple[Fit, Tensor]:
    """Fit to a scan and to a boolean mask on its grid that is not empty.

    Returns:
        The fit, and the ``(V,)`` belief in the prediction at each vertex, from 0 to 1.
    """
    shape, sampling = segmenter.shape, segmenter.appearance.sampling
    attempt, verdict = _own_fit(segmenter, subject, prediction, config)
    own, outline = attempt.path[-1], _outline(segmenter, prediction, attempt.path[-1])
    *_, traced = run_stages(own, _TRACING, shape, sampling, [outline], segmenter.config)
    # An atlas that doubts its own fit is in no position to overrule anyone. But an odd shape may be the patient's, so
    # it counts only as far as the prediction's is less odd.
    verdict = verdict._replace(shape=verdict.shape / min(1, float(plausibility(shape, traced))))
    doubt = 1 - _belief(own, traced, View(segmenter.appearance, attempt.levels), config)
    belief = 1 - verdict.confidence * doubt
    # Should the last of these be tangled beyond repair, an earlier one serves.
    blends = [own.with_vertices(own.vertices.lerp(traced.vertices, belief[:, None] * n / 8)) for n in range(1, 9)]
    return segmenter.judge([attempt._replace(path=attempt.path + blends)])[0], belief


def with_detail(mask: Volume, surface: Surface, prediction: Volume, belief: Tensor, config: RefinementConfig) -> Volume:
    """A surface's mask, with the prediction's own voxels close to the surface, where it is believed."""
    tolerance = max(config.far / 2 * float(surface.radius()), float(mask.spacing.min()))
    detailed = mask.with_data(mask.data.clone())
    box, theirs = (each.around(surface.vertices, 2 * tolerance) for each in (detailed, prediction))
    voxels = (box.data ^ theirs.data).nonzero()
    points = transform_points(box.affine.to(surface.vertices), voxels.to(surface.vertices))
    believed = belief[nearest(points, surface.vertices)] > 0.75
    voxels, points = voxels[believed], points[believed]
    kept = voxels[distances_to(points, surface) < tolerance].unbind(1)
    box.data[kept] = theirs.data[kept]
    # A scan's edge can cut one organ into several pieces, and a hollow into a cavity.
    if box.data.any() and mask.contains(surface.vertices).all():
        box.data.copy_(torch.from_numpy(solid_piece(box.padded(1).data.numpy(force=True))[1:-1, 1:-1, 1:-1]))
    return detailed


def _own_fit(
    segmenter: Segmenter, subject: Subject, prediction: Volume, config: RefinementConfig
) -> tuple[Attempt, Verdict]:
    """The atlas's answer, begun at the prediction; or elsewhere, if that place is poor and another is convincing."""
    reference, stages = segmenter.shape.reference, segmenter.config.stages
    start = reference.transformed(overlapping_pose(reference, prediction))
    (attempt,) = segmenter.placed([subject], [start])
    guide = replace(_outline(segmenter, prediction, start), share=config.guidance)
    (attempt,) = segmenter.advance([attempt._replace(terms=[guide])], stages[:1])
    attempts = segmenter.advance(segmenter.placed([subject], attempt.path[-1:]), stages)
    attempts[0].path.insert(0, start)
    (verdict,) = segmenter.verdicts(attempts)
    if verdict.status != "ok":
        elsewhere = segmenter.advance(segmenter.locate([subject]), stages[1:])
        (other,) = segmenter.verdicts(elsewhere)
        if other.status == "ok":
            return elsewhere[0], other
    return attempts[0], verdict


def _outline(segmenter: Segmenter, prediction: Volume, near: Surface) -> Outline:
    sampling, box = segmenter.appearance.sampling, prediction.around(near.vertices, 1.5 * segmenter.shape.radius)
    return Outline(downsample(box, sampling.steps[-1]).to(near.vertices.dtype), sampling)


def _belief(own: Surface, traced: Surface, view: View, config: RefinementConfig) -> Tensor:
    """``(V,)`` high if the scan supports the traced outline overall, except where it strays without support."""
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
    return overall * (1 - strays * (1 - _ramp((theirs + 0.01 * count) / (ours + 0.01 * count), *config.local)))


def _ramp(value: Tensor, low: float, high: float) -> Tensor:
    return ((value - low) / (high - low)).clamp(0, 1)
