"""The whole search in a batch of scans: candidate places, the evolutionary search, the minimiser, and the verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.intersections import untangle
from torchmpam.geometry.surface import Surface, stacked, unbatched
from torchmpam.geometry.transforms import fit_transform
from torchmpam.geometry.volume import Volume, stacked_levels
from torchmpam.priors.appearance.context import ContextModel
from torchmpam.priors.appearance.prior import AppearancePrior, View
from torchmpam.priors.intensity import Scan
from torchmpam.priors.shape.model import ShapeModel
from torchmpam.priors.shape.plausibility import plausibility
from torchmpam.priors.terms import BoundTerm, EnergyTerm, side_by_side
from torchmpam.segmentation.evolution import evolve
from torchmpam.segmentation.fitting import SegmentationConfig, Stage, run_stages
from torchmpam.segmentation.localisation import resized, swept_poses, voted_poses
from torchmpam.segmentation.signs import Signs, vertex_uncertainty
from torchmpam.segmentation.verdict import Verdict

_SMALLER, _LARGER = 0.75, 1.2
# The earlier start is the likelier, so a later one must beat it by this factor: a leak can raise the merit a little.
_CLEAR_LEAD = 1.05
_UNRIVALLED = 1.15  # A first fit has beaten no other, so it must be this much more convincing.


@dataclass(frozen=True)
class Subject:
    """A scan, and what else is known of the organ in it."""

    scan: Scan
    context_spacings: Sequence[float]
    terms: Sequence[EnergyTerm] = ()
    near: Tensor | None = None
    """``(3,)`` a point in or on the organ."""

    @cached_property
    def context_levels(self) -> list[Volume]:
        return self.scan.pyramid(self.context_spacings)


class Attempt(NamedTuple):
    """A fit under way in one scan."""

    subject: Subject
    path: list[Surface]
    levels: Sequence[Volume]
    """The appearance prior's pyramid around it."""
    terms: Sequence[BoundTerm]
    """The subject's own."""


class Fit(NamedTuple):
    """A final surface, and what speaks for it."""

    surface: Surface
    verdict: Verdict
    uncertainty: Tensor


class _Trial(NamedTuple):
    attempt: Attempt
    verdict: Verdict


