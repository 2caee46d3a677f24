"""The whole search in one scan: candidate places, the evolutionary search, the minimiser, and the verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from torchmpam.geometry.intersections import untangle
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume
from torchmpam.priors.appearance.context import ContextModel
from torchmpam.priors.appearance.prior import AppearancePrior, View
from torchmpam.priors.intensity import Scan
from torchmpam.priors.shape.model import ShapeModel
from torchmpam.priors.terms import BoundTerm, EnergyTerm
from torchmpam.segmentation.confidence import Signs, vertex_uncertainty
from torchmpam.segmentation.evolution import evolve
from torchmpam.segmentation.fitting import SegmentationConfig, Stage, run_stages
from torchmpam.segmentation.localisation import swept_poses, voted_poses


class Fit(NamedTuple):
    """A final surface, and what speaks for it."""

    surface: Surface
    signs: Signs
    uncertainty: Tensor


class _Attempt(NamedTuple):
    path: list[Surface]
    view: View
    terms: list[BoundTerm]


@dataclass
class Segmenter:
    """The priors at work on one scan."""

    scan: Scan
    shape: ShapeModel
    appearance: AppearancePrior
    context: ContextModel
    extra_terms: Sequence[EnergyTerm]
    config: SegmentationConfig
    typical: Signs
    """The training scans' signs."""

    @cached_property
    def context_levels(self) -> list[Volume]:
        return self.scan.pyramid(self.context.spacings)

    def fit(self, start: Surface | None = None) -> Fit:
        """Fit from a surface with the reference's topology, or else from the best place in the whole scan."""
        best = self._attempt(start) if start else self._best_attempt()
        path = [*best.path, *self._run(best.path[-1], self.config.stages[1:], best.terms)]
        surface = untangle(path)
        uncertainty = vertex_uncertainty(best.view.evidence(surface, len(best.view.levels) - 1))
        return Fit(surface, self.signs(surface, best.view), uncertainty)

    def signs(self, surface: Surface, view: View) -> Signs:
        return Signs.of(surface, view, self.context, self.context_levels)

    def _best_attempt(self) -> _Attempt:
        """Try places until one is convincing, which is usually the first. Within one scan, context is a fair judge."""
        judged = []
        for pose in self._candidates():
            attempt = self._attempt(self.shape.reference.transformed(pose), pose)
            signs = self.signs(attempt.path[-1], attempt.view).over(self.typical)
            judged.append((signs.boundary * signs.context**0.5, attempt))
            if signs.strength >= self.config.convincing:
                break
        return max(judged, key=lambda each: each[0])[1]

    def _candidates(self) -> Iterator[Tensor]:
        voted = voted_poses(self.context, self.context_levels, self.shape.radius)
        yield (first := next(voted))
        yield from islice(swept_poses(self.appearance, self.scan, first[:3, 3]), self.config.nearby)
        yield from islice(voted, self.config.elsewhere)

    def _attempt(self, start: Surface, pose: Tensor | None = None) -> _Attempt:
        """The first stage, after an evolutionary search if the start is only a guess at the ``pose``."""
        view = self.appearance.bind(self.scan, start)
        path = [start]
        if pose is not None:
            path.append(evolve(self.shape, pose, self.appearance.fitness(view, start), self.config.evolution))
        terms: list[BoundTerm] = [view, *(term.bind(self.scan, path[-1]) for term in self.extra_terms)]
        return _Attempt([*path, *self._run(path[-1], self.config.stages[:1], terms)], view, terms)

    def _run(self, surface: Surface, stages: Sequence[Stage], terms: Sequence[BoundTerm]) -> Iterator[Surface]:
        return run_stages(surface, stages, self.shape, self.appearance, terms, self.config)
