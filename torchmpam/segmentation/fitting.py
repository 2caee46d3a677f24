"""From a start to the final surface: the stages of the search, coarse to fine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from torchmpam.geometry.surface import Surface
from torchmpam.priors.appearance.mpam import MPAM
from torchmpam.priors.shape.deformations import ModelDeformation, NormalDeformation
from torchmpam.priors.shape.model import ShapeModel
from torchmpam.priors.terms import BoundTerm, Deformation, Search
from torchmpam.segmentation.evolution import EvolutionConfig
from torchmpam.segmentation.minimiser import minimise
from torchmpam.settings import Settings


@dataclass(frozen=True)
class Stage(Settings):
    """A run of searches at one scale.

    Args:
        scale: Which of the appearance prior's scales, from 0 for the coarsest. One past the last is the last.
        steps: How many searches.
        first_width: How far a likely boundary pulls in the first, in samples.
        last_width: And in the last.
        vertices: How many vertices search; all by default.
        free: Whether the surface may leave the shape model.
    """

    scale: int
    steps: int
    first_width: float
    last_width: float
    vertices: int | None = None
    free: bool = False

    may_be_zero = ("scale",)


@dataclass(frozen=True)
class SegmentationConfig(Settings):
    """How a scan is segmented.

    Args:
        candidates: The most places at which a coarse fit is tried.
        least_votes: A place is tried if it has at least this share of the best one's votes.
        evolution: The search over pose and shape at each place.
        stages: The minimiser's stages. The first runs at each place, and the rest at the best.
        spring: In a free stage, how firmly a vertex is held, against a sure boundary's pull at a width of one sample.
        tension: And how firmly it is tied to each neighbour.
    """

    candidates: int = 3
    least_votes: float = 0.25
    evolution: EvolutionConfig = field(default_factory=EvolutionConfig)
    stages: tuple[Stage, ...] = (
        Stage(0, 6, 4.0, 1.5, vertices=600),
        Stage(1, 4, 3.0, 1.2, vertices=1200),
        Stage(2, 2, 2.5, 1.2, vertices=2000),
        Stage(2, 2, 3.0, 2.0, free=True),
        Stage(2, 2, 2.0, 1.2, free=True),
        Stage(2, 1, 1.0, 1.0, free=True),
    )
    spring: float = 0.005
    tension: float = 0.2


def run_stages(
    surface: Surface,
    stages: Sequence[Stage],
    shape: ShapeModel,
    appearance: MPAM,
    terms: Sequence[BoundTerm],
    config: SegmentationConfig,
) -> Iterator[Surface]:
    """Yield the surface after each search of each stage."""
    count = len(surface.vertices)
    for stage in stages:
        scale = min(stage.scale, len(appearance.steps) - 1)
        pull = appearance.config.weight / count / appearance.steps[scale] ** 2
        deformation: Deformation = (
            NormalDeformation(surface, config.spring * pull, config.tension * pull)
            if stage.free
            else ModelDeformation(shape, surface)
        )
        widths = np.geomspace(stage.first_width, stage.last_width, stage.steps).tolist()
        searches = [Search(scale, min(stage.vertices or count, count), width) for width in widths]
        for surface in minimise(deformation, terms, searches):
            yield surface
