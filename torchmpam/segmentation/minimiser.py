"""Minimising internal plus external energy with autograd."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.priors.terms import BoundTerm, Deformation, LocalEnergy, Search

# Tried as one batch at each descent. The small ones serve terms that do not give their stiffness.
_STEP_LENGTHS = (1.6, 1.0, 0.3, 0.05, 0.005, 0.0)
_DESCENTS = 2


def minimise(deformation: Deformation, terms: Sequence[BoundTerm], searches: Sequence[Search]) -> Iterator[Surface]:
    """Yield the surface after each search.

    A search looks at the scan once, from the present surface. The energy that it gives is then lowered by steps along
    the autograd gradient, scaled as the deformation says.
    """
    parameters = deformation.start
    surface = deformation.surface(parameters)
    for search in searches:
        external = _sum([term(surface, search) for term in terms], surface.vertices[: search.vertices, 0])
        parameters = _descend(deformation, surface, external, parameters)
        surface = deformation.surface(parameters)
        yield surface


def _sum(energies: Sequence[LocalEnergy], like: Tensor) -> LocalEnergy:
    stiffness = torch.zeros_like(like) + sum(energy.stiffness for energy in energies)
    return LocalEnergy(lambda surface: torch.stack([energy.value(surface) for energy in energies]).sum(0), stiffness)


def _descend(deformation: Deformation, surface: Surface, external: LocalEnergy, parameters: Tensor) -> Tensor:
    internal, scaled, explicit = deformation.descent(surface, external)

    def energy(values: Tensor) -> Tensor:
        return internal(values) + external.value(deformation.surface(values))

    for _ in range(_DESCENTS):
        with torch.enable_grad():
            variable = parameters.detach().requires_grad_()
            step = scaled(torch.autograd.grad(energy(variable), variable)[0]).nan_to_num(0.0, 0.0, 0.0)
        if explicit:
            return parameters - step
        trials = parameters - parameters.new_tensor(_STEP_LENGTHS)[:, None] * step
        parameters = trials[energy(trials).nan_to_num(torch.inf).argmin(0, keepdim=True)][0]
    return parameters
