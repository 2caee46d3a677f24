"""How far to trust a fitted surface."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.priors.appearance.evidence import Evidence
from torchmpam.priors.appearance.prior import View
from torchmpam.priors.context import Whereabouts
from torchmpam.priors.shape.model import ShapeModel
from torchmpam.priors.shape.plausibility import plausibility
from torchmpam.settings import Settings

type Status = Literal["ok", "doubtful", "not_found"]

WITNESSES = 400
"""The first so many vertices are where a sign is read."""

_POSITION_WIDTH = 0.5  # In the anatomy's radii.
_LEAST_VOLUME = 1 / 3  # Of the usual, below which a size counts against a fit.


class Signs(NamedTuple):
    """What speaks for a surface. Each is about 1 for a good fit, and falls towards 0."""

    region: float
    """Its soft Dice with the context network's belief in the structure."""
    place: float
    """How well that network agrees on where in the anatomy its vertices are."""
    boundary: float
    """The appearance prior's support for it, over that for the training labels."""
    shape: float
    """Its plausibility: part of an organ can have a clean edge all round, but not its proportions or size."""
    counted: float = 1.0
    """How clearly its place in a row of like structures beats the next."""


@dataclass(frozen=True)
class ConfidenceConfig(Settings):
    """Confidence is the logistic of a weighted sum of the logs of the :class:`Signs`, fitted on held-out cases.

    The sureness of a count multiplies that.

    Args:
        odds: Its log odds where every sign is 1.
        weights: Of the region, the place, the boundary and the shape.
        least_presence: A structure is not found if its region, times the root of its place and shape, is below this.
        least_lead: In a row of like structures, a count is doubtful unless its log odds lead the next one's by this.
    """

    odds: float = 4.4
    weights: tuple[float, float, float, float] = (10.0, 1.0, 2.0, 2.0)
    least_presence: float = 0.15
    least_lead: float = 3.0

    may_be_zero = ("weights", "least_presence", "least_lead")


class Verdict(NamedTuple):
    confidence: float
    """From 0 to 1; a half or more is ``ok``."""
    status: Status

    @classmethod
    def of(cls, signs: Signs, config: ConfidenceConfig) -> Verdict:
        logs = (math.log(min(max(sign, 1e-3), 1)) for sign in signs[:4])
        confidence = signs.counted / (1 + math.exp(min(-config.odds - math.sumprod(config.weights, logs), 100)))
        if signs.region * (signs.place * min(signs.shape, 1)) ** 0.5 < config.least_presence:
            return cls(min(confidence, 0.49), "not_found")
        return cls(confidence, "ok" if confidence >= 0.5 else "doubtful")


def shape_sign(surface: Surface, model: ShapeModel) -> Tensor:
    """A surface that has nothing to hold on to shrinks."""
    return plausibility(model, surface) * ((surface.radius() / model.radius) ** 3 / _LEAST_VOLUME).clamp_max(1)


def region_sign(surface: Surface, odds: Volume) -> Tensor:
    inside, believed = surface_to_mask(surface, odds).data, odds.data.sigmoid()
    return 2 * (believed * inside).sum() / (inside.sum() + believed.sum())


def place_sign(said: Whereabouts, positions: Tensor, visible: Tensor) -> Tensor:
    """Given what is said of ``(N,)`` vertices, whose ``(N, 3)`` mean positions in the anatomy are known."""
    misses = (said.position - positions).norm(dim=-1) / _POSITION_WIDTH
    return _visible_mean(said.near.sigmoid() / (1 + misses.square()), visible)


def boundary_sign(surface: Surface, view: View, count: int = WITNESSES) -> Tensor:
    """``(...,)`` the mean probability that the boundary is within about a sample of the first ``count`` vertices."""
    evidence = view.evidence(surface, len(view.levels) // 2, count)
    return _visible_mean(evidence.support(1.0), evidence.visible)


def vertex_uncertainty(evidence: Evidence) -> Tensor:
    """``(..., V)`` the root mean square distance in mm from each vertex to where its boundary may be.

    It cannot exceed the rays' reach, which is its value outside the scan.
    """
    offsets = evidence.offsets * evidence.step
    return torch.where(evidence.visible, (evidence.probabilities @ offsets.square()).sqrt(), evidence.farthest)


def _visible_mean(values: Tensor, visible: Tensor) -> Tensor:
    """With less than a third of the surface in view, the rest of that third counts against it."""
    return (values * visible).sum(-1) / visible.sum(-1).clamp_min(visible.shape[-1] / 3)
