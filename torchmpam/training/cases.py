"""A training case, reduced to what tuning needs. Its size follows from the anatomy's, not from the scan's voxels."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from torchmpam.atlas import Atlas
from torchmpam.geometry.packing import Packed
from torchmpam.geometry.pyramid import Pyramid
from torchmpam.geometry.resampling import downsample, resample_mask
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import TransformKind, fit_transform, transform_points
from torchmpam.geometry.volume import Volume, label_type
from torchmpam.io.labels import Label
from torchmpam.priors import Arrangement, ContextModel, Scan
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.priors.appearance.rays import organ_intensity
from torchmpam.training.drawn import Drawn

_INNER_POINTS = 2000


@dataclass(frozen=True)
class Movable:
    """A dataclass of things on one device."""

    def to(self, device: torch.device | str) -> Self:
        def moved(part: Any) -> Any:
            if isinstance(part, dict):
                return {key: moved(each) for key, each in part.items()}
            if isinstance(part, list):
                return list(map(moved, part))
            return part.to(device) if hasattr(part, "to") else part

        return replace(self, **{each.name: moved(getattr(self, each.name)) for each in fields(self)})


@dataclass(frozen=True)
class StructureCase(Movable):
    """One structure of a case, for its appearance prior."""

    levels: list[Packed]
    """The prior's pyramid around it, coarsest first."""
    mask: Packed
    """Its label, as floats. Beyond the scan it repeats, so that a cut face is not a boundary."""
    ignored: Packed | None
    """Likewise what was not drawn, if anything. There the mask is a guess, and teaches nothing."""
    surface: Surface
    """The reference, registered to the label."""
    normals: Tensor
    """``(V, 3)`` its normals."""
    radius: Tensor
    organ: Tensor
    """``(V, C)`` the structure's own intensity at each vertex."""
    fingerprint: float

    @classmethod
    def prepare(cls, scan: Scan, label: Label, surface: Surface, sampling: Sampling) -> StructureCase:
        levels, radius, rays = sampling.pyramid(scan, surface), float(surface.radius()), sampling.config.rays

        def near(volume: Volume) -> Volume:
            margin = radius / 5 + float(volume.spacing.max())
            return downsample(volume.around(surface.vertices, margin), 0.7 * sampling.steps[-1])

        mask, ignored = near(label.mask), Packed.of(near(label.ignored)) if label.ignored else None
        organ = organ_intensity(levels[0], surface, sampling.normalisation.by_scan)
        fingerprint = float(mask.data.sum() * levels[0].data.square().mean())
        reach = 2 * rays.reach + max(rays.inward, rays.outward)
        kept = [
            Packed.of(level.around(surface.vertices, reach * step))
            for level, step in zip(levels, sampling.steps, strict=True)
        ]
        return cls(kept, Packed.of(mask), ignored, surface, surface.normals(), surface.radius(), organ, fingerprint)


