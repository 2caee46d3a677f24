"""Whether a surface's proportions are those of the organ, given how much the training shapes differ."""

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.priors.shape.model import ShapeModel
from torchmpam.priors.shape.posterior import Conditioning, Posterior

# A surface counts as one measurement with this error, in organ radii. So a missing part matters, and fine detail not.
_BLUR = 0.036
_USUAL_ENERGY = 6.0  # Of a second patient, to a model of one. It counts as much as one training shape does.
_SLACK = 7.0  # Added to both energies: a few shapes that are alike do not show that all patients are.


def plausibility(model: ShapeModel, surface: Surface) -> Tensor:
    """``(...,)`` for surfaces of the model's topology, in any pose and size: about 1 for a new patient's organ.

    It falls towards 0 as a surface's energy exceeds that expected of a new patient.
    """
    precision, modes = (_BLUR * model.radius) ** -2 / len(model.mean), len(model.modes)
    fit = Conditioning(model.reference, model.basis()).on_vertices(surface.vertices, precision)
    expected = (_USUAL_ENERGY + modes * left_out_energy(fit, modes)) / (modes + 1) if modes else _USUAL_ENERGY
    return (_SLACK + expected) / (_SLACK + fit.energy)


def left_out_energy(fit: Posterior, modes: int) -> Tensor:
    """About the mean energy of ``modes + 1`` training shapes, each under the model of the rest, seen as in ``fit``.

    By generalised cross-validation (Golub, Heath and Wahba 1979), it follows from how much of the learned coefficients'
    variance an observation leaves. The shapes themselves are not needed.
    """
    learned = torch.eye(len(fit.factor), modes).to(fit.factor)
    left = torch.linalg.solve_triangular(fit.factor, learned, upper=False).square().sum() / modes
    return (modes + 1) ** 2 / (2 * modes) * (1 / left - 1)
