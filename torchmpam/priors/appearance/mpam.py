"""The multimodal prior appearance model (MPAM)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from torchmpam.geometry.surface import AnyMesh, Surface, map_meshes
from torchmpam.geometry.volume import Volume
from torchmpam.priors.appearance.evidence import Evidence
from torchmpam.priors.appearance.modes import ProfileModes
from torchmpam.priors.appearance.rays import RayConfig, cast_rays, cut_profiles, organ_intensity
from torchmpam.priors.intensity import Normalisation, Scan
from torchmpam.priors.terms import EnergyTerm, LocalEnergy, Search
from torchmpam.registration.icp import matching_vertices
from torchmpam.settings import Settings

# Neighbouring profiles overlap, so each counts for only part of a vote between inside and outside.
_REGION_WEIGHT = 0.25
# What a boundary beyond a ray's end scores. Its value is arbitrary: tuning sets the modes' weights against it.
_BEYOND_SCORE = -4.5
_CPU_RAYS = 512  # Scored at a time on a CPU, so that the work stays in its cache.


@dataclass(frozen=True)
class AppearanceConfig(Settings):
    """The MPAM.

    Args:
        scales: How many scales it has, in geometric steps from the coarsest to the finest.
        coarsest_step: The distance between samples at the coarsest scale, in organ radii.
        finest_step: That at the finest scale; never much less than a voxel.
        modes: The cap that the clusters of all cases are merged down to.
        rank: The rank of each mode's precision beyond its diagonal.
        harmonics: How many smooth functions on the surface describe each mode's weight.
        weight: How many independent measurements a whole surface is worth against the shape prior.
        rays: The layout of a profile.
    """

    scales: int = 3
    coarsest_step: float = 0.08
    finest_step: float = 0.02
    modes: int = 48
    rank: int = 6
    harmonics: int = 36
    weight: float = 1000.0
    rays: RayConfig = field(default_factory=RayConfig)

    def steps(self, radius: float, voxel: float) -> tuple[float, ...]:
        """The mm between samples at each scale, coarsest first, for an organ's radius and a scan's finest spacing."""
        finest = max(self.finest_step * radius, 0.6 * voxel)
        coarsest = max(self.coarsest_step * radius, 2 * finest)
        return tuple(finest * (coarsest / finest) ** (n / max(1, self.scales - 1)) for n in range(self.scales))[::-1]


class MPAM(EnergyTerm):
    """Says how probable the boundary is at each offset along each normal, at several scales.

    Args:
        config: The settings.
        normalisation: How a scan's intensities are read.
        steps: The mm between samples at each scale, coarsest first.
        scales: The modes of each scale.
        vertices: ``(V, 3)`` the reference surface, by which meshes of other topologies are understood.
        faces: ``(F, 3)``.
        harmonics: ``(V, H)`` smooth functions on it.
    """

    scales: list[ProfileModes]
    vertices: Tensor
    faces: Tensor
    harmonics: Tensor

    def __init__(
        self,
        config: AppearanceConfig,
        normalisation: Normalisation,
        steps: Sequence[float],
        scales: Sequence[ProfileModes],
        vertices: Tensor,
        faces: Tensor,
        harmonics: Tensor,
    ) -> None:
        super().__init__()
        self.config, self.normalisation, self.steps = config, normalisation, tuple(steps)
        self.scales = nn.ModuleList(scales)  # type: ignore[assignment]
        for name, tensor in {"vertices": vertices, "faces": faces, "harmonics": harmonics}.items():
            self.register_buffer(name, tensor)

    def energy(self, mesh: AnyMesh, volume: Volume) -> Tensor:
        """How badly each mesh, of any topology, lies on the organ's boundary in a scan, over all the scales.

        It is differentiable in the vertices, the voxels and the model. Vertices outside the scan feel no force.
        """
        scan = Scan(volume.to(self.vertices.device), self.normalisation, self.vertices.dtype)

        def of_one(surface: Surface) -> Tensor:
            surface = surface.to(self.vertices.dtype)
            index = matching_vertices(surface, Surface(self.vertices, self.faces))
            view, normals = self.bind(scan, surface), surface.normals()
            organ, scales = organ_intensity(view.levels[0], surface), range(len(self.steps))
            costs = [view.search(scale, surface.vertices, normals, organ, index).mean_cost(1.5) for scale in scales]
            return self.config.weight * torch.stack(costs).mean()

        return map_meshes(of_one, mesh)

    def bind(self, scan: Scan, start: Surface) -> BoundMPAM:
        return BoundMPAM(self, pyramid_around(scan, start, self.steps, self.config.rays))

    def log_probabilities(self, scale: int, rays: Tensor, harmonics: Tensor) -> Tensor:
        """``(N, T + 2)`` that the boundary is at each offset of ``(N, 5, L, C)`` rays, or beyond either end.

        An offset is likely if its own profile looks like the boundary, those before it like the inside, and those after
        it like the outside.
        """
        boundary, inside, outside = self.scales[scale](cut_profiles(rays, self.config.rays), harmonics).unbind(-1)
        odds = nn.functional.pad((inside - outside) * _REGION_WEIGHT, (1, 1))
        scores = nn.functional.pad(boundary, (1, 1), value=_BEYOND_SCORE) + odds.cumsum(-1) - odds / 2
        return scores.log_softmax(-1).clamp_min(-30)


@dataclass(frozen=True)
class BoundMPAM:
    """An MPAM and the part of a scan that it searches."""

    mpam: MPAM
    levels: Sequence[Volume]
    """One for each scale."""

    def __call__(self, surface: Surface, search: Search) -> LocalEnergy:
        return self.evidence(surface, search.scale, search.vertices).local_energy(search.width, self.mpam.config.weight)

    def evidence(self, surface: Surface, scale: int, count: int | None = None) -> Evidence:
        """Search from the first ``count`` vertices of a single surface that has the reference's topology."""
        organ = organ_intensity(self.levels[0], surface)
        return self.search(scale, surface.vertices[:count], surface.normals()[:count], organ)

    def search(
        self,
        scale: int,
        points: Tensor,
        normals: Tensor,
        organ: Tensor,
        index: Tensor | None = None,
        reach: int | None = None,
    ) -> Evidence:
        """Search along ``(..., N, 3)`` normals, at the ``(N,)`` reference vertices ``index``, or else the first N."""
        mpam, level = self.mpam, self.levels[scale]
        step, config = mpam.steps[scale], mpam.config.rays
        rays = cast_rays(level, points, normals, step, config.reach if reach is None else reach, config) - organ
        harmonics = mpam.harmonics[: points.shape[-2]] if index is None else mpam.harmonics[index]
        harmonics = harmonics.expand(*points.shape[:-1], -1).flatten(0, -2)
        size = _CPU_RAYS if rays.is_cpu else len(harmonics)
        parts = zip(rays.flatten(0, -4).split(size), harmonics.split(size), strict=True)
        probabilities = torch.cat([mpam.log_probabilities(scale, *part).exp() for part in parts])
        return Evidence(points, normals, step, probabilities.unflatten(0, points.shape[:-1]), level.contains(points))


def pyramid_around(scan: Scan, surface: Surface, steps: Sequence[float], rays: RayConfig) -> list[Volume]:
    """Levels at ``steps``, coarsest first, that hold every ray cast from near a surface."""
    margin = (rays.reach + max(rays.inward, rays.outward)) * steps[0]
    return scan.pyramid(steps[::-1], surface.vertices, margin)[::-1]
