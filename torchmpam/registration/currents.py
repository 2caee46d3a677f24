"""Diffeomorphic surface registration by currents (Vaillant and Glaunès 2005), with the kernels on grids."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchmpam.geometry.pairwise import kernel_sum
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.resampling import filter_axes, gaussian_matrix
from torchmpam.geometry.surface import AnyMesh, Surface, batched_like, single, unbatched
from torchmpam.geometry.volume import Volume, world_grid
from torchmpam.settings import Settings


@dataclass(frozen=True)
class CurrentsConfig(Settings):
    """Registration by currents.

    Args:
        widths: The currents kernel's width at each level, in organ radii; never less than an edge.
        stiffness: The deformation kernel's σ over the currents kernel's width.
        iterations: L-BFGS steps at each level.
        flow_steps: Euler steps along each level's velocity field.
        velocity_weight: Penalty on the velocity field's norm.
        stretch_weight: Penalty on uneven stretching of the edges, which keeps the mesh regular.
    """

    widths: tuple[float, ...] = (0.6, 0.3, 0.15, 0.08)
    stiffness: float = 0.8
    iterations: int = 20
    flow_steps: int = 4
    velocity_weight: float = 1e-3
    stretch_weight: float = 0.3

    may_be_zero = ("velocity_weight", "stretch_weight")


def currents_distance(first: AnyMesh, second: AnyMesh, width: float) -> Tensor:
    """|S - T|², where <S, T> = Σ exp(-|c_f - c_g|² / w²) n_f·n_g over face centres c and area-weighted normals n."""
    (centres, normals), (other_centres, other_normals) = single(first).face_elements(), single(second).face_elements()
    centres, normals = torch.cat([centres, other_centres]), torch.cat([normals, -other_normals])
    return (normals * kernel_sum(centres, centres, normals, width / 2**0.5)).sum()


class GriddedCurrents:
    """:func:`currents_distance` to a fixed target, in time linear in the faces.

    The normals are spread on a grid with cells of half the width, where the kernel is three small matrix products.
    """

    def __init__(self, target: Surface, width: float, region: Tensor) -> None:
        grid = world_grid(region, width / 2, margin=width)
        self.shape, self.cell = grid.shape, width / 2
        self.origin = grid.affine[:3, 3].to(region)
        self.strides = torch.tensor([self.shape[1] * self.shape[2], self.shape[2], 1], device=region.device)
        self.corners = (torch.cartesian_prod(*[torch.arange(2, device=region.device)] * 3) * self.strides).sum(-1)
        self.last = region.new_tensor(self.shape) - 1.001
        # In cells, the kernel's variance is 2, of which the linear spreading of both arguments supplies 1/3.
        sigma = (2 - 1 / 3) ** 0.5
        self.kernel = [gaussian_matrix(torch.arange(n).to(region), n, sigma) * 2**0.5 / sigma for n in self.shape]
        self.target = self._spread(target)
        self.target_norm = (self.target * filter_axes(self.target, self.kernel)).sum()

    def __call__(self, surface: Surface) -> Tensor:
        difference = self._spread(surface) - self.target
        half = difference.flatten() @ filter_axes(difference.detach(), self.kernel).flatten()
        return 2 * half - half.detach()  # The kernel is symmetric, so this has the right value and gradient.

    def _spread(self, surface: Surface) -> Tensor:
        centres, normals = surface.face_elements()
        position = ((centres - self.origin) / self.cell).clamp_min(0).minimum(self.last)
        low = position.detach().floor()
        x, y, z = torch.stack([1 - (position - low).mT, (position - low).mT], 1)
        weights = ((x[:, None] * y)[:, :, None] * z).flatten(0, 2)
        index = self.corners[:, None] + (low.long() * self.strides).sum(-1)
        values = (normals.mT[:, None] * weights).flatten(1)
        cells = values.new_zeros(3, self.shape[0] * self.shape[1] * self.shape[2])
        return cells.scatter_add(1, index.flatten().expand(3, -1), values).view(3, *self.shape)


@full_precision()
def register_currents(source: AnyMesh, target: AnyMesh, config: CurrentsConfig | None = None) -> Surface:
    """Deform a roughly aligned source onto a target of any topology, coarse to fine.

    Each level flows the vertices along a smooth stationary velocity field, so the whole map is a diffeomorphism.

    Returns:
        The source's faces over the moved vertices, in the source's type.
    """
    config, fixed = config or CurrentsConfig(), single(target)
    fixed = fixed.with_vertices(fixed.vertices.detach())
    registered = []
    for surface in unbatched(source):
        surface = surface.with_vertices(surface.vertices.detach())
        rest_lengths = surface.edge_lengths()
        edge = float(max(rest_lengths.mean(), fixed.edge_lengths().mean()))
        for width in config.widths:
            surface = _register_level(surface, fixed, rest_lengths, max(width * float(fixed.radius()), edge), config)
        registered.append(surface)
    return batched_like(registered, source)


@torch.enable_grad()
def _register_level(
    source: Surface, target: Surface, rest_lengths: Tensor, width: float, config: CurrentsConfig
) -> Surface:
    region = torch.cat([source.vertices, target.vertices])
    distance = GriddedCurrents(target, width, region)
    grid = world_grid(region, config.stiffness * width, margin=width)
    smoothing = [gaussian_matrix(torch.arange(size).to(region), size, 2**-0.5) for size in grid.shape]
    controls = region.new_zeros(3, *grid.shape, requires_grad=True)
    controls_on_surface = float(target.area()) / (config.stiffness * width) ** 2

    def flow() -> Surface:
        velocity = Volume(filter_axes(controls, smoothing) * (width / config.flow_steps), grid.affine)
        vertices = source.vertices
        for _ in range(config.flow_steps):
            vertices = vertices + velocity.sample(vertices)
        return source.with_vertices(vertices)

    def objective() -> Tensor:
        moved = flow()
        stretch = (moved.edge_lengths() / rest_lengths).log().var()
        loss = (distance(moved) / distance.target_norm + config.stretch_weight * stretch) * controls_on_surface
        loss = loss + config.velocity_weight * controls.square().sum()
        (controls.grad,) = torch.autograd.grad(loss, controls)
        return loss.detach()

    torch.optim.LBFGS([controls], max_iter=config.iterations, history_size=8, line_search_fn="strong_wolfe").step(
        objective
    )
    with torch.no_grad():
        return flow()
