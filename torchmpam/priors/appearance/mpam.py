"""The multimodal prior appearance model (MPAM)."""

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
from torchmpam.priors.terms import BoundTerm, EnergyTerm, LocalEnergy, Search
from torchmpam.registration.icp import matching_vertices
from torchmpam.settings import Settings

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
        self.scales = nn.ModuleList(scales)
        for name, tensor in {"vertices": vertices, "faces": faces, "harmonics": harmonics}.items():
            self.register_buffer(name, tensor)

    def energy(self, mesh: AnyMesh, volume: Volume) -> Tensor:
        """How badly each mesh, of any topology, lies on the organ's boundary in a scan, over all the scales.

        It is differentiable in the vertices, the voxels and the model. Vertices outside the scan feel no force.
        """
        scan = Scan(volume, self.normalisation)

        def of_one(surface: Surface) -> Tensor:
            surface = surface.to(self.vertices.dtype)
            index = matching_vertices(surface, Surface(self.vertices, self.faces))
            levels, normals = self.pyramid(scan, surface), surface.normals()
            organ = organ_intensity(levels[0], surface)
            costs = []
            for scale in range(len(self.steps)):
                evidence = self.search(levels, scale, surface.vertices, normals, organ, index)
                costs.append((evidence.costs(width=1.5) * evidence.visible).mean())
            return self.config.weight * torch.stack(costs).mean()

        return map_meshes(of_one, mesh)

    def bind(self, scan: Scan, start: Surface) -> BoundTerm:
        levels = self.pyramid(scan, start)

        def near(surface: Surface, search: Search) -> LocalEnergy:
            evidence = self.evidence(levels, surface, search.scale, search.vertices)
            return evidence.local_energy(search.width, self.config.weight)

        return near

    def pyramid(self, scan: Scan, surface: Surface) -> list[Volume]:
        """One level for each scale, of as much of the scan as a search from a surface may reach."""
        return pyramid_around(scan, surface, self.steps, self.config.rays)

    def evidence(self, levels: Sequence[Volume], surface: Surface, scale: int, count: int | None = None) -> Evidence:
        """Search from the first ``count`` vertices of a single surface that has the reference's topology."""
        organ = organ_intensity(levels[0], surface)
        return self.search(levels, scale, surface.vertices[:count], surface.normals()[:count], organ)

    def search(
        self,
        levels: Sequence[Volume],
        scale: int,
        points: Tensor,
        normals: Tensor,
        organ: Tensor,
        index: Tensor | None = None,
        reach: int | None = None,
    ) -> Evidence:
        """Search along ``(..., N, 3)`` normals, at the ``(N,)`` reference vertices ``index``, or else the first N."""
        level, step, config = levels[scale], self.steps[scale], self.config.rays
        rays = cast_rays(level, points, normals, step, config.reach if reach is None else reach, config) - organ
        harmonics = self.harmonics[: points.shape[-2]] if index is None else self.harmonics[index]
        harmonics = harmonics.expand(*points.shape[:-1], -1).flatten(0, -2)
        size = _CPU_RAYS if rays.is_cpu else len(harmonics)
        parts = zip(rays.flatten(0, -4).split(size), harmonics.split(size), strict=True)
        probabilities = torch.cat([self.log_probabilities(scale, *part)[:, :-1].exp() for part in parts])
        return Evidence(points, normals, step, probabilities.unflatten(0, points.shape[:-1]), level.contains(points))

    def log_probabilities(self, scale: int, rays: Tensor, harmonics: Tensor) -> Tensor:
        """``(N, T + 1)`` for each offset of ``(N, 5, L, C)`` rays, and last for "at none", whose score is fixed."""
        scores = self.scales[scale](cut_profiles(rays, self.config.rays), harmonics)
        return nn.functional.pad(scores, (0, 1), value=-4.0).log_softmax(-1).clamp_min(-30)


def pyramid_around(scan: Scan, surface: Surface, steps: Sequence[float], rays: RayConfig) -> list[Volume]:
    """Levels at ``steps``, coarsest first, that hold every ray cast from near a surface."""
    margin = (rays.reach + max(rays.inward, rays.outward)) * steps[0]
    return scan.pyramid(steps[::-1], surface.vertices, margin)[::-1]