@dataclass(frozen=True)
class ContextCase(Movable):
    """A whole case, for the context network. Of the S structures it has B."""

    pyramid: Pyramid
    classes: Tensor
    """``(M,)`` of the pyramid's voxels: 0 for the background, S + 1 if it may be anything, S + 2 if undrawn."""
    meanings: Tensor
    """``(S + 3, S + 1)`` the answers that are right for each of those."""
    inner: Tensor
    """``(B, N, 3)`` points in each structure."""
    radii: Tensor
    """``(B,)``"""
    to_anatomy: Tensor
    """``(4, 4)`` from the scan to the anatomy's frame, in its radii."""
    from_unit_cube: Tensor
    """``(4, 4)`` from [0, 1]³ to the whole scan."""

    @classmethod
    def prepare(cls, drawn: Drawn, context: ContextModel, to_anatomy: Tensor) -> ContextCase:
        (image, labels, undrawn), count = drawn, context.structures
        pyramid, classes = (
            Pyramid.of(Scan(image, context.reading.normalisation).pyramid(context.reading.spacings)),
            labels.classes.trimmed(),
        )
        inner, radii, meanings = [], [], torch.cat([torch.eye(count + 1), torch.ones(2, count + 1)]).bool()
        for index in range(context.structures):
            if len(voxels := (classes.data == index + 1).nonzero()):
                chosen = torch.randint(len(voxels), (_INNER_POINTS,), generator=torch.Generator().manual_seed(index))
                inner.append(transform_points(classes.affine.to(to_anatomy), voxels[chosen].to(to_anatomy)))
                radii.append((len(voxels) * classes.voxel_volume * 3 / (4 * torch.pi)) ** (1 / 3))
                meanings[-1, index + 1] = False
        classes = labels.classes.to(label_type(count + 2))
        for value, mask in ((count + 2, undrawn), (count + 1, labels.ignored)):
            classes = classes.with_data(classes.data.masked_fill(mask.data, value)) if mask else classes
        grid = pyramid.grids[0]
        return cls(
            pyramid.packed(),
            classes=torch.cat([resample_mask(classes, level).data.flatten() for level in pyramid.grids]),
            meanings=meanings,
            inner=torch.stack(inner),
            radii=to_anatomy.new_tensor(radii),
            to_anatomy=to_anatomy,
            from_unit_cube=(grid.affine * torch.tensor([*(size - 1 for size in grid.shape), 1])).to(to_anatomy),
        )


@dataclass(frozen=True)
class TuningCase(Movable):
    context: ContextCase
    structures: dict[int, StructureCase]
    """By the structure's number in the atlas; one that the case lacks is left out."""

    @property
    def fingerprint(self) -> float:
        """A number that differs for other features or a clearly different label."""
        return sum(each.fingerprint for each in self.structures.values())


def having(cases: Sequence[TuningCase], structure: int) -> list[StructureCase]:
    return [case.structures[structure] for case in cases if structure in case.structures]


@dataclass(frozen=True)
class CaseMaker:
    """Reads scans at an atlas's resolutions, on the CPU."""

    references: Sequence[Surface]
    samplings: Sequence[Sampling]
    context: ContextModel
    arrangement: Arrangement

    @classmethod
    def of(cls, atlas: Atlas) -> CaseMaker:
        references = [each.shape_prior.reference.to("cpu") for each in atlas.structures]
        samplings = [each.appearance_prior.sampling for each in atlas.structures]
        return cls(references, samplings, atlas.context, atlas.arrangement)

    def __call__(self, drawn: Drawn, vertices: Tensor) -> TuningCase:
        """Given the ``(V, 3)`` vertices of each structure's reference in turn; NaN where the case lacks one."""
        structures = {
            index: StructureCase.prepare(
                Scan(drawn.image, sampling.normalisation), drawn.labels.of(index), own, sampling
            )
            for index, (own, sampling) in enumerate(zip(self.surfaces(vertices), self.samplings, strict=True))
            if own
        }
        return TuningCase(self.context_case(drawn, vertices), structures)

    def context_case(self, drawn: Drawn, vertices: Tensor) -> ContextCase:
        return ContextCase.prepare(drawn, self.context, self.pose(vertices, "affine").inverse())

    def surfaces(self, vertices: Tensor) -> list[Surface | None]:
        pairs = zip(self.references, vertices.split([len(each.vertices) for each in self.references]), strict=True)
        return [reference.with_vertices(own) if own.isfinite().all() else None for reference, own in pairs]

    def pose(self, vertices: Tensor, kind: TransformKind) -> Tensor:
        """``(4, 4)`` from the anatomy's frame, in its radii."""
        usual = list(map(Surface.transformed, self.references, self.arrangement.poses.cpu(), strict=True))
        weights = torch.cat([torch.full((len(each.vertices),), 1 / len(each.vertices)) for each in usual])
        points = torch.cat([each.vertices for each in usual]) / self.arrangement.radius
        return fit_transform(points, vertices.nan_to_num(), kind, weights * vertices[:, 0].isfinite())
