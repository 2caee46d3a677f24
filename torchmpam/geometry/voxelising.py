"""From a surface to a mask."""

import torch
from torch import Tensor

from torchmpam.geometry.surface import AnyMesh, Surface, map_meshes
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import Volume

# Moves the surface by far less than a voxel, so that no line of voxels passes exactly through an edge or a vertex.
_NUDGE = (2**0.5 * 1e-7, 3**0.5 * 1e-7, 0.0)


def surface_to_mask(mesh: AnyMesh, grid: Volume) -> Volume:
    """Which voxel centres of ``grid`` lie inside a closed surface. A batch gives one channel for each mesh."""
    masks = map_meshes(lambda surface: _inside(surface, grid), mesh)
    return grid.with_data(masks.reshape(-1, *grid.shape).squeeze(0))


def _inside(surface: Surface, grid: Volume) -> Tensor:
    """Count signed crossings along the last axis: the winding number. A part folded inside out is outside."""
    mask = grid.with_data(torch.zeros_like(grid.channels[0], dtype=torch.bool, device=surface.vertices.device))
    box = mask.around(surface.vertices, 0.0)
    vertices = surface.vertices.detach().double()
    vertices = transform_points(box.affine.inverse().to(vertices), vertices) + vertices.new_tensor(_NUDGE)
    triangles = vertices[surface.faces]
    face, column = _covered_columns(triangles[..., :2], box.shape)

    relative = triangles[face, :, :2] - column[:, None]
    after, before = relative.roll(-1, 1), relative.roll(1, 1)
    areas = after[..., 0] * before[..., 1] - after[..., 1] * before[..., 0]
    hit = (areas > 0).all(1) | (areas < 0).all(1)
    face, column, areas = face[hit], column[hit], areas[hit]
    depth = (areas * triangles[face, :, 2]).sum(1) / areas.sum(1)

    crossings = torch.zeros((*box.shape[:2], box.shape[2] + 1), dtype=torch.int8, device=vertices.device)
    first_voxel = depth.ceil().clamp(0, box.shape[2]).long()
    crossings.index_put_((*column.unbind(1), first_voxel), areas[:, 0].sign().to(torch.int8), accumulate=True)
    entering = -Surface(vertices, surface.topology).volume().sign().to(torch.int8)
    box.data.copy_(crossings.cumsum(2, dtype=torch.int8)[..., :-1] * entering > 0)
    return mask.data


def _covered_columns(triangles: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Every ``(N,)`` face and ``(N, 2)`` column of voxels such that the column is in the face's bounding box."""
    low = triangles.amin(1).ceil().clamp_min(0).long()
    high = triangles.amax(1).floor().minimum(triangles.new_tensor(shape[:2]) - 1).long()
    size = (high - low + 1).clamp_min(0)
    counts = size.prod(1)
    face = torch.repeat_interleave(counts)
    within = torch.arange(len(face), device=face.device) - (counts.cumsum(0) - counts)[face]
    return face, low[face] + torch.stack([within // size[face, 1], within % size[face, 1]], 1)
