"""The shapes that agree with what is observed: all the vertices, some landmarks, or points anywhere on the surface."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import fit_transform, transform_points
from torchmpam.priors.shape.basis import ShapeBasis, precision_factor, standard_normal

# Early matches are poor, so at each round of matching the points are taken to be this many times less precise.
_DOUBTS = (300, 100, 30, 10, 3, 1, 1)
_MATCHED_POINTS = 1000


@dataclass(frozen=True)
class Posterior:
    """A Gaussian over a shape model's coefficients, in one pose."""

    reference: Surface
    basis: ShapeBasis
    pose: Tensor
    """``(..., 4, 4)``"""
    coefficients: Tensor
    """``(..., P)`` the most probable."""
    factor: Tensor
    """``(P, P)`` the Cholesky factor of their precision."""
    misfit: Tensor
    """``(...,)`` the weighted sum of squares that they leave unexplained."""

    @property
    def mean(self) -> Surface:
        """The most probable surface."""
        return self._surfaces(self.coefficients)

    @property
    def energy(self) -> Tensor:
        """The negative log-probability of the observations, up to a constant."""
        return (self.coefficients.square().sum(-1) + self.misfit) / 2

    def sample(self, count: int, generator: torch.Generator | None = None) -> Surface:
        """``count`` random surfaces."""
        noise = standard_normal(count, len(self.factor), generator, self.factor)
        return self._surfaces(self.coefficients + self._coloured(noise))

    def deviations(self) -> Tensor:
        """``(V,)`` each vertex's standard deviation along its normal, in mm."""
        jacobian = self.basis.along(self.mean.normals() @ self.pose[:3, :3])
        return torch.linalg.solve_triangular(self.factor, jacobian.mT, upper=False).norm(dim=0)

    def _coloured(self, noise: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, noise, upper=False, left=False)

    @full_precision()
    def _surfaces(self, coefficients: Tensor) -> Surface:
        vertices = self.reference.vertices + self.basis.displacements(coefficients)
        return self.reference.with_vertices(transform_points(self.pose, vertices))


@dataclass(frozen=True)
class Conditioning:
    """Makes the posteriors of one model. A ``precision`` is one over a point's variance in the model's frame."""

    reference: Surface
    basis: ShapeBasis

    def on_vertices(self, vertices: Tensor, precision: float) -> Posterior:
        """Given ``(..., V, 3)`` places of all the vertices."""
        mean, factor = self.reference.vertices, precision_factor(self.basis.gram() * precision)
        pose = fit_transform(mean, vertices)
        offsets = _unposed(pose, vertices) - mean
        coefficients = torch.cholesky_solve(precision * self.basis.transposed(offsets)[..., None], factor)[..., 0]
        misfit = precision * (offsets - self.basis.displacements(coefficients)).square().sum((-1, -2))
        return Posterior(self.reference, self.basis, pose, coefficients, factor, misfit)

    def on_landmarks(self, points: Tensor, vertices: Tensor, pose: Tensor, precision: float) -> Posterior:
        """Given ``(N, 3)`` places of ``(N,)`` vertices."""
        axes = torch.eye(3, dtype=points.dtype, device=points.device).repeat(len(points), 1)
        return self._on_planes(points.repeat_interleave(3, 0), vertices.repeat_interleave(3), axes, pose, precision)

    def on_points(self, points: Tensor, pose: Tensor, precision: float, whole: bool) -> Posterior:
        """Given ``(N, 3)`` points somewhere on the surface, which are matched to it from a first ``pose``.

        Only distances along the normals count. The result is differentiable with the matches held.

        Args:
            whole: Whether the points cover the surface. Then vertices seek points too, and the pose is fitted.
        """
        normals, mean = self.reference.normals(), self.reference.vertices

        def fit(observed: Tensor, shape: Tensor, total_precision: float) -> Posterior:
            vertices = nearest(observed, shape)
            if whole:
                seeking = torch.arange(0, len(mean), max(1, len(mean) // _MATCHED_POINTS), device=vertices.device)
                vertices = torch.cat([vertices, seeking])
                observed = torch.cat([observed, observed[nearest(shape[seeking], observed)]])
            placed = fit_transform(mean[vertices], observed) if whole else pose
            return self._on_planes(observed, vertices, normals[vertices], placed, total_precision / len(vertices))

        with torch.no_grad():
            some, shape = points[:: max(1, len(points) // _MATCHED_POINTS)], transform_points(pose, mean)
            for doubt in _DOUBTS:
                shape = fit(some, shape, precision * len(points) / doubt).mean.vertices
        return fit(points, shape, precision * len(points))

    def _on_planes(
        self, points: Tensor, vertices: Tensor, directions: Tensor, pose: Tensor, precision: float
    ) -> Posterior:
        """Given that each vertex lies in the plane through its point, across its direction in the model's frame."""
        heights = ((_unposed(pose, points) - self.reference.vertices[vertices]) * directions).sum(-1)
        jacobian = self.basis.along(directions, vertices)
        factor = precision_factor(precision * jacobian.mT @ jacobian)
        coefficients = torch.cholesky_solve((precision * heights @ jacobian)[:, None], factor)[:, 0]
        misfit = precision * (heights - jacobian @ coefficients).square().sum()
        return Posterior(self.reference, self.basis, pose, coefficients, factor, misfit)


def _unposed(pose: Tensor, points: Tensor) -> Tensor:
    return transform_points(torch.linalg.inv_ex(pose).inverse, points)
