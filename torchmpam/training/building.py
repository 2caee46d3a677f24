"""Building: the stage of training that fixes the shapes of an atlas's parameters."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.atlas import Atlas, Summary
from torchmpam.errors import InputError, listed
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.io import checks
from torchmpam.io.anatomy import identities
from torchmpam.io.files import for_all, naming
from torchmpam.priors import AppearancePrior, Arrangement, ContextModel, Normalisation, ShapeModel, Structure
from torchmpam.priors.appearance.examples import Example
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.priors.context import Reading
from torchmpam.priors.structure import StructureSummary
from torchmpam.progress import ForEach, in_threads, silently
from torchmpam.registration.reference import build_reference, register_surface
from torchmpam.training.cache import Cache
from torchmpam.training.cases import CaseMaker, StructureCase, TuningCase
from torchmpam.training.census import Census, pieces_of, touching, uprighting_turns
from torchmpam.training.config import AtlasConfig
from torchmpam.training.data import ScanDataModule
from torchmpam.training.oddities import point_out_odd_cases
from torchmpam.training.survey import Survey, survey_case

logger = logging.getLogger(__name__)


class Layout(NamedTuple):
    """How an atlas lies on its K training cases. With it, a checkpoint resumes without building again."""

    registered: Tensor
    """``(K, V, 3)`` the vertices of each structure's reference in turn; NaN where a case lacks the structure."""
    turns: Tensor
    """``(K, 3, 3)`` that make each case lie as most do."""
    labels: list[int]
    """Which of the data's structures each of the atlas's is."""


