"""The whole search: where the anatomy is, how its structures lie, each surface from coarse to fine, and the verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.intersections import untangle
from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.pyramid import Pyramid
from torchmpam.geometry.surface import Surface, stacked
from torchmpam.geometry.transforms import fit_transform, transform_points
from torchmpam.geometry.volume import Volume, VolumeBatch, stacked_levels
from torchmpam.priors import Arrangement, ContextModel, EnergyTerm, Scan, Structure
from torchmpam.priors.appearance.prior import View
from torchmpam.priors.appearance.region import Region, lift
from torchmpam.priors.contact import Contact
from torchmpam.priors.shape.thickness import Thickness
from torchmpam.priors.terms import BoundTerm, side_by_side
from torchmpam.progress import in_threads, silently
from torchmpam.segmentation import verdict
from torchmpam.segmentation.beliefs import Beliefs
from torchmpam.segmentation.counting import leads, row_odds
from torchmpam.segmentation.evolution import evolve
from torchmpam.segmentation.fitting import SegmentationConfig, Stage, run_stages
from torchmpam.segmentation.localisation import voted_poses
from torchmpam.segmentation.placement import hypotheses, place
from torchmpam.segmentation.verdict import WITNESSES, Signs, Verdict


class Attempt(NamedTuple):
    """A fit under way, of one structure in one scan."""

    scan: Scan
    beliefs: Beliefs
    odds: Volume
    """The structure's own, around it."""
    lift: Tensor
    levels: Sequence[Volume]
    """The appearance prior's pyramid around it."""
    path: list[Surface]
    terms: Sequence[BoundTerm] = ()
    """The user's."""
    is_present: bool = False
    """Whether it has once agreed with the context network enough to push its neighbours."""

    @property
    def surface(self) -> Surface:
        return self.path[-1]

    def adding(self, terms: Sequence[EnergyTerm]) -> Attempt:
        return self._replace(terms=[*self.terms, *(term.bind(self.scan, self.surface) for term in terms)])


type Attempts = list[Attempt]
"""One for each structure of a scan."""


class Fit(NamedTuple):
    """A final surface, and what speaks for it."""

    surface: Surface
    signs: Signs
    verdict: Verdict
    uncertainty: Tensor
    odds: Volume


