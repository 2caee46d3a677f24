"""Minimising internal plus external energy with autograd."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchmpam.geometry.surface import Still, Surface
from torchmpam.priors.terms import BoundTerm, Deformation, LocalEnergy, Search, total_energy

# Tried as one batch at each descent. The small ones serve terms that do not give their stiffness.
_STEP_LENGTHS = (1.6, 1.0, 0.3, 0.05, 0.005, 0.0)
_DESCENTS = 2


def minimise(deformation: Deformation, terms: Sequence[BoundTerm], searches: Sequence[Search]) -> Iterator[Surface]:
    """Yield the surfaces after each search. If gradients are on, they flow back through every step.

    A search looks at the scan once, from the present surface. The energy that it gives is then lowered by steps along
    the autograd gradient, scaled as the deformation says. The surfaces of a batch do not affect each other.
    """
    parameters = deformation.start
    surface, lengths = deformation.surface(parameters), parameters.new_tensor(_STEP_LENGTHS)
    for search in searches:
        still = Still(surface)
        parameters = _descend(deformation, still, total_energy(terms, still, search), parameters, lengths)
        surface = deformation.surface(parameters)
        yield surface


def _descend(
    deformation: Deformation, surface: Surface, external: LocalEnergy, parameters: Tensor, lengths: Tensor
) -> Tensor:
    internal, scaled, explicit = deformation.descent(surface, external)
    unrolled = torch.is_grad_enabled()

    def energy(values: Tensor) -> Tensor:
        return internal(values) + external.value(deformation.surface(values))

    for _ in range(_DESCENTS):
        with torch.enable_grad():
            # A node of its own, so that the gradient does not run on through what the search saw.
            variable = (parameters.clone() if unrolled else parameters.detach().clone()).requires_grad_()
            (gradient,) = torch.autograd.grad(energy(variable).sum(), variable, create_graph=unrolled)
        step = scaled(gradient).nan_to_num(0.0, 0.0, 0.0)
        if explicit:
            return parameters - step
        with torch.no_grad():
            trials = parameters - lengths.view(-1, *[1] * step.ndim) * step
            best = energy(trials).nan_to_num(torch.inf).argmin(0)
        parameters = parameters - lengths[best[..., None]] * step
    return parameters