@dataclass(frozen=True)
class Segmenter:
    """The priors at work. Each method takes a list with an item for each scan, and runs them as one batch."""

    shape: ShapeModel
    appearance: AppearancePrior
    context: ContextModel
    config: SegmentationConfig
    expected: Signs
    """Of a new scan."""

    def subject(self, scan: Scan, terms: Sequence[EnergyTerm] = (), near: Tensor | None = None) -> Subject:
        return Subject(scan, self.context.spacings, terms, near)

    def placed(self, subjects: Sequence[Subject], starts: Sequence[Surface]) -> list[Attempt]:
        """Attempts at surfaces that have the reference's topology."""
        return [
            Attempt(
                subject,
                [start],
                self.appearance.sampling.pyramid(subject.scan, start),
                [term.bind(subject.scan, start) for term in subject.terms],
            )
            for subject, start in zip(subjects, starts, strict=True)
        ]

    def begin(self, subjects: Sequence[Subject], starts: Sequence[Surface]) -> list[Attempt]:
        """The first stage, from such surfaces."""
        return self.advance(self.placed(subjects, starts), self.config.stages[:1])

    def locate(self, subjects: Sequence[Subject]) -> list[Attempt]:
        """The first stage, at the best place in each scan.

        Starts are tried until the best is convincing, which usually takes one or two.
        """
        trials: list[list[_Trial]] = [[] for _ in subjects]
        pending = {index: self._candidates(subject, trials[index]) for index, subject in enumerate(subjects)}
        while poses := {index: pose for index, rest in pending.items() if (pose := next(rest, None)) is not None}:
            attempts = self._evolved([subjects[index] for index in poses], torch.stack(list(poses.values())))
            for index, attempt, verdict in zip(poses, attempts, self.verdicts(attempts), strict=True):
                trials[index].append(_Trial(attempt, verdict))
                needed = self.config.convincing * (_UNRIVALLED if len(trials[index]) == 1 else 1)
                if _best(trials[index]).verdict.strength >= needed:
                    del pending[index]
        return [_best(own).attempt for own in trials]

    def advance(self, attempts: Sequence[Attempt], stages: Sequence[Stage]) -> list[Attempt]:
        """The attempts after more stages."""
        terms: list[BoundTerm] = [self.view(attempts), *side_by_side([attempt.terms for attempt in attempts])]
        path = run_stages(_latest(attempts), stages, self.shape, self.appearance.sampling, terms, self.config)
        return _extended(attempts, list(path))

    def finish(self, attempts: Sequence[Attempt]) -> list[Fit]:
        """The stages after the first, and the verdict."""
        return self.judge(self.advance(attempts, self.config.stages[1:]))

    def judge(self, attempts: Sequence[Attempt]) -> list[Fit]:
        """Free the surfaces of self-intersections, and weigh them."""
        attempts = [attempt._replace(path=[untangle(attempt.path)]) for attempt in attempts]
        view, surfaces = self.view(attempts), _latest(attempts)
        uncertainties = vertex_uncertainty(view.evidence(surfaces, len(view.levels) - 1))
        return list(map(Fit, unbatched(surfaces), self.verdicts(attempts), uncertainties, strict=True))

    def verdicts(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        surfaces, levels = _latest(attempts), stacked_levels([attempt.subject.context_levels for attempt in attempts])
        signs = Signs.of(surfaces, self.view(attempts), self.context, levels)
        shapes = plausibility(self.shape, surfaces).tolist()
        return [Verdict(*own.over(self.expected), shape) for own, shape in zip(signs, shapes, strict=True)]

    def view(self, attempts: Sequence[Attempt]) -> View:
        return View(self.appearance, stacked_levels([attempt.levels for attempt in attempts]))

    def _candidates(self, subject: Subject, trials: Sequence[_Trial]) -> Iterator[Tensor]:
        """Poses to start from. The caller adds the outcome of each to ``trials`` before it asks for the next."""
        voted = voted_poses(self.context, subject.context_levels, self.shape.radius, subject.near)
        yield (first := next(voted))
        # Too large a start may swallow a neighbour. Too small a one may stop at a fissure, and miss the lobe beyond.
        yield resized(first, _SMALLER)
        if not _best(trials).verdict.is_in_place:
            yield from islice(swept_poses(self.appearance, subject.scan, first[:3, 3]), self.config.nearby)
            yield from islice(voted, self.config.elsewhere)
        for _ in range(self.config.larger if _best(trials).verdict.status != "not_found" else 0):
            fit = _best(trials).attempt.path[-1]
            yield resized(fit_transform(self.shape.mean, fit.vertices, "affine"), _LARGER)
            if _best(trials) is not trials[-1]:
                return

    def _evolved(self, subjects: Sequence[Subject], poses: Tensor) -> list[Attempt]:
        """The evolutionary search from ``(B, 4, 4)`` guesses, and then the first stage."""
        starts = self.shape.reference.transformed(poses)
        attempts = self.placed(subjects, unbatched(starts))
        fittest = evolve(self.shape, poses, self.appearance.fitness(self.view(attempts), starts), self.config.evolution)
        return self.advance(_extended(attempts, [fittest]), self.config.stages[:1])


def _best(trials: Sequence[_Trial]) -> _Trial:
    return reduce(lambda best, trial: trial if trial.verdict.merit > _CLEAR_LEAD * best.verdict.merit else best, trials)


def _latest(attempts: Sequence[Attempt]) -> Surface:
    return stacked([attempt.path[-1] for attempt in attempts])


def _extended(attempts: Sequence[Attempt], batches: Sequence[Surface]) -> list[Attempt]:
    return [
        attempt._replace(path=[*attempt.path, *(batch.with_vertices(batch.vertices[index]) for batch in batches)])
        for index, attempt in enumerate(attempts)
    ]
