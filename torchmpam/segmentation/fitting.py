"""From a start to the final surface: the stages of the search, coarse to fine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from torchmpam.geometry.surface import Surface
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.priors.appearance.region import RegionConfig
from torchmpam.priors.contact import ContactConfig
from torchmpam.priors.shape.deformations import ModelDeformation, NormalDeformation
from torchmpam.priors.shape.forces import ForceConfig, MatchedDeformation, SimplexDeformation
from torchmpam.priors.shape.model import ShapeModel
from torchmpam.priors.terms import BoundTerm, Deformation, Search
from torchmpam.segmentation.evolution import EvolutionConfig
from torchmpam.segmentation.localisation import LocalisationConfig
from torchmpam.segmentation.minimiser import minimise
from torchmpam.segmentation.placement import PlacementConfig
from torchmpam.segmentation.verdict import ConfidenceConfig
from torchmpam.settings import Settings


@dataclass(frozen=True)
class Stage(Settings):
    """A run of searches at one scale.

    Args:
        scale: Which of the appearance prior's scales, from 0 for the coarsest. One past the last is the last.
        steps: How many searches.
        first_width: How far a likely boundary pulls in the first, in samples. With none, the best is a spring.
        last_width: And in the last; the same by default.
        vertices: How many vertices search; all by default.
        moves: ``model`` keeps to the shape model, and ``free`` leaves it smoothly. The others are as published:
            ``simplex`` has shape memory, ``matched`` is drawn to the SSM through correspondence probabilities, and
            ``asm`` does not search, but replaces the surface by the SSM matched to it.
        reach: How far each way they look, in samples; by default as far as the appearance prior was trained to.
    """

    scale: int
    steps: int
    first_width: float | None = None
    last_width: float | None = None
    vertices: int | None = None
    moves: Literal["model", "free", "simplex", "matched", "asm"] = "model"
    reach: int | None = None

    may_be_zero = ("scale",)

    def widths(self) -> list[float | None]:
        """One for each search, in geometric steps."""
        if self.first_width is None:
            return [None] * self.steps
        return np.geomspace(self.first_width, self.last_width or self.first_width, self.steps).tolist()


@dataclass(frozen=True)
class SegmentationConfig(Settings):
    """How a scan is segmented.

    Args:
        localisation: The search for the anatomy's place and orientation.
        placement: The fit of all the structures' poses at once.
        evolution: Hufnagel's search over each structure's pose and shape, after that.
        stages: The minimiser's stages.
        region: The context network's part in them.
        contact: The neighbours' part.
        spring: In a free stage, how firmly a vertex is held, against a sure boundary's pull at a width of one sample.
        tension: And how firmly it is tied to each neighbour.
        forces: The strengths in ``simplex`` and ``matched`` stages.
        confidence: From a fit's signs to its status.
    """

    localisation: LocalisationConfig = field(default_factory=LocalisationConfig)
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    evolution: EvolutionConfig = field(default_factory=lambda: EvolutionConfig(generations=0))
    stages: tuple[Stage, ...] = (
        Stage(0, 5, 4.0, 1.5, vertices=300),
        Stage(1, 4, 3.0, 1.2, vertices=600),
        Stage(2, 1, 2.0, vertices=900, reach=5),
        Stage(2, 2, 2.5, 1.5, moves="free", reach=5),
        Stage(2, 1, 1.0, moves="free", reach=3),
    )
    region: RegionConfig = field(default_factory=RegionConfig)
    contact: ContactConfig = field(default_factory=ContactConfig)
    spring: float = 0.005
    tension: float = 0.2
    forces: ForceConfig = field(default_factory=ForceConfig)
    confidence: ConfidenceConfig = field(default_factory=ConfidenceConfig)


def run_stages(
    surface: Surface,
    stages: Sequence[Stage],
    shape: ShapeModel,
    sampling: Sampling,
    terms: Sequence[BoundTerm],
    config: SegmentationConfig,
) -> Iterator[Surface]:
    """Yield the surfaces after each search of each stage."""
    count = surface.vertices.shape[-2]
    for stage in stages:
        if stage.moves == "asm":
            surface = MatchedDeformation(shape, surface, config.forces).match(surface.vertices, stage.steps)
            yield surface
            continue
        scale = min(stage.scale, len(sampling.steps) - 1)
        searches = [Search(scale, min(stage.vertices or count, count), width, stage.reach) for width in stage.widths()]
        pull = sampling.spring(Search(scale, count, None))
        deformation = _deformation(stage, shape, surface, pull, config)
        for surface in minimise(deformation, terms, searches):
            yield surface


def _deformation(
    stage: Stage, shape: ShapeModel, surface: Surface, pull: float, config: SegmentationConfig
) -> Deformation:
    if stage.moves == "model":
        return ModelDeformation(shape, surface)
    if stage.moves == "free":
        return NormalDeformation(surface, config.spring * pull, config.tension * pull)
    return (SimplexDeformation if stage.moves == "simplex" else MatchedDeformation)(shape, surface, config.forces)
