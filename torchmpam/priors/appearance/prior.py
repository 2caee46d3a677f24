"""What all appearance priors share: they search along normals, and say where the boundary is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.surface import AnyMesh, Surface, map_meshes
from torchmpam.geometry.volume import Volume
from torchmpam.priors.appearance.config import AppearanceConfig
from torchmpam.priors.appearance.evidence import Evidence
from torchmpam.priors.appearance.rays import organ_intensity
from torchmpam.priors.intensity import Normalisation, Scan
from torchmpam.priors.terms import EnergyTerm, LocalEnergy, Search
from torchmpam.registration.icp import matching_vertices

_CPU_RAYS = 512  # Scored at a time on a CPU, so that the work stays in its cache.
_SHORT_REACH = 2  # In samples: the evolutionary search asks only whether the boundary is close.


@dataclass(frozen=True)
class Sampling:
    """How an appearance prior reads a scan."""

    config: AppearanceConfig
    normalisation: Normalisation
    steps: tuple[float, ...]
    """The mm between samples at each scale, coarsest first."""

    def pyramid(self, scan: Scan, surface: Surface) -> list[Volume]:
        """A level for each scale, which holds every ray cast from near a surface."""
        rays = self.config.rays
        margin = max((rays.reach + max(rays.inward, rays.outward)) * self.steps[0], 0.7 * surface.radius().item())
        return scan.pyramid(self.steps[::-1], surface.vertices, margin)[::-1]


class Rays(NamedTuple):
    """N places from which to look for the boundary."""

    points: Tensor
    """``(N, 3)``"""
    normals: Tensor
    """``(N, 3)``"""
    vertex: Tensor
    """``(N,)`` the reference vertex that each stands for."""
    organ: Tensor
    """``(N, C)`` the intensity inside the surface that each is on."""


class AppearancePrior(EnergyTerm):
    """A subclass supplies :meth:`probabilities`, and then pairs with any shape prior.

    Args:
        sampling: How it reads a scan.
        vertices: ``(V, 3)`` the reference surface, by which meshes of other topologies are understood.
        faces: ``(F, 3)``.
        buffers: The subclass's own fixed tensors.
    """

    vertices: Tensor
    faces: Tensor

    def __init__(self, sampling: Sampling, vertices: Tensor, faces: Tensor, **buffers: Tensor) -> None:
        super().__init__()
        self.sampling = sampling
        for name, tensor in {"vertices": vertices, "faces": faces, **buffers}.items():
            self.register_buffer(name, tensor)

    @property
    def reference(self) -> Surface:
        return Surface(self.vertices, self.faces)

    def probabilities(self, level: Volume, scale: int, rays: Rays, reach: int) -> Tensor:
        """``(N, T)`` that the boundary is at each offset, at least ``reach`` samples each way from the points.

        A row of zeros exerts no force.
        """
        raise NotImplementedError

    def fitness(self, view: View, start: Surface) -> Callable[[Tensor, Tensor], Tensor]:
        """The evolutionary search's ``(B,)`` costs of ``(B, N, 3)`` first vertices and normals, near ``start``."""
        organ = organ_intensity(view.levels[0], start)
        return lambda points, normals: view.search(0, points, normals, organ, reach=_SHORT_REACH).mean_cost(width=1.0)

    def energy(self, mesh: AnyMesh, volume: Volume) -> Tensor:
        """How badly each mesh, of any topology, lies on the organ's boundary in a scan, over all the scales.

        The tuned MPAM's is differentiable in the vertices, the voxels and the model. The published priors pick one
        target for each vertex, and their gradient is the pull towards it. Vertices outside the scan feel no force.
        """
        scan = self.scan(volume)

        def of_one(surface: Surface) -> Tensor:
            surface = surface.to(self.vertices)
            view, index, normals = (
                self.bind(scan, surface),
                matching_vertices(surface, self.reference),
                surface.normals(),
            )
            organ, costs = organ_intensity(view.levels[0], surface), []
            for scale in range(len(view.levels)):
                evidence = view.search(scale, surface.vertices, normals, organ, index)
                costs.append(
                    evidence.mean_cost(1.5, None if self.sampling.config.kind == "tuned" else evidence.moves(surface))
                )
            return self.sampling.config.weight * torch.stack(costs).mean()

        return map_meshes(of_one, mesh)

    def scan(self, volume: Volume) -> Scan:
        """A volume as this prior sees it, on its device."""
        return Scan(volume.to(self.vertices.device), self.sampling.normalisation, self.vertices.dtype)

    def bind(self, scan: Scan, start: Surface) -> View:
        return View(self, self.sampling.pyramid(scan, start))


@dataclass(frozen=True)
class View:
    """An appearance prior and the part of a scan that it searches."""

    prior: AppearancePrior
    levels: Sequence[Volume]
    """One for each scale."""

    def __call__(self, surface: Surface, search: Search) -> LocalEnergy:
        evidence = self.evidence(surface, search.scale, search.vertices)
        if search.width is None:
            return evidence.spring_energy()
        return evidence.local_energy(search.width, self.prior.sampling.config.weight)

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
        """Search along ``(..., N, 3)`` normals of surfaces that have ``(..., C)`` intensities inside.

        The points stand for the ``(N,)`` reference vertices ``index``, or else the first N.
        """
        sampling, level = self.prior.sampling, self.levels[scale]
        index = torch.arange(points.shape[-2], device=points.device) if index is None else index
        leading = points.shape[:-1]
        organ = organ[..., None, :].expand(*leading, -1).flatten(0, -2)
        rays = points.flatten(0, -2), normals.flatten(0, -2), index.expand(leading).flatten(), organ
        parts = zip(*(each.split(_CPU_RAYS if points.is_cpu else 2**14) for each in rays), strict=True)
        reach = reach or sampling.config.rays.reach
        probabilities = torch.cat([self.prior.probabilities(level, scale, Rays(*part), reach) for part in parts])
        probabilities = probabilities.unflatten(0, leading)
        return Evidence(points.detach(), normals.detach(), sampling.steps[scale], probabilities, level.contains(points))