@dataclass(frozen=True)
class Builder:
    """Goes through the cases on the CPU: small steps that each wait for the last suit no GPU."""

    data: ScanDataModule
    config: AtlasConfig
    cache: Cache
    for_each: ForEach

    @full_precision()
    def build(self) -> tuple[Atlas, list[TuningCase], Layout]:
        """An atlas that is ready to tune, and the cases to tune it on."""
        config, identity = self.config, identities(self.data.structures)
        by_scan, censuses = self.data.check(self.for_each)
        turns = uprighting_turns(censuses)
        surveys = self._survey(censuses, turns, by_scan)
        labels = list(surveys)
        shapes, registered = zip(*self._shapes(surveys), strict=True)
        layout = Layout(torch.cat(registered, 1), turns, labels)
        references, touches = [shape.reference for shape in shapes], touching(censuses)[labels][:, labels]
        arrangement = Arrangement.learn(config.arrangement, references, layout.registered, touches)

        voxel = median(survey.voxel for own in surveys.values() for survey in own.values())
        windows = [Normalisation.pooled([each.normalisation for each in own.values()]) for own in surveys.values()]
        samplings = [
            Sampling(config.appearance, window, config.appearance.steps(shape.radius, voxel))
            for window, shape in zip(windows, shapes, strict=True)
        ]
        spacings = config.context.spacings(median(shape.radius for shape in shapes), voxel)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            context = ContextModel(Reading(config.context, Normalisation.pooled(windows), spacings), len(labels))
        cases = self.tuning_cases(CaseMaker(references, samplings, context, arrangement), layout)

        def structure(index: int) -> Structure:
            pairs = [(cases[k].structures[index], survey) for k, survey in surveys[labels[index]].items()]
            examples = [Example(c.levels, c.surface, c.organ, survey.surface, survey.posteriors) for c, survey in pairs]
            prior = AppearancePrior.of_kind(config.appearance.kind).build(samplings[index], references[index], examples)
            return Structure(shapes[index], prior, _summary(*identity[labels[index]], pairs))

        structures = in_threads(silently)(structure, range(len(labels)), "")
        summary = Summary(len(cases), [name for label, (name, _) in enumerate(identity) if label not in labels])
        atlas = Atlas(structures, context, arrangement, config.segmentation, summary)
        point_out_odd_cases(cases, [case.name for case in self.data.cases], atlas.names, turns)
        return atlas, cases, layout

    @full_precision()
    def tuning_cases(self, maker: CaseMaker, layout: Layout) -> list[TuningCase]:
        def prepare(k: int) -> TuningCase:
            drawn = self.data.read_drawn(self.data.cases[k], layout.labels).turned(layout.turns[k])
            return maker(drawn, layout.registered[k].cpu())

        return self.for_each(prepare, range(len(self.data.cases)), "Preparing scans")

    def _survey(self, censuses: Sequence[Census], turns: Tensor, by_scan: bool) -> dict[int, dict[int, Survey]]:
        """Of each of the data's structures that a surface can carry, in each case that has it."""
        cases, names = self.data.cases, [name for name, _ in identities(self.data.structures)]
        counts = {n: pieces_of([census.sizes[n] for census in censuses]) for n in range(len(names))}
        pieces = {n: count or 1 for n, count in counts.items() if count or len(names) == 1}

        def survey(k: int) -> dict[int, Survey]:
            sizes, surveys = censuses[k].sizes, {}
            faults = {n: checks.fault(sizes[n], count) for n, count in pieces.items()}
            if all(faults.values()):
                why = faults[0] if len(names) == 1 else "has no structure that a surface can carry; leave this case out"
                raise InputError(f"{cases[k].label}: {why}")
            if unusable := [names[n] for n, why in faults.items() if why and sizes[n]]:
                logger.warning("%s: too small or broken up to teach a shape: %s", cases[k].name, listed(unusable))
            image, labels, _ = self.data.read_drawn(cases[k]).turned(turns[k])
            for n in (n for n, why in faults.items() if not why):
                checks.warn_of_strays(sizes[n], pieces[n], cases[k].name + f", {names[n]}" * (len(names) > 1))
                share = (sum(sizes[n]) / max(sum(sizes[other]) for other in pieces)) ** (1 / 3)
                earlier = sum(not checks.fault(census.sizes[n], pieces[n]) for census in censuses[:k])
                with naming(cases[k].images[0]):
                    is_early = earlier < (self.config.clustered_cases or len(cases))
                    arguments = image, labels.of(n), pieces[n], share, by_scan, is_early
                    surveys[n] = survey_case(*arguments, self.config, self.cache)
            return surveys

        found = for_all(survey, range(len(cases)), self.for_each, "Meshing and clustering") if pieces else []
        surveys = {n: {k: own[n] for k, own in enumerate(found) if n in own} for n in pieces}
        if lost := [name for n, name in enumerate(names) if n not in surveys]:
            if not surveys:
                raise InputError(f"no surface can carry any label: {listed(lost)} are scattered, tiny or missing")
            logger.warning("left out, being scattered, tiny or missing: %s", ", ".join(lost))
        return surveys

    def _shapes(self, surveys: Mapping[int, Mapping[int, Survey]]) -> list[tuple[ShapeModel, Tensor]]:
        """Each structure's shape model, and its ``(K, V, 3)`` reference on each case."""
        config, for_each = self.config, self.for_each
        # A cut face is no part of a shape, so cut cases teach only appearance, unless there are no others.
        whole = {n: [k for k, each in own.items() if not each.is_cut] or list(own) for n, own in surveys.items()}
        inner, outer = (for_each, silently) if len(surveys) == 1 else (silently, for_each)

        def average(n: int) -> Surface:
            surfaces = [surveys[n][k].surface for k in whole[n]]
            return self.cache(build_reference, surfaces, config.reference, for_each=inner)

        references = dict(zip(surveys, outer(average, list(surveys), "Averaging shapes"), strict=True))

        def register(pair: tuple[int, int]) -> Tensor:
            target = surveys[pair[0]][pair[1]].surface
            return self.cache(register_surface, references[pair[0]], target, config.reference).vertices

        pairs, shapes = [(n, k) for n, own in surveys.items() for k in own], []
        fitted = dict(zip(pairs, for_each(register, pairs, "Registering the reference"), strict=True))
        for n, reference in references.items():
            missing = torch.full(reference.vertices.shape, torch.nan)
            registered = torch.stack([fitted.get((n, k), missing) for k in range(len(self.data.cases))])
            known = registered[whole[n]] if config.shape.correspondences else None
            observations = [surveys[n][k].surface.vertices for k in whole[n]] if known is None else list(known)
            shapes.append((ShapeModel.learn(reference, observations, config.shape, known, inner), registered))
        return shapes


def _summary(name: str, value: int, pairs: Sequence[tuple[StructureCase, Survey]]) -> StructureSummary:
    def dice(case: StructureCase) -> float:
        inside, label = surface_to_mask(case.surface, case.mask).data, case.mask.data.float()
        return float(2 * label[inside].sum() / (inside.sum() + label.sum()))

    clustered = [survey.posteriors for _, survey in pairs if survey.posteriors.shape[1]]
    summary = StructureSummary(name, value, len(pairs), sum(each.shape[1] for each in clustered))
    kept = fmean([float(each.any(1).float().mean()) for each in clustered] or [0])
    return replace(summary, profiles_kept=kept, registration_dice=fmean(dice(case) for case, _ in pairs))
