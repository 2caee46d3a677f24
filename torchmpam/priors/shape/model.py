"""The probabilistic statistical shape model (SSM)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchmpam.geometry.harmonics import surface_harmonics
from torchmpam.geometry.pairwise import soft_matches
from torchmpam.geometry.surface import AnyMesh, Surface, batched_like, map_meshes, unbatched
from torchmpam.geometry.transforms import TransformKind, fit_transform, transform_points
from torchmpam.priors.shape.learning import learn_shapes
from torchmpam.registration.icp import em_icp
from torchmpam.settings import Settings

_INERTIA = 0.3  # As a share of the matches that a point has on average.


@dataclass(frozen=True)
class ShapeConfig(Settings):
    """The shape model. Lengths are in organ radii.

    Args:
        modes: The most learned modes.
        transform: The family of the training shapes' poses. What a pose explains is not learned as a mode.
        correspondences: Whether training starts from the registered reference, or has only each case's own points.
        widths: σ for each iteration of learning, in mean edge lengths.
        affine_spread: The standard deviation of each entry of an affine distortion.
        smooth_modes: How many of the surface's harmonics may move along each axis.
        smooth_spread: The standard deviation of the first harmonic.
        smooth_decay: That of the n-th is n to the minus this power times as much.
        noise: How far a vertex typically lies from the nearest shape of the model.
        independent_points: How many independent measurements a whole surface is worth in :meth:`ShapeModel.energy`.
    """

    modes: int = 30
    transform: TransformKind = "similarity"
    correspondences: bool = True
    widths: tuple[float, ...] = (0.3, 0.25)
    affine_spread: float = 0.1
    smooth_modes: int = 120
    smooth_spread: float = 0.035
    smooth_decay: float = 0.7
    noise: float = 0.02
    independent_points: int = 400

    may_be_zero = ("modes", "smooth_decay")


class ShapeModel(nn.Module):
    """A Gaussian over surfaces in any pose: a mean, learned modes, and affine and smooth modes for what few scans lack.

    Its coefficients are whitened, so each is standard normal. The learned ones come first.

    Args:
        config: The settings.
        mean: ``(V, 3)`` vertices.
        faces: ``(F, 3)``.
        modes: ``(P, V, 3)`` learned modes, orthonormal.
        spreads: ``(P,)`` their standard deviations.
        harmonics: ``(V, H)`` smooth functions on the surface, from the constant on.
    """

    faces: Tensor
    harmonics: Tensor

    def __init__(
        self, config: ShapeConfig, mean: Tensor, faces: Tensor, modes: Tensor, spreads: Tensor, harmonics: Tensor
    ) -> None:
        super().__init__()
        self.config = config
        self.mean, self.modes, self.spreads = (
            nn.Parameter(each, requires_grad=False) for each in (mean, modes, spreads)
        )
        self.register_buffer("faces", faces)
        self.register_buffer("harmonics", harmonics)
        self.radius = float(self.reference.radius())

    @classmethod
    def learn(
        cls,
        reference: Surface,
        observations: Sequence[Tensor],
        config: ShapeConfig | None = None,
        correspondences: Tensor | None = None,
    ) -> ShapeModel:
        """Learn from point sets of any sizes; see :func:`learn_shapes`. The model gets the reference's faces."""
        config = config or ShapeConfig()
        widths = [width * float(reference.edge_lengths().mean()) for width in config.widths]
        fit = learn_shapes(observations, reference.vertices, widths, config.modes, config.transform, correspondences)
        harmonics = surface_harmonics(reference, config.smooth_modes + 1)
        return cls(config, fit.mean, reference.faces, fit.modes, fit.spreads, harmonics)

    @property
    def reference(self) -> Surface:
        """The mean shape."""
        return Surface(self.mean, self.faces)

    @property
    def n_coefficients(self) -> int:
        return len(self.modes) + 3 * (3 + self.harmonics.shape[1])

    def basis(self) -> ShapeBasis:
        """The model as a linear map from coefficients to displacements."""
        config = self.config
        order = torch.arange(self.harmonics.shape[1], dtype=self.mean.dtype, device=self.mean.device)
        # The constant harmonic is a translation, which costs next to nothing.
        spreads = torch.where(order > 0, config.smooth_spread * order.clamp_min(1) ** -config.smooth_decay, 1.0)
        fields = torch.cat([self.mean * config.affine_spread, self.harmonics * (spreads * self.radius)], 1)
        return ShapeBasis(self.modes * self.spreads[:, None, None], fields)

    def forward(self, coefficients: Tensor, pose: Tensor | None = None) -> Surface:
        """The surfaces of ``(..., P)`` coefficients, with zeros for any left off the end, in ``(..., 4, 4)`` poses."""
        surface = self.reference.with_vertices(self.mean + self.basis().displacements(coefficients))
        return surface if pose is None else surface.transformed(pose)

    def sample(self, count: int, generator: torch.Generator | None = None) -> Surface:
        """``count`` random shapes from the learned modes."""
        return self(torch.randn(count, len(self.modes), generator=generator).to(self.mean))

    def encode(self, surface: Surface) -> tuple[Tensor, Tensor]:
        """The ``(4, 4)`` similarity pose and the most probable ``(P,)`` coefficients of a single surface."""
        pose, coefficients, _ = self._explain(surface)
        return pose, coefficients

    def project(self, mesh: AnyMesh) -> AnyMesh:
        """The model's most probable shape for each mesh, of any topology, in that mesh's place."""
        return batched_like([self(*reversed(self.encode(surface))) for surface in unbatched(mesh)], mesh)

    def energy(self, mesh: AnyMesh) -> Tensor:
        """How unlike the organ each mesh is: its negative log-probability, up to a constant, in any pose and size.

        A mesh may have any topology. The result is differentiable in its vertices and in the model.
        """

        def of_one(surface: Surface) -> Tensor:
            _, coefficients, misfit = self._explain(surface)
            return (coefficients.square().sum() + misfit) / 2

        return map_meshes(of_one, mesh)

    def _explain(self, surface: Surface) -> tuple[Tensor, Tensor, Tensor]:
        """The pose, the coefficients, and the weighted sum of squares that they leave unexplained."""
        points, basis = surface.vertices.to(self.mean.dtype), self.basis()
        precision = self.config.independent_points / len(self.mean) / (self.config.noise * self.radius) ** 2
        gram = basis.gram() * precision
        factor = torch.linalg.cholesky(gram + torch.eye(len(gram), dtype=gram.dtype, device=gram.device))

        def fit(matched: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            pose = fit_transform(self.mean, matched)
            offsets = transform_points(pose.inverse(), matched) - self.mean
            coefficients = torch.cholesky_solve(precision * basis.transposed(offsets)[:, None], factor)[:, 0]
            return pose, coefficients, precision * (offsets - basis.displacements(coefficients)).square().sum()

        if surface.corresponds_to(self.reference):
            return fit(points)
        with torch.no_grad():
            shape = transform_points(em_icp(self.mean, points, "affine").matrix, self.mean)
            edge = self.reference.with_vertices(shape).edge_lengths().mean().maximum(surface.edge_lengths().mean())
            for width in torch.linspace(1.5, 0.6, 10).tolist():
                pose, coefficients, _ = fit(_matched(shape, points, width * edge))
                shape = self(coefficients, pose).vertices
        return fit(_matched(shape, points, 0.6 * edge))


def _matched(shape: Tensor, points: Tensor, sigma: Tensor) -> Tensor:
    """Where each point of a shape lies among other points, by correspondence probabilities.

    Soft matches fall inside a curved surface, so those of the shape with itself are taken off. A point that few others
    claim stays near its place.
    """
    claimed, own = soft_matches(points, shape, sigma), soft_matches(shape, shape, sigma)
    counts = claimed.counts[:, None]
    return shape + (claimed.sums - counts * own.targets) / (counts + _INERTIA * len(points) / len(shape))


@dataclass(frozen=True)
class ShapeBasis:
    """The displacement that each whitened coefficient causes."""

    modes: Tensor
    """``(P, V, 3)`` learned modes, times their spreads."""
    fields: Tensor
    """``(V, S)`` scalar fields, each of which moves the vertices along each of the three axes."""

    def displacements(self, coefficients: Tensor) -> Tensor:
        """``(..., V, 3)``, from ``(..., P + 3S)`` coefficients or fewer."""
        sizes = len(self.modes), 3 * self.fields.shape[1]
        learned, smooth = nn.functional.pad(coefficients, (0, sum(sizes) - coefficients.shape[-1])).split(sizes, -1)
        moves = (smooth.unflatten(-1, (-1, 3)).mT @ self.fields.mT).mT
        return moves + (learned @ self.modes.flatten(1)).unflatten(-1, (-1, 3))

    def transposed(self, displacements: Tensor) -> Tensor:
        """The adjoint of :meth:`displacements`, for ``(V, 3)``."""
        return torch.cat([self.modes.flatten(1) @ displacements.flatten(), (self.fields.mT @ displacements).flatten()])

    def gram(self) -> Tensor:
        """``(P + 3S, P + 3S)`` inner products of the displacements."""
        learned, across = self.modes.flatten(1), (self.fields.mT @ self.modes).flatten(1)
        smooth = torch.kron(self.fields.mT @ self.fields, torch.eye(3, dtype=learned.dtype, device=learned.device))
        return torch.cat([torch.cat([learned @ learned.mT, across], 1), torch.cat([across.mT, smooth], 1)])

    def along(self, directions: Tensor) -> Tensor:
        """``(N, P + 3S)`` how far each coefficient moves the first N vertices along their ``(N, 3)`` directions."""
        count = len(directions)
        smooth = self.fields[:count, :, None] * directions[:, None]
        return torch.cat([(self.modes[:, :count] * directions).sum(-1).mT, smooth.flatten(1)], 1)
