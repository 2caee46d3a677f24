"""What a user already knows of a scan: where structures roughly are, and points on their boundaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.distances import distances_to
from torchmpam.geometry.meshing import mask_to_surface
from torchmpam.geometry.surface import AnyMesh, Surface, single
from torchmpam.geometry.volume import Volume
from torchmpam.io.organ import find_name
from torchmpam.priors import BoundaryPoints, EnergyTerm, ShapeModel, Structure
from torchmpam.registration.reference import align_surface
from torchmpam.segmentation.result import Segmentation
from torchmpam.segmentation.segmenter import Attempts, Fit, Segmenter
from torchmpam.segmentation.verdict import Status

type Start = AnyMesh | Volume | Mapping[str, AnyMesh | Volume]
type Points = Tensor | Mapping[str, Tensor]

UNNAMED = ""
"""Among points by name, the key of those that belong to whichever surface is nearest."""


@dataclass
class Hints:
    """Of one scan, by the structure's number."""

    starts: dict[int, AnyMesh | Volume]
    points: dict[int | None, Tensor]
    """Those under ``None`` are shared out in :meth:`begin`."""

    @classmethod
    def of(cls, structures: Sequence[Structure], scan: Volume, start: Start | None, points: Points | None) -> Hints:
        names, like = [each.summary.name for each in structures], structures[0].shape_prior.mean
        starts: dict[int, Any] = {}
        if isinstance(start, Mapping):
            starts = {names.index(find_name(name, names)): each for name, each in start.items()}
        elif start is not None and len(names) == 1:
            starts = {0: start}
        elif isinstance(start, Volume) and start.data.dtype != torch.bool:
            masks = (start.with_data(start.data == each.summary.value) for each in structures)
            starts = {index: mask.trimmed() for index, mask in enumerate(masks) if mask.data.any()}
        if start is not None and not starts:
            raise InputError("a start for several structures must be a label map of their values, or a dict by name")
        named = points if isinstance(points, Mapping) else {} if points is None else {UNNAMED: points}
        placed = {
            None if name == UNNAMED else names.index(find_name(name, names)): BoundaryPoints(each).points.to(like)
            for name, each in named.items()
        }
        if outside := sum(int((~scan.contains(each)).sum()) for each in placed.values()):
            raise InputError(f"{outside} boundary point(s) lie outside the scan; check that they are of this scan")
        return cls(starts, placed)

    def __bool__(self) -> bool:
        return bool(self.starts or self.points)

    def begin(self, segmenter: Segmenter, scan: Volume, terms: Sequence[EnergyTerm]) -> Attempts:
        starts = {n: starting_surface(segmenter.structures[n].shape_prior, each) for n, each in self.starts.items()}
        attempts = segmenter.begin(scan, starts, torch.cat([*self.points.values()]).mean(0) if self.points else None)
        if (unnamed := self.points.pop(None, None)) is not None:
            # Which surface is nearest is clear only once all have been fitted.
            (fitted,) = segmenter.advance([attempts], segmenter.config.stages if len(attempts) > 1 else ())
            owners = torch.stack([distances_to(unnamed, each.surface) for each in fitted]).argmin(0)
            for n in owners.unique().tolist():
                self.points[n] = torch.cat([self.points.get(n, unnamed[:0]), unnamed[owners == n]])
        own = {n: [BoundaryPoints(points)] for n, points in self.points.items()}
        return [attempt.adding([*terms, *own.get(n, [])]) for n, attempt in enumerate(attempts)]

    def statuses(self, fits: Sequence[Fit | None]) -> list[Status]:
        """A structure with a hint is there for certain, so a poor fit of it is only doubtful."""
        statuses: list[Status] = [fit.verdict.status if fit else "not_found" for fit in fits]
        known = {*self.starts, *self.points}
        return ["doubtful" if n in known and each == "not_found" else each for n, each in enumerate(statuses)]

    def typed(self, result: Segmentation) -> Segmentation:
        """With each surface in the type of the mesh that it began from."""
        meshes = {n: start for n, start in self.starts.items() if not isinstance(start, Volume)}
        findings = enumerate(result.structures.items())
        return replace(result, structures={name: replace(each, like=meshes.get(n)) for n, (name, each) in findings})


def starting_surface(shape: ShapeModel, start: AnyMesh | Volume) -> Surface:
    """A shape model's surface for a rough mask, or for one mesh of any topology."""
    reference = shape.reference
    if isinstance(start, Volume):
        rough = mask_to_surface(start, 1000, len(reference.topology.pieces))
        return align_surface(reference, rough.to(reference.vertices))
    surface = single(start).to(reference.vertices)
    if not (surface.vertices.isfinite().all() and surface.radius() > shape.radius / 10):
        raise InputError(f"a start must be a mesh of the organ's size in mm, got a volume of {surface.volume():g}")
    return single(shape.project(surface))
