"""What the minimiser asks of energy terms and of shape priors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from torchmpam.geometry.surface import Surface, unbatched
from torchmpam.geometry.volume import Volume
from torchmpam.priors.intensity import Scan


class Search(NamedTuple):
    """How one step of the minimiser looks for the boundary."""

    scale: int
    """Which of the appearance prior's scales; 0 is the coarsest."""
    vertices: int
    """How many of the surface's first vertices look."""
    width: float | None
    """How far from a vertex a likely boundary still pulls it, in samples (w). With none, the likeliest pulls as a unit
    spring, as in the papers."""
    reach: int | None = None
    """How far each way it looks, in samples; by default as far as the appearance prior was trained to."""


class LocalEnergy(NamedTuple):
    """An energy term as it is near one surface, cheap enough to evaluate many times."""

    value: Callable[[Surface], Tensor]
    """``(...,)`` one value for each surface of a batch."""
    stiffness: Tensor | float = 0.0
    """``(..., N)`` its curvature along the normals of the vertices that look, if known. It speeds the minimiser up."""


type BoundTerm = Callable[[Surface, Search], LocalEnergy]
"""An energy term that has been given its scan."""


def total_energy(terms: Sequence[BoundTerm], surface: Surface, search: Search) -> LocalEnergy:
    """The sum of any number of terms near a surface."""
    energies = [term(surface, search) for term in terms]
    stiffness = torch.zeros_like(surface.vertices[..., : search.vertices, 0]) + sum(each.stiffness for each in energies)

    def value(moved: Surface) -> Tensor:
        first, *others = [each.value(moved) for each in energies] or [torch.zeros_like(moved.vertices[..., 0, 0])]
        return sum(others, first)

    return LocalEnergy(value, stiffness)


def side_by_side(terms: Sequence[Sequence[BoundTerm]]) -> list[BoundTerm]:
    """The terms for a ``(B, V, 3)`` batch, each of whose surfaces has its own."""

    def term(batch: Surface, search: Search) -> LocalEnergy:
        energies = [total_energy(own, surface, search) for own, surface in zip(terms, unbatched(batch), strict=True)]

        def value(moved: Surface) -> Tensor:
            pairs = zip(energies, moved.vertices.unbind(-3), strict=True)
            return torch.stack([energy.value(moved.with_vertices(vertices)) for energy, vertices in pairs], -1)

        return LocalEnergy(value, torch.stack([torch.as_tensor(energy.stiffness) for energy in energies]))

    return [term] if any(terms) else []


class EnergyTerm(nn.Module):
    """A term of the segmentation energy. A subclass needs only :meth:`energy`."""

    def energy(self, mesh: Surface, volume: Volume) -> Tensor:
        """``(...,)`` one value for each surface of a batch. One standard deviation along a shape mode costs 1/2."""
        raise NotImplementedError

    def bind(self, scan: Scan, start: Surface) -> BoundTerm:
        """Do, once, the work that serves every surface near ``start`` in this scan."""
        return lambda surface, search: LocalEnergy(lambda moved: self.energy(moved, scan.volume))


class Descent(NamedTuple):
    """How to lower the energy from one surface."""

    internal: Callable[[Tensor], Tensor]
    """The ``(...,)`` internal energy of ``(..., P)`` parameters."""
    scaled: Callable[[Tensor], Tensor]
    """Turns a ``(..., P)`` gradient into a step."""
    explicit: bool = False
    """Whether that step is taken once and as it is. If not, its best length is sought, so the energy never rises."""


class Deformation(Protocol):
    """The shapes that a prior allows near each surface of a batch, as a function of ``(..., P)`` parameters."""

    start: Tensor
    """``(..., P)`` the parameters of the nearest such shape."""

    def surface(self, parameters: Tensor) -> Surface: ...

    def descent(self, surface: Surface, external: LocalEnergy) -> Descent: ...
