"""What in a scan speaks for a fitted surface."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.pairwise import kernel_sum
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import fit_transform
from torchmpam.geometry.volume import Field
from torchmpam.priors.appearance.context import ContextModel, Whereabouts
from torchmpam.priors.appearance.evidence import Evidence
from torchmpam.priors.appearance.prior import View

# The context model agrees less with a new scan than with its own K: by the first of these, over K to the second.
_STRANGENESS, _FAMILIARITY = 0.6, 0.6
RAW_CONTEXT_SHARE = 0.2
"""The share of that agreement that a context model keeps if it reads raw intensities, as those of format 1 do."""
_TWIN_LEAD = 0.05, 0.15  # From what an organ on the midline may have, to what only a twin has.
# Of a larger turn, only half is put down to the patient: one kidney turned by 60° passes for the other.
_MOST_TURN = math.radians(45)
# With less than this share in view, the context counts for less, down to this: a pole is easier to mimic than a whole.
_AMPLE_VIEW, _LEAST_CREDIT = 0.6, 0.7
_WITNESSES = 600  # Vertices at which the signs are read.
_PATCH_WIDTH, _POSITION_WIDTH = 0.6, 0.5  # In organ radii.


class Signs(NamedTuple):
    """What speaks for a surface, each from 0 to 1."""

    boundary: float
    """The MPAM's mean probability that the boundary is within about a sample of a vertex."""
    context: float
    """How well the context model agrees on which part of the organ each vertex is."""
    patch: float = 0.0
    """Both together, where they are worst. A leak or a missing lobe hardly lowers the means."""

    @classmethod
    def of(cls, surface: Surface, view: View, context: ContextModel, levels: Sequence[Field]) -> list[Signs]:
        """Weigh each surface of a batch with the reference's topology; ``levels`` is the context model's pyramid."""
        reference, coarse = view.prior.reference, view.evidence(surface, 0, _WITNESSES)
        places = reference.vertices[:_WITNESSES] / reference.radius()
        agreement = _agreement(context, levels, coarse, reference)
        credit = (coarse.visible.to(agreement).mean(-1) / _AMPLE_VIEW).clamp(_LEAST_CREDIT, 1)
        signs = (
            boundary_sign(surface, view),
            credit * _visible_mean(agreement, coarse.visible),
            _worst_patch(coarse.support(1.0) * agreement.sqrt(), coarse.visible, places),
        )
        return [cls(*each) for each in torch.stack(signs, -1).view(-1, 3).tolist()]

    def over(self, expected: Signs) -> Signs:
        """As shares of what an atlas expects."""
        return Signs(*(own / max(usual, 1e-3) for own, usual in zip(self, expected, strict=True)))

    @classmethod
    def expected(cls, signs: Sequence[Signs], cases: int, standardised: bool = True) -> Signs:
        """Of a new scan, given those of some of an atlas's training ``cases``, and how its context model reads."""
        boundary, context, patch = map(median, zip(*signs, strict=True))
        share = 1 - _STRANGENESS / cases**_FAMILIARITY
        return cls(boundary, context * (share if standardised else RAW_CONTEXT_SHARE), patch * share**0.5)


def boundary_sign(surface: Surface, view: View, count: int = _WITNESSES) -> Tensor:
    """``(...,)`` :attr:`Signs.boundary`, from the first ``count`` vertices."""
    evidence = view.evidence(surface, len(view.levels) // 2, count)
    return _visible_mean(evidence.support(1.0), evidence.visible)


def vertex_uncertainty(evidence: Evidence) -> Tensor:
    """``(..., V)`` the root mean square distance in mm from each vertex to where its boundary may be.

    It cannot exceed the rays' reach, which is its value outside the scan.
    """
    offsets = evidence.offsets * evidence.step
    return torch.where(evidence.visible, (evidence.probabilities @ offsets.square()).sqrt(), offsets[-1])


def _agreement(context: ContextModel, levels: Sequence[Field], found: Evidence, reference: Surface) -> Tensor:
    """``(..., N)`` how well the context model agrees on which of the reference's first vertices each origin is."""
    points, vertices = found.origins, reference.vertices[:_WITNESSES]
    places = vertices / reference.radius()
    posed = fit_transform(vertices.expand_as(points), points, "similarity")[..., :3, :3]
    upright, scale = torch.eye(3).to(posed), posed[..., 0].norm(dim=-1)
    cosine = (posed.diagonal(dim1=-2, dim2=-1).sum(-1) / scale - 1) / 2
    # An organ may be turned or large by itself, or together with all that surrounds it.
    warps = upright, posed.where(cosine[..., None, None] > math.cos(_MOST_TURN), (posed + upright) / 2)
    own = [context.survey(levels, points, warp) for warp in warps]
    alone, together = (
        said.near.sigmoid() / (1 + ((said.position - places).norm(dim=-1) / _POSITION_WIDTH).square()) for said in own
    )
    agreement = alone.where(_visible_mean(alone - together, found.visible)[..., None] > 0, together)

    def familiarity(answers: Sequence[Whereabouts]) -> Tensor:
        return _visible_mean(torch.stack([said.near for said in answers]).sigmoid(), found.visible).amax(0)[..., None]

    # A place that is clearly more familiar in a mirror holds the organ's twin on the other side.
    mirrored = [context.survey(levels, points, warp * warp.new_tensor([-1, 1, 1])) for warp in warps]
    lead = familiarity(mirrored) - familiarity(own)
    return agreement * ((_TWIN_LEAD[1] - lead) / (_TWIN_LEAD[1] - _TWIN_LEAD[0])).clamp(0, 1)


def _worst_patch(values: Tensor, visible: Tensor, places: Tensor) -> Tensor:
    """``(...,)`` the least local mean of ``(..., N)`` values at ``(N, 3)`` places, of those in view."""
    weighted = torch.stack([values, torch.ones_like(values)], -1) * visible[..., None]
    total, count = kernel_sum(places, places, weighted, _PATCH_WIDTH).unbind(-1)
    return (total / count).where(visible, 1.0).amin(-1)


def _visible_mean(values: Tensor, visible: Tensor) -> Tensor:
    """With less than a third of the surface in view, the rest of that third counts against it."""
    return (values * visible).sum(-1) / visible.sum(-1).clamp_min(visible.shape[-1] / 3)
