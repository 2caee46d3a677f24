"""The two ways in which a surface moves during segmentation: within the shape model, and freely but smoothly."""

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.priors.shape.basis import precision_factor
from torchmpam.priors.shape.model import ShapeModel
from torchmpam.priors.terms import Descent, LocalEnergy

_CONJUGATE_GRADIENT_STEPS = 12


class ModelDeformation:
    """The shape model's coefficients, in the pose of each surface."""

    def __init__(self, model: ShapeModel, surface: Surface) -> None:
        pose, self.start = model.encode(surface)
        self.mean, self.basis, self.linear = model.reference.transformed(pose), model.basis(), pose[..., :3, :3]

    def surface(self, parameters: Tensor) -> Surface:
        moves = self.linear @ self.basis.displacements(parameters).mT
        return self.mean.with_vertices(self.mean.vertices + moves.mT)

    def descent(self, surface: Surface, external: LocalEnergy) -> Descent:
        """Gauss-Newton steps, with the coefficients' standard normal prior as the internal energy."""
        stiffness = torch.as_tensor(external.stiffness)[..., None]
        jacobian = self.basis.along(surface.normals()[..., : stiffness.shape[-2], :] @ self.linear)
        factor = precision_factor((jacobian * stiffness).mT @ jacobian)
        return Descent(
            internal=lambda parameters: parameters.square().sum(-1) / 2,
            scaled=lambda gradient: torch.cholesky_solve(gradient[..., None], factor)[..., 0],
        )


class NormalDeformation:
    """A height along each normal of a surface, held down by springs and smoothed by a membrane.

    Args:
        surface: Where the heights are zero.
        spring: The energy is spring / 2 Σ height²,
        tension: plus tension / 2 Σ over edges (difference in height)².
    """

    def __init__(self, surface: Surface, spring: float, tension: float) -> None:
        self.base, self.normals, self.spring, self.tension = surface, surface.normals(), spring, tension
        self.start = torch.zeros_like(surface.vertices[..., 0])

    def surface(self, parameters: Tensor) -> Surface:
        return self.base.with_vertices(self.base.vertices + parameters[..., None] * self.normals)

    def descent(self, surface: Surface, external: LocalEnergy) -> Descent:
        """Gauss-Newton steps, by conjugate gradients."""
        stiffness = torch.as_tensor(external.stiffness)
        stiffness = torch.nn.functional.pad(stiffness, (0, self.start.shape[-1] - stiffness.shape[-1])) + self.spring

        def solve(gradient: Tensor) -> Tensor:
            step, residual, direction = torch.zeros_like(gradient), gradient, gradient
            norm = _dot(residual, residual)
            for _ in range(_CONJUGATE_GRADIENT_STEPS):
                product = self._restoring(direction, stiffness)
                length = norm / (_dot(direction, product) + 1e-15)
                step, residual = step.addcmul(length, direction), residual.addcmul(length, product, value=-1)
                earlier, norm = norm, _dot(residual, residual)
                direction = residual.addcmul(norm / (earlier + 1e-15), direction)
            return step

        return Descent(lambda heights: (heights * self._restoring(heights, self.spring)).sum(-1) / 2, solve)

    def _restoring(self, heights: Tensor, springs: Tensor | float) -> Tensor:
        return (springs * heights).add(self.base.topology.differences(heights), alpha=self.tension)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)
