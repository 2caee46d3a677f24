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
    the autograd gradient, scaled as in Gauss-Newton, none of which raises it.
    """
    parameters = deformation.start
    surface, lengths = deformation.surface(parameters), parameters.new_tensor(_STEP_LENGTHS)
    for search in searches:
        energies = [term(surface, search) for term in terms]
        normals = surface.normals()[: search.vertices]
        stiffness = torch.zeros_like(normals[:, 0]) + sum(energy.stiffness for energy in energies)
        scaled = deformation.preconditioner(normals, stiffness)
        for _ in range(_DESCENTS):
            with torch.enable_grad():
                variable = parameters.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(_total(deformation, energies, variable), variable)
            trials = parameters - lengths[:, None] * scaled(gradient).nan_to_num(0.0, 0.0, 0.0)
            parameters = trials[_total(deformation, energies, trials).nan_to_num(torch.inf).argmin(0, keepdim=True)][0]
        surface = deformation.surface(parameters)
        yield surface


def _total(deformation: Deformation, energies: Sequence[LocalEnergy], parameters: Tensor) -> Tensor:
    surface = deformation.surface(parameters)
    return sum((energy.value(surface) for energy in energies), deformation.energy(parameters))
