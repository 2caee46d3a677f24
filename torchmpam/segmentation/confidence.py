"""How far to trust a fitted surface."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Field
from torchmpam.priors.appearance.context import ContextModel
from torchmpam.priors.appearance.evidence import Evidence
from torchmpam.priors.appearance.prior import View

Status = Literal["ok", "doubtful", "not_found"]

# Chosen on degraded copies of held-out training scans, with atlases of one and of five scans.
_OK_STRENGTH, _CONFIDENCE_WIDTH, _AMPLE_CONTEXT = 0.78, 0.06, 0.4
_CLEAR_BOUNDARY, _LEAST_PRODUCT, _LEAST_CONTEXT = 0.82, 0.13, 0.03
_WITNESSES = 600  # Vertices at which the signs are read.


class Signs(NamedTuple):
    """Two independent witnesses to a surface, each from 0 to 1."""

    boundary: float
    """The MPAM's mean probability that the boundary is within about a sample of a vertex."""
    context: float
    """How well the context model agrees on which part of the organ each vertex is."""

    @classmethod
    def of(cls, surface: Surface, view: View, context: ContextModel, levels: Sequence[Field]) -> list[Signs]:
        """Weigh each surface of a batch with the reference's topology; ``levels`` is the context model's pyramid."""
        points, reference = surface.vertices[..., :_WITNESSES, :], view.prior.reference
        said = context.survey(levels, points)
        errors = (said.position - reference.vertices[:_WITNESSES] / reference.radius()).norm(dim=-1)
        agreement = said.near.sigmoid() / (1 + (errors / 0.5).square())
        means = boundary_sign(surface, view), _visible_mean(agreement, view.levels[0].contains(points))
        return [cls(*pair) for pair in torch.stack(means, -1).view(-1, 2).tolist()]

    def over(self, typical: Signs) -> Signs:
        """As shares of the training scans' signs, which is what the verdicts below are made from."""
        return Signs(self.boundary / max(typical.boundary, 1e-3), self.context / max(typical.context, 1e-3))

    @property
    def merit(self) -> float:
        """For choosing among places in one scan, where context is a fair judge."""
        return self.boundary * self.context**0.5

    @property
    def strength(self) -> float:
        """The boundary's sign, lowered where the context is poor. That varies much more, so it counts less."""
        return self.boundary * min(1.0, self.context / _AMPLE_CONTEXT) ** 0.25

    @property
    def confidence(self) -> float:
        """From 0 to 1; above a half is ``ok``."""
        return 1 / (1 + math.exp((_OK_STRENGTH - self.strength) / _CONFIDENCE_WIDTH))

    @property
    def status(self) -> Status:
        if self.strength >= _OK_STRENGTH:
            return "ok"
        both_are_weak = self.boundary < _CLEAR_BOUNDARY and self.boundary * self.context < _LEAST_PRODUCT
        return "not_found" if both_are_weak or self.context < _LEAST_CONTEXT else "doubtful"

    @classmethod
    def typical(cls, signs: Sequence[Signs]) -> Signs:
        """The median of each sign."""
        return cls(*map(median, zip(*signs, strict=True)))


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


def _visible_mean(values: Tensor, visible: Tensor) -> Tensor:
    """With less than a third of the surface in view, the rest of that third counts against it."""
    return (values * visible).sum(-1) / visible.sum(-1).clamp_min(visible.shape[-1] / 3)
