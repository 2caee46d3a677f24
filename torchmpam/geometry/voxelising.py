"""From a surface to a mask."""

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.distances import closest_points
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.resampling import filter_axes
from torchmpam.geometry.surface import AnyMesh, Surface, columns, map_meshes
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import Volume

# Moves the surface by far less than a voxel, so that no line of voxels passes exactly through an edge or a vertex.
_NUDGE = (2**0.5 * 1e-7, 3**0.5 * 1e-7, 0.0)


def surface_to_mask(mesh: AnyMesh, grid: Volume) -> Volume:
    """Which voxel centres of ``grid`` lie inside a closed surface. A batch gives one channel for each mesh."""
    masks = map_meshes(lambda surface: _inside(surface, grid), mesh)
    return grid.with_data(masks.reshape(-1, *grid.shape).squeeze(0))


@full_precision()
def soft_mask(mesh: AnyMesh, grid: Volume, width: float | None = None) -> Volume:
    """:func:`surface_to_mask` with a soft edge, which is differentiable in the vertices.

    The occupancy is a smooth step of the signed distance: 1/2 on the surface, and exactly 1 and 0 from ``width`` mm
    inside and outside it. The width is the grid's largest spacing by default.
    """
    if width is not None and not width > 0:
        raise InputError(f"the width must be positive, got {width}")
    masks = map_meshes(lambda surface: _occupancy(surface, grid, width or float(grid.spacing.max())), mesh)
    return grid.with_data(masks.reshape(-1, *grid.shape).squeeze(0))


def _occupancy(surface: Surface, grid: Volume, width: float) -> Tensor:
    surface = surface.to(torch.promote_types(surface.vertices.dtype, torch.float32))
    # With a border, a surface that passes just outside the grid is seen too.
    reach = (width * grid.affine.inverse()[:3, :3].norm(dim=1) - 1e-3).ceil().clamp_min(1).long().tolist()
    border = max(reach)
    wider = grid.with_data(torch.zeros(grid.shape, dtype=torch.bool, device=surface.vertices.device)).padded(border)
    occupancy = wider.with_data(_inside(surface, wider).to(surface.vertices.dtype))
    box = occupancy.around(surface.vertices, width + float(grid.spacing.max()))
    bands = [
        torch.ones(size, size).to(box.data).triu(-far).tril(far) for size, far in zip(box.shape, reach, strict=True)
    ]
    voxels = (filter_axes(torch.stack([box.data, 1 - box.data]), bands).amin(0) > 0).nonzero()
    points = transform_points(box.affine.to(surface.vertices), voxels.to(surface.vertices))
    closest, normals = closest_points(points, surface)
    away, side = points - closest, 1 - 2 * box.data[voxels.unbind(1)]
    lengths = away.detach().norm(dim=1, keepdim=True)
    outward = torch.where(lengths > 1e-3 * width, away.detach() * side[:, None] / lengths, normals)
    depths = (-(away * outward).sum(1) / width).clamp(-1, 1)
    box.data.index_put_(voxels.unbind(1), 0.5 + depths * (3 - depths.square()) / 4)
    return occupancy.data[(slice(border, -border),) * 3]


def _inside(surface: Surface, grid: Volume) -> Tensor:
    """Count signed crossings along the last axis: the winding number. A part folded inside out is outside."""
    mask = grid.with_data(torch.zeros_like(grid.channels[0], dtype=torch.bool, device=surface.vertices.device))
    box = mask.in_memory_order().around(surface.vertices, 0.0)
    vertices = surface.vertices.detach().double()
    vertices = transform_points(box.affine.inverse().to(vertices), vertices) + vertices.new_tensor(_NUDGE)
    # The faces come last, as long rows are what a CPU is fast at.
    corners = columns(vertices.mT, surface.topology.corners).view(3, 3, -1)
    face, column = _covered_columns(corners[:2], box.shape)
    signs, depth = _crossings(columns(corners, face), column)

    crossings = torch.zeros((*box.shape[:2], box.shape[2] + 1), dtype=torch.int8, device=vertices.device)
    crossings.index_put_((*column, depth.ceil().clamp(0, box.shape[2]).long()), signs, accumulate=True)
    entering = -Surface(vertices, surface.topology).volume().sign().to(torch.int8)
    box.data.copy_(crossings.cumsum_(2).mul_(entering)[..., :-1] > 0)
    return mask.data


def winding_numbers(points: Tensor, surface: Surface) -> Tensor:
    """``(N,)`` how often a closed surface winds around each of ``(N, 3)`` points: its signed crossings above it."""
    points, corners = points.double().mT, columns(surface.vertices.double().mT, surface.topology.corners).view(3, 3, -1)
    (x, y), (low, high) = points[:2, :, None], corners.aminmax(dim=1)
    point, face = ((x >= low[0]) & (x <= high[0]) & (y >= low[1]) & (y <= high[1])).nonzero().unbind(1)
    signs, depth = _crossings(columns(corners, face), points[:2, point] + points.new_tensor(_NUDGE)[:2, None])
    return signs.new_zeros(points.shape[1]).index_add(0, point, signs * (depth > points[2, point]))


def _crossings(triangles: Tensor, lines: Tensor) -> tuple[Tensor, Tensor]:
    """Whether ``(xy, N)`` lines leave (1), enter (-1) or miss their ``(xyz, 3, N)`` faces, and at which z."""
    x, y = triangles[:2] - lines[:, None]
    areas = x.roll(-1, 0) * y.roll(1, 0) - y.roll(-1, 0) * x.roll(1, 0)
    signs = (areas.amin(0) > 0).to(torch.int8) - (areas.amax(0) < 0).to(torch.int8)
    return signs, ((areas * triangles[2]).sum(0) / areas.sum(0)).nan_to_num_()


def _covered_columns(triangles: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Every ``(N,)`` face and ``(2, N)`` column of voxels in its bounding box, of ``(xy, 3, F)`` triangles."""
    low = triangles.amin(1).ceil().clamp_min(0).long()
    high = triangles.amax(1).floor().minimum(triangles.new_tensor(shape[:2])[:, None] - 1).long()
    size = (high - low + 1).clamp_min(0)
    counts = size[0] * size[1]
    face = torch.repeat_interleave(counts)
    x, y, width, first = columns(torch.stack([*low, size[1], counts.cumsum(0) - counts]), face)
    within = torch.arange(len(face), device=face.device) - first
    return face, torch.stack([x + within // width, y + within % width])
