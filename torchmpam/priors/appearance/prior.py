"""What all appearance priors share: they search along normals, and say where the boundary is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from torchmpam.errors import InputError, listed
from torchmpam.geometry.precision import full_precision, recomputed
from torchmpam.geometry.surface import AnyMesh, Surface, map_meshes
from torchmpam.geometry.volume import Field, Volume
from torchmpam.priors.appearance.config import AppearanceConfig
from torchmpam.priors.appearance.evidence import Evidence
from torchmpam.priors.appearance.examples import Example
from torchmpam.priors.appearance.rays import organ_intensity
from torchmpam.priors.appearance.region import Region
from torchmpam.priors.intensity import Normalisation, Scan
from torchmpam.priors.terms import EnergyTerm, LocalEnergy, Search
from torchmpam.registration.icp import matching_vertices

_CPU_RAYS, _GPU_RAYS = 512, 2**15  # Scored at a time: what fits a CPU's cache, or fills a GPU.
_SHORT_REACH = 2  # In samples: the evolutionary search asks only whether the boundary is close.


@dataclass(frozen=True)
class Sampling:
    """How an appearance prior reads a scan."""

    config: AppearanceConfig
    normalisation: Normalisation
    steps: tuple[float, ...]
    """The mm between samples at each scale, coarsest first."""

    def spring(self, search: Search) -> float:
        """The stiffness with which a sure boundary pulls one of a search's vertices, at a width of one sample."""
        return self.config.weight / search.vertices / self.steps[search.scale] ** 2

    def pyramid(self, scan: Scan, surface: Surface) -> list[Volume]:
        """A level for each scale, which holds every ray cast from near a surface."""
        rays = self.config.rays
        margin = max((rays.reach + max(rays.inward, rays.outward)) * self.steps[0], 0.7 * surface.radius().item())
        return scan.pyramid(self.steps[::-1], surface.vertices, margin)[::-1]


class Rays(NamedTuple):
    """N places from which to look for the boundary."""

    points: Tensor
    """``(..., N, 3)``"""
    normals: Tensor
    """``(..., N, 3)``"""
    vertex: Tensor
    """``(N,)`` the reference vertex that each stands for."""
    organ: Tensor
    """``(..., N, C)`` the organ's own intensity there."""
    up: Tensor | None = None
    """``(..., 1, 3)`` the way to the patient's head, if that is not S."""


