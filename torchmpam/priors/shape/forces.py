"""The papers' way of moving a surface: each vertex takes a fixed share of an internal and an external force."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchmpam.geometry.pairwise import soft_neighbours
from torchmpam.geometry.surface import Surface, map_meshes
from torchmpam.geometry.transforms import fit_transform
from torchmpam.priors.shape import learning
from torchmpam.priors.shape.model import ShapeModel
from torchmpam.priors.shape.simplex import ShapeMemory
from torchmpam.priors.terms import Descent, LocalEnergy
from torchmpam.settings import Settings

_MATCHING_STEPS = 2


@dataclass(frozen=True)
class ForceConfig(Settings):
    """The published internal forces. A step moves each vertex by α times that, plus β times the external force.

    Args:
        internal: α.
        external: β.
        rigidity: For shape memory, a radius in edges.
        model_points: For the probabilistic SSM, how many of its points are matched to the surface's own vertices.
    """

    internal: float = 0.3
    external: float = 0.1
    rigidity: int = 10
    model_points: int = 1000


class ForceDeformation:
    """Free vertices. The internal energy is a spring to targets, so a step down the gradient is the papers'."""

    def __init__(self, surface: Surface, config: ForceConfig) -> None:
        self.base, self.start, self.config = surface, surface.vertices.flatten(-2), config

    def surface(self, parameters: Tensor) -> Surface:
        return self.base.with_vertices(parameters.unflatten(-1, (-1, 3)))

    def targets(self, surface: Surface, external_force: Tensor) -> Tensor:
        """``(..., V, 3)`` where the internal force points to."""
        raise NotImplementedError

    def descent(self, surface: Surface, external: LocalEnergy) -> Descent:
        with torch.enable_grad():
            vertices = surface.vertices.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(external.value(surface.with_vertices(vertices)).sum(), vertices)
        targets, ratio = self.targets(surface, -gradient).flatten(-2), self.config.internal / self.config.external
        return Descent(
            internal=lambda parameters: ratio * (parameters - targets).square().sum(-1) / 2,
            scaled=lambda total: self.config.external * total,
            explicit=True,
        )


class SimplexDeformation(ForceDeformation):
    """Shape memory of the model's mean (Chung and Delingette, section 5.3)."""

    def __init__(self, model: ShapeModel, surface: Surface, config: ForceConfig) -> None:
        super().__init__(surface, config)
        self.memory = ShapeMemory(surface.with_vertices(model.mean), config.rigidity)

    def targets(self, surface: Surface, external_force: Tensor) -> Tensor:
        return map_meshes(self.memory.targets, surface)


class MatchedDeformation(ForceDeformation):
    """Each vertex is drawn to its most probable place on the SSM, through correspondence probabilities (Hufnagel's 4).

    Only the start relies on the surface and the model having the same vertices.
    """

    def __init__(self, model: ShapeModel, surface: Surface, config: ForceConfig) -> None:
        super().__init__(surface, config)
        self.model, count = model, min(config.model_points, len(model.mean))
        poses = fit_transform(model.mean, surface.vertices, "affine").view(-1, 4, 4)
        coefficients = model.spreads.new_zeros(len(poses), len(model.spreads))
        self.estimate = learning.ShapeEstimate(
            model.mean[:count], model.modes[:, :count], model.spreads, poses, coefficients
        )
        self.sigma = 0.5 * (surface.area().view(-1, 1, 1) / count).sqrt()

    def match(self, points: Tensor, steps: int) -> Surface:
        """Lower the criterion over the pose and the coefficients, and return the whole deformed SSM."""
        for _ in range(steps):
            matches = learning.expectation(points.view(-1, *points.shape[-2:]), self.estimate.shapes(), self.sigma)
            self.estimate = learning.update_poses(self.estimate, matches, "affine")
            self.estimate = learning.update_coefficients(self.estimate, matches, self.sigma)
        shapes = self.model(self.estimate.coefficients / self.model.spreads, self.estimate.poses)
        return shapes.with_vertices(shapes.vertices.view_as(points))

    def targets(self, surface: Surface, external_force: Tensor) -> Tensor:
        moved = surface.vertices + external_force
        self.match(moved, _MATCHING_STEPS)
        return soft_neighbours(moved, self.estimate.shapes(), self.sigma).view_as(moved)