@dataclass(frozen=True)
class Segmenter:
    """The priors at work."""

    structures: Sequence[Structure]
    context: ContextModel
    arrangement: Arrangement
    config: SegmentationConfig

    def begin(self, volume: Volume, starts: Mapping[int, Surface], near: Tensor | None = None) -> Attempts:
        """Place each structure in a scan.

        Args:
            volume: The scan.
            starts: For some structures, by their number, a surface with the reference's topology to begin from.
            near: ``(3,)`` a point in or on the anatomy.
        """
        arrangement, references = self.arrangement, [each.shape_prior.reference for each in self.structures]
        pyramid = self.context.pyramid(self.context.scan(volume))
        if len(starts) == len(references):
            surfaces = [starts[index] for index in range(len(references))]
            maps = arrangement.maps(references, surfaces).detach()
            points = transform_points(maps, arrangement.points[:, 0])
            # One structure may be turned by itself, but several only with the patient.
            pose = fit_transform(arrangement.points[:, 0].flatten(0, 1), points.flatten(0, 1), "rigid")
            warp = pose[:3, :3] if len(references) > 1 else torch.eye(3).to(pose)
            beliefs = Beliefs.around(self.context, pyramid, warp, points, arrangement.radius, self.config.region)
        else:
            beliefs, maps = self._sought(pyramid, next(iter(starts.values())).vertices.mean(0) if starts else near)
            surfaces = [starts.get(index, each) for index, each in enumerate(arrangement.surfaces(references, maps))]
        beliefs = beliefs.expecting(arrangement, arrangement.maps(references, surfaces))
        return self._each(lambda index: self._attempt(index, volume, beliefs, surfaces[index], index in starts))

    def advance(self, scans: Sequence[Attempts], stages: Sequence[Stage]) -> list[Attempts]:
        """The attempts after more stages. Scans are a batch, and structures see each other as each stage begins."""
        for stage in stages if scans else ():
            scans = [list(map(self._noticed, attempts)) if len(attempts) > 1 else attempts for attempts in scans]
            advance = partial(self._advanced, scans, [self._contacts(each, stage) for each in scans], stage)
            # A user's term may keep state, so it is never called from two threads.
            advanced = self._each(advance, in_turn=any(each.terms for attempts in scans for each in attempts))
            scans = [list(attempts) for attempts in zip(*advanced, strict=True)]
        return list(scans)

    def judge_all(self, attempts: Attempts) -> list[Fit]:
        return self._each(lambda index: self.judge(index, attempts[index]))

    def judge(self, index: int, attempt: Attempt) -> Fit:
        """Free a structure's surface of self-intersections, and weigh it."""
        attempt = attempt._replace(path=[untangle(attempt.path)])
        signs, view = self.signs(index, attempt), self.view(index, [attempt])
        evidence = view.evidence(stacked(attempt.path), len(view.levels) - 1, 2 * WITNESSES)
        uncertainty = verdict.vertex_uncertainty(evidence)[0, nearest(attempt.surface.vertices, evidence.origins[0])]
        uncertainty = uncertainty.where(attempt.scan.volume.contains(attempt.surface.vertices), evidence.farthest)
        return Fit(attempt.surface, signs, Verdict.of(signs, self.config.confidence), uncertainty, attempt.odds)

    def signs(self, index: int, attempt: Attempt) -> Signs:
        structure, surface, beliefs = self.structures[index], attempt.surface, attempt.beliefs
        points, usual = surface.vertices[:WITNESSES], structure.shape_prior.mean[:WITNESSES]
        positions = transform_points(self.arrangement.poses[index], usual) / self.arrangement.radius
        said = self.context.survey(beliefs.pyramid, points, beliefs.warp)
        signs = (
            verdict.region_sign(surface, attempt.odds),
            verdict.place_sign(said, positions, attempt.scan.volume.contains(points)) * (not beliefs.is_twin),
            verdict.boundary_sign(stacked([surface]), self.view(index, [attempt]))[0] / structure.summary.boundary,
            verdict.shape_sign(surface, structure.shape_prior),
            *([] if beliefs.counts is None else [beliefs.counts[index]]),
        )
        return Signs(*torch.stack(signs).tolist())

    def view(self, index: int, attempts: Sequence[Attempt]) -> View:
        """A structure's appearance and region terms, in a batch of scans."""
        odds, lifts = VolumeBatch([each.odds for each in attempts]), torch.stack([each.lift for each in attempts])
        region = Region(odds, lifts, self._cell(index), self.config.region)
        levels, up = stacked_levels([each.levels for each in attempts]), [each.beliefs.warp[:, 2] for each in attempts]
        return View(self.structures[index].appearance_prior, levels, F.normalize(torch.stack(up), dim=-1), region)

    def _each[Result](self, work: Callable[[int], Result], in_turn: bool = False) -> list[Result]:
        """Of each structure's number. Where no gradient is recorded, a CPU's threads take a structure each."""
        numbers = range(len(self.structures))
        if in_turn or torch.is_grad_enabled() or not self.arrangement.poses.is_cpu:
            return list(map(work, numbers))
        return in_threads(silently)(torch.no_grad()(work), numbers, "")

    def _advanced(
        self, scans: Sequence[Attempts], contacts: Sequence[list[list[BoundTerm]]], stage: Stage, index: int
    ) -> list[Attempt]:
        """One structure's attempt in each scan, after a stage."""
        structure, attempts = self.structures[index], [each[index] for each in scans]
        own = [[*each.terms, *others[index]] for each, others in zip(attempts, contacts, strict=True)]
        terms: list[BoundTerm] = [self.view(index, attempts), self._thickness(structure), *side_by_side(own)]
        start = stacked([attempt.surface for attempt in attempts])
        priors = structure.shape_prior, structure.appearance_prior.sampling
        return _extended(attempts, list(run_stages(start, [stage], *priors, terms, self.config)))

    def _sought(self, pyramid: Pyramid, near: Tensor | None) -> tuple[Beliefs, Tensor]:
        """The beliefs and the bodies' maps, at whichever of the voted poses gives the least energy."""
        arrangement, config, placing, rivals = self.arrangement, self.config, self.config.placement, []
        with torch.no_grad():
            poses, votes = voted_poses(self.context, pyramid, arrangement.radius, config.localisation, near)
        for pose, own in zip(poses, votes, strict=True):
            points = transform_points(pose, arrangement.points[:, 0])
            beliefs = Beliefs.around(self.context, pyramid, pose[:3, :3], points, arrangement.radius, config.region)
            with torch.no_grad():
                probabilities = beliefs.probabilities(arrangement.rows, placing.naming)
                maps, energies = place(arrangement, probabilities, pose @ hypotheses(arrangement, placing), placing)
                energies -= placing.votes * maps.shape[1] * (own + 1e-9).log()
                energies -= placing.counting * row_odds(arrangement, beliefs.logits, maps)
            rivals.append((replace(beliefs, is_twin=not own), maps, energies))
        all_beliefs, all_maps, all_energies = zip(*rivals, strict=True)
        maps, energies = torch.cat(all_maps), torch.cat(all_energies)
        counts = (leads(arrangement, maps, energies) / placing.counting - config.confidence.least_lead).sigmoid()
        best = int(energies.argmin())
        return replace(all_beliefs[best // len(all_maps[0])], counts=counts), maps[best]

    def _thickness(self, structure: Structure) -> Thickness:
        return Thickness(
            structure.opposite, structure.thickness, structure.appearance_prior.sampling, self.config.contact
        )

    def _cell(self, index: int) -> float:
        return max(
            self.config.region.cell * self.structures[index].shape_prior.radius, self.context.reading.spacings[0]
        )

    def _attempt(self, index: int, volume: Volume, beliefs: Beliefs, start: Surface, is_given: bool) -> Attempt:
        shape, appearance = self.structures[index].shape_prior, self.structures[index].appearance_prior
        scan, odds = appearance.scan(volume), beliefs.odds(index, start, self._cell(index))
        expected = start.volume() * scan.volume.contains(start.vertices).float().mean()
        lifted = lift(odds, expected, self.config.region)
        attempt = Attempt(scan, beliefs, odds, lifted, appearance.sampling.pyramid(scan, start), [start])
        if is_given or not self.config.evolution.generations:
            return attempt
        with torch.no_grad():
            cost = appearance.fitness(self.view(index, [attempt]), starts := stacked([start]))
            fittest = evolve(shape, fit_transform(shape.mean, starts.vertices, "affine"), cost, self.config.evolution)
        return _extended([attempt], [fittest])[0]

    def _noticed(self, attempt: Attempt) -> Attempt:
        least = self.config.contact.least_region
        return attempt._replace(
            is_present=attempt.is_present or bool(verdict.region_sign(attempt.surface, attempt.odds) > least)
        )

    def _contacts(self, attempts: Attempts, stage: Stage) -> list[list[BoundTerm]]:
        """Each structure's contact term, if it has one. A structure that seems to be absent pushes no other."""
        contacts: list[list[BoundTerm]] = [[] for _ in attempts]
        if self.config.contact.weight and (present := [n for n, each in enumerate(attempts) if each.is_present]):
            surfaces = [attempts[n].surface for n in present]
            samplings = [self.structures[n].appearance_prior.sampling for n in present]
            touching = self.arrangement.touching[present][:, present]
            terms = Contact.among(surfaces, touching, samplings, self.config.contact, stage.vertices)
            for n, term in zip(present, terms, strict=True):
                contacts[n].append(term)
        return contacts


def _extended(attempts: Sequence[Attempt], batches: Sequence[Surface]) -> list[Attempt]:
    return [
        attempt._replace(path=[*attempt.path, *(batch.with_vertices(batch.vertices[index]) for batch in batches)])
        for index, attempt in enumerate(attempts)
    ]