class AppearancePrior(EnergyTerm):
    """A subclass supplies :meth:`probabilities`, and then pairs with any shape prior.

    To be trained, it also names its :attr:`kinds` and supplies :meth:`build`. Any parameters that it has are tuned.

    Args:
        sampling: How it reads a scan.
        vertices: ``(V, 3)`` the reference surface, by which meshes of other topologies are understood.
        faces: ``(F, 3)``.
        buffers: The subclass's own fixed tensors.
    """

    vertices: Tensor
    faces: Tensor
    kinds: ClassVar[tuple[str, ...]] = ()
    """The values of ``appearance.kind`` that mean it."""
    clustered_kinds: ClassVar[tuple[str, ...]] = ()
    """Those for which its examples must have clusters."""
    _by_kind: ClassVar[dict[str, type[AppearancePrior]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._by_kind.update(dict.fromkeys(vars(cls).get("kinds", ()), cls))

    def __init__(self, sampling: Sampling, vertices: Tensor, faces: Tensor, **buffers: Tensor) -> None:
        super().__init__()
        self.sampling = sampling
        for name, tensor in {"vertices": vertices, "faces": faces, **buffers}.items():
            self.register_buffer(name, tensor.detach().clone())

    @classmethod
    def of_kind(cls, kind: str) -> type[AppearancePrior]:
        if kind not in cls._by_kind:
            raise InputError(f"there is no appearance prior {kind!r}; take {listed([*cls._by_kind])}, or import it")
        return cls._by_kind[kind]

    @classmethod
    def build(cls, sampling: Sampling, reference: Surface, examples: Sequence[Example]) -> Self:
        """The prior of a structure, ready to be tuned."""
        raise NotImplementedError

    @classmethod
    def restore(cls, sampling: Sampling, tensors: Mapping[str, Tensor]) -> Self:
        """A prior into which its ``state_dict`` can be loaded."""
        return cls(sampling, **tensors)

    @property
    def is_tuned(self) -> bool:
        return any(True for _ in self.parameters())

    @property
    def reference(self) -> Surface:
        return Surface(self.vertices, self.faces)

    def probabilities(self, level: Field, scale: int, rays: Rays, reach: int) -> Tensor:
        """``(..., N, T)`` that the boundary is at each offset, at least ``reach`` samples each way from the points.

        A row of zeros exerts no force.
        """
        raise NotImplementedError

    def fitness(self, view: View, start: Surface) -> Callable[[Tensor, Tensor], Tensor]:
        """The evolutionary search's ``(..., P)`` costs of ``(..., P, N, 3)`` vertices and normals near ``start``."""
        organ = view.organ(start)[..., None, :, :]

        def cost(points: Tensor, normals: Tensor) -> Tensor:
            return view.search(0, points, normals, organ[..., : points.shape[-2], :], reach=_SHORT_REACH).mean_cost(1.0)

        return cost

    @full_precision()
    def energy(self, mesh: AnyMesh, volume: Volume) -> Tensor:
        """How badly each mesh, of any topology, lies on the organ's boundary in a scan, over all the scales.

        The tuned MPAM's is differentiable in the vertices, the voxels and the model. The published priors pick one
        target for each vertex, and their gradient is the pull towards it. Vertices outside the scan feel no force.
        """
        scan = self.scan(volume)

        def of_one(surface: Surface) -> Tensor:
            surface = surface.to(self.vertices)
            view, index = self.bind(scan, surface), matching_vertices(surface, self.reference)
            organ, normals, costs = view.organ(surface), surface.normals(), []
            for scale in range(len(view.levels)):
                if self.is_tuned:
                    costs.append(view.search(scale, surface.vertices, normals, organ, index).mean_cost(1.5))
                else:
                    evidence = view.search(scale, surface.vertices.detach(), normals.detach(), organ, index)
                    costs.append(evidence.mean_cost(1.5, evidence.moves(surface)))
            return self.sampling.config.weight * torch.stack(costs).mean()

        return map_meshes(of_one, mesh)

    def scan(self, volume: Volume) -> Scan:
        """A volume as this prior sees it, on its device."""
        return Scan(volume.to(self.vertices.device), self.sampling.normalisation, self.vertices.dtype)

    def bind(self, scan: Scan, start: Surface) -> View:
        return View(self, self.sampling.pyramid(scan, start))


@dataclass(frozen=True)
class View:
    """An appearance prior and the part of a scan, or of each of a batch, that it searches."""

    prior: AppearancePrior
    levels: Sequence[Field]
    """One for each scale."""
    up: Tensor | None = None
    """``(..., 3)`` the way to each patient's head, if that is not S."""
    region: Region | None = None
    """Joins the prior's evidence in the energy, except in the papers' searches."""

    def __call__(self, surface: Surface, search: Search) -> LocalEnergy:
        evidence = self.evidence(surface, search.scale, search.vertices, search.reach)
        if search.width is None:
            return evidence.spring_energy()
        evidence = self.region.weighed(evidence) if self.region else evidence
        return evidence.local_energy(search.width, self.prior.sampling.config.weight, is_wary=not self.region)

    def organ(self, surface: Surface, count: int | None = None) -> Tensor:
        """``(..., N, C)`` the organ's own intensity at the first ``count`` vertices."""
        return organ_intensity(self.levels[0], surface, self.prior.sampling.normalisation.by_scan, count)

    def evidence(self, surface: Surface, scale: int, count: int | None = None, reach: int | None = None) -> Evidence:
        """Search from the first ``count`` vertices of surfaces that have the reference's topology."""
        points, normals = surface.vertices[..., :count, :], surface.normals()[..., :count, :]
        return self.search(scale, points, normals, self.organ(surface, count), reach=reach)

    def search(
        self,
        scale: int,
        points: Tensor,
        normals: Tensor,
        organ: Tensor,
        index: Tensor | None = None,
        reach: int | None = None,
    ) -> Evidence:
        """Search along ``(..., N, 3)`` normals, from points where the organ has ``(..., N, C)`` intensities.

        The points stand for the ``(N,)`` reference vertices ``index``, or else the first N.
        """
        sampling, level = self.prior.sampling, self.levels[scale]
        index = torch.arange(points.shape[-2], device=points.device) if index is None else index
        count = max(1, (_CPU_RAYS if points.is_cpu else _GPU_RAYS) // math.prod(points.shape[:-2]))

        up = None if self.up is None else self.up.view(*self.up.shape[:-1], *[1] * (points.ndim - self.up.ndim), 3)

        def look(points: Tensor, normals: Tensor, vertex: Tensor, organ: Tensor) -> Tensor:
            rays = Rays(points, normals, vertex, organ, up)
            return self.prior.probabilities(level, scale, rays, reach or sampling.config.rays.reach)

        # A ray's profiles and scores are a thousand times its result's size, so the backward pass makes them again.
        parts = points.split(count, -2), normals.split(count, -2), index.split(count), organ.split(count, -2)
        probabilities = torch.cat([recomputed(look, *part) for part in zip(*parts, strict=True)], -2)
        return Evidence(points, normals, sampling.steps[scale], probabilities, level.contains(points))
