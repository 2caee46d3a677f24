"""The probabilistic statistical shape model (SSM)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor, nn

from torchmpam.errors import InputError
from torchmpam.geometry.harmonics import surface_harmonics
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.surface import (
    AnyMesh,
    Surface,
    Topology,
    batched_like,
    single,
    stacked,
    stacked_like,
    unbatched,
)
from torchmpam.geometry.transforms import TransformKind, fit_transform, scale_of
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.migrations import FORMAT_VERSION, current_atlas
from torchmpam.io.tensors import read_tensors, write_tensors
from torchmpam.priors.shape.basis import ShapeBasis, precision_factor, standard_normal
from torchmpam.priors.shape.learning import learn_shapes
from torchmpam.priors.shape.posterior import Conditioning, Posterior
from torchmpam.progress import ForEach, silently
from torchmpam.registration.icp import em_icp
from torchmpam.registration.reference import ReferenceConfig, build_reference, register_surface
from torchmpam.settings import Settings

_PREFIX = "shape_prior."
_MATCHING_WIDTHS = (0.3, 0.17, 0.11, 0.07)  # EM-ICP need only bring the model near a mesh.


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
        self._topology = Topology(faces)
        self.radius = float(self.reference.radius())

    @classmethod
    def learn(
        cls,
        reference: Surface,
        observations: Sequence[Tensor],
        config: ShapeConfig | None = None,
        correspondences: Tensor | None = None,
        for_each: ForEach = silently,
    ) -> ShapeModel:
        """Learn from point sets of any sizes; see :func:`learn_shapes`. The model gets the reference's faces."""
        config = config or ShapeConfig()
        widths = [width * float(reference.edge_lengths().mean()) for width in config.widths]
        fit = learn_shapes(
            observations, reference.vertices, widths, config.modes, config.transform, correspondences, for_each
        )
        harmonics = surface_harmonics(reference, config.smooth_modes + 1)
        return cls(config, fit.mean, reference.faces, fit.modes, fit.spreads, harmonics)

    @classmethod
    @full_precision()
    def from_surfaces(
        cls,
        meshes: AnyMesh,
        reference: ReferenceConfig | None = None,
        config: ShapeConfig | None = None,
        for_each: ForEach = silently,
    ) -> tuple[ShapeModel, Surface]:
        """Learn from closed, even meshes of any topologies, as :func:`mask_to_surface` and :func:`remesh` make.

        Returns:
            The model, and its surface registered to each of the K meshes: ``(K, V, 3)`` corresponding points.
        """
        surfaces = unbatched(meshes)
        template = build_reference(surfaces, reference, for_each)
        fitted = for_each(
            lambda each: register_surface(template, each, reference), surfaces, "Registering the reference"
        )
        registered = stacked(fitted)
        return cls.learn(template, list(registered.vertices), config, registered.vertices, for_each), registered

    def save(self, path: AnyPath) -> None:
        """Write one safetensors file, whole or not at all. It is an atlas's file with only the shape model in it."""
        description = {"version": FORMAT_VERSION, "shape": msgspec.to_builtins(self.config)}
        write_tensors(path, self.state_dict(prefix=_PREFIX), description)

    @classmethod
    def load(cls, path: AnyPath) -> ShapeModel:
        """Read a saved model, or that of an atlas of one structure, on the CPU."""
        with reading(path, "a shape model"):
            tensors, description = current_atlas(*read_tensors(path))
            first, *others = description.get("structures", [description])
            if others:
                raise InputError("is an atlas of several structures; take Atlas.load(path)[name].shape_prior")
            own = {name.partition(_PREFIX)[2]: each for name, each in tensors.items() if _PREFIX in name}
            return cls(msgspec.convert(first["shape"], ShapeConfig), **own)

    @property
    def reference(self) -> Surface:
        """The mean shape."""
        if self._topology.faces is not self.faces:  # It has moved to another device.
            self._topology = Topology(self.faces)
        return Surface(self.mean, self._topology)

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

    @full_precision()
    def forward(self, coefficients: Tensor, pose: Tensor | None = None) -> Surface:
        """The surfaces of ``(..., P)`` coefficients, with zeros for any left off the end, in ``(..., 4, 4)`` poses."""
        surface = self.reference.with_vertices(self.mean + self.basis().displacements(coefficients.to(self.mean)))
        return surface if pose is None else surface.transformed(pose.to(self.mean))

    def sample(self, count: int, generator: torch.Generator | None = None) -> Surface:
        """``count`` random shapes from the learned modes."""
        return self(standard_normal(count, len(self.modes), generator, self.mean))

    def encode(self, mesh: AnyMesh) -> tuple[Tensor, Tensor]:
        """Each mesh's ``(..., 4, 4)`` similarity pose, and its most probable ``(..., P)`` coefficients."""
        pose, coefficients = self._explained(mesh, lambda fit: (fit.pose, fit.coefficients))
        return pose, coefficients

    def project(self, mesh: AnyMesh) -> AnyMesh:
        """The model's most probable shape for each mesh, of any topology, in that mesh's place."""
        return batched_like(unbatched(self(*reversed(self.encode(mesh)))), mesh)

    def energy(self, mesh: AnyMesh) -> Tensor:
        """How unlike the organ each mesh is: its negative log-probability, up to a constant, in any pose and size.

        A mesh may have any topology. The result is differentiable in its vertices and in the model.
        """
        return self._explained(mesh, lambda fit: (fit.energy,))[0]

    @full_precision()
    def log_prob(self, mesh: AnyMesh) -> Tensor:
        """The log-density of each mesh's 3V coordinates in the model's frame: a constant minus :meth:`energy`."""
        precision = self._surface_precision / len(self.mean)
        log_volume = precision_factor(self.basis().gram() * precision).diagonal().log().sum()
        return self.mean.numel() * math.log(precision / math.tau) / 2 - log_volume - self.energy(mesh)

    @full_precision()
    def posterior(
        self,
        observed: Tensor | AnyMesh,
        vertices: Tensor | Sequence[int] | None = None,
        noise: float | None = None,
        pose: Tensor | None = None,
    ) -> Posterior:
        """The shapes that agree with landmarks, or with a part of a surface.

        Args:
            observed: ``(N, 3)`` points in mm, or one mesh, which may be open.
            vertices: The model's vertex at each point, for landmarks. Otherwise points may lie anywhere on the surface.
            noise: The standard deviation of a point in mm; by default, ``config.noise`` organ radii.
            pose: ``(4, 4)`` roughly where the model lies. By default it is fitted rigidly, which needs four points.
        """
        points = observed if isinstance(observed, Tensor) else single(observed).vertices
        points, conditioning = points.to(self.mean), Conditioning(self.reference, self.basis())
        if points.ndim != 2 or points.shape[1] != 3 or len(points) < (4 if pose is None else 1):
            raise InputError(f"points must be (N, 3), and 4 or more without a pose, got shape {tuple(points.shape)}")
        if noise is not None and not noise > 0:
            raise InputError(f"the noise must be positive, got {noise}")
        precision = (noise or self.config.noise * self.radius) ** -2
        if vertices is None:
            pose = em_icp(self.mean, points, "rigid").matrix if pose is None else pose.to(self.mean)
            precision *= min(1.0, self.config.independent_points / len(points))
            return conditioning.on_points(points, pose, precision * float(scale_of(pose)) ** 2, whole=False)
        index = torch.as_tensor(vertices, device=points.device)
        if index.shape != points.shape[:1] or not ((index >= 0) & (index < len(self.mean))).all():
            raise InputError(f"each point needs one vertex below {len(self.mean)}, got {index.tolist()}")
        pose = fit_transform(self.mean[index], points, "rigid") if pose is None else pose.to(self.mean)
        return conditioning.on_landmarks(points, index, pose, precision * float(scale_of(pose)) ** 2)

    @property
    def _surface_precision(self) -> float:
        """Summed over a whole surface's points."""
        return self.config.independent_points / (self.config.noise * self.radius) ** 2

    @full_precision()
    def _explained(self, mesh: AnyMesh, parts: Callable[[Posterior], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """Some parts of each mesh's posterior, in the batch's shape."""
        conditioning = Conditioning(self.reference, self.basis())

        def explain(surface: Surface) -> tuple[Tensor, ...]:
            points = surface.vertices.to(self.mean)
            precision = self._surface_precision / points.shape[-2]
            if surface.corresponds_to(self.reference):
                return parts(conditioning.on_vertices(points, precision))
            pose = em_icp(self.mean, points, "affine", _MATCHING_WIDTHS).matrix
            return parts(conditioning.on_points(points, pose, precision, whole=True))

        if isinstance(mesh, Surface) and mesh.corresponds_to(self.reference):
            return explain(mesh)
        return tuple(stacked_like(each, mesh) for each in zip(*map(explain, unbatched(mesh)), strict=True))
