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
from torchmpam.priors import Structure
from torchmpam.priors.appearance.outline import Outline
from torchmpam.priors.appearance.prior import View
from torchmpam.priors.shape.plausibility import plausibility
from torchmpam.segmentation.fitting import Stage, run_stages
from torchmpam.segmentation.localisation import overlapping_pose
from torchmpam.segmentation.segmenter import Attempt, Fit, Segmenter
from torchmpam.segmentation.verdict import Signs, Verdict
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


def refine(segmenter: Segmenter, scan: Volume, prediction: Volume, config: RefinementConfig) -> tuple[Fit, Tensor]:
    """Fit one structure to a scan and to a boolean mask on its grid that is not empty.

    Returns:
        The fit, and the ``(V,)`` belief in the prediction at each vertex, from 0 to 1.
    """
    shape, appearance = segmenter.structures[0].shape_prior, segmenter.structures[0].appearance_prior
    attempt, signs = _own_fit(segmenter, scan, prediction, config)
    own, outline = attempt.surface, _outline(segmenter.structures[0], prediction, attempt.surface)
    *_, traced = run_stages(own, _TRACING, shape, appearance.sampling, [outline], segmenter.config)
    # An atlas that doubts its own fit is in no position to overrule anyone. But an odd shape may be the patient's, so
    # it counts only as far as the prediction's is less odd.
    signs = signs._replace(shape=signs.shape / min(1, float(plausibility(shape, traced))))
    doubt = 1 - _belief(own, traced, View(appearance, attempt.levels), config)
    belief = 1 - Verdict.of(signs, segmenter.config.confidence).confidence * doubt
    # Should the last of these be tangled beyond repair, an earlier one serves.
    blends = [own.with_vertices(own.vertices.lerp(traced.vertices, belief[:, None] * n / 8)) for n in range(1, 9)]
    return segmenter.judge(0, attempt._replace(path=attempt.path + blends)), belief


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


def _own_fit(segmenter: Segmenter, scan: Volume, prediction: Volume, config: RefinementConfig) -> tuple[Attempt, Signs]:
    """The atlas's answer, begun at the prediction; or elsewhere, if that place is poor and another is convincing."""
    (structure,), stages = segmenter.structures, segmenter.config.stages
    reference = structure.shape_prior.reference

    def finished(attempt: Attempt) -> tuple[Attempt, Signs]:
        ((attempt,),) = segmenter.advance([[attempt._replace(terms=())]], stages)
        return attempt, segmenter.signs(0, attempt)

    def is_ok(signs: Signs) -> bool:
        return Verdict.of(signs, segmenter.config.confidence).status == "ok"

    (attempt,) = segmenter.begin(scan, {0: reference.transformed(overlapping_pose(reference, prediction))})
    guide = replace(_outline(structure, prediction, attempt.surface), share=config.guidance)
    here = finished(*segmenter.advance([[attempt._replace(terms=[guide])]], stages[:1])[0])
    if is_ok(here[1]):
        return here
    elsewhere = finished(*segmenter.begin(scan, {}))
    return elsewhere if is_ok(elsewhere[1]) else here


def _outline(structure: Structure, prediction: Volume, near: Surface) -> Outline:
    sampling = structure.appearance_prior.sampling
    box = prediction.around(near.vertices, 1.5 * structure.shape_prior.radius)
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
