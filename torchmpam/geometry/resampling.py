"""Smoothing and resampling of volumes. Each axis is one matrix product, which is fast on any device."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.transforms import homogeneous, transform_points
from torchmpam.geometry.volume import Volume

_CPU_SLAB, _GPU_SLAB = 2**20, 2**26  # In voxels.
_CPU_BLOCK_ROWS = 24


def gaussian_matrix(positions: Tensor, size: int, sigma: float | Tensor) -> Tensor:
    """``(N, size)`` weights exp(-(position - index)² / 2σ²), cut to zero where they are negligible."""
    distance = (positions[:, None] - torch.arange(size, dtype=positions.dtype, device=positions.device)) / sigma
    return (-distance.square() / 2).clamp_min(-30).exp().masked_fill(distance.abs() > 4.5, 0)


def filter_axes(data: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each of the last three axes of ``data`` by its ``(new size, old size)`` matrix."""
    return _filter_first(matrices[1] @ (data @ matrices[2].mT), matrices[0])


def blurred(volume: Volume, width: float | Tensor) -> Volume:
    """A Gaussian blur of σ ``width`` mm, which may be ``(C,)``, one for each channel. An even volume stays as it is."""
    widths = torch.as_tensor(width, dtype=volume.data.dtype, device=volume.data.device)
    matrices = []
    for size, spacing in zip(volume.shape, volume.spacing.tolist(), strict=True):
        weights = gaussian_matrix(torch.arange(size).to(widths), size, widths[..., None, None] / spacing)
        matrices.append(weights / weights.sum(-1, keepdim=True))
    return volume.with_data(filter_axes(volume.data, [matrices[0], *(each[..., None, :, :] for each in matrices[1:])]))


def _filter_first(data: Tensor, matrix: Tensor) -> Tensor:
    return (matrix @ data.flatten(-2)).unflatten(-1, data.shape[-2:])


def _banded(matrix: Tensor, axis: int, like: Tensor) -> Callable[[Tensor], Tensor]:
    """Multiplies one of the last three axes by a banded matrix. Blocks of its rows spare a CPU most of the work."""
    if torch.equal(matrix, torch.eye(len(matrix), dtype=matrix.dtype)):
        return lambda data: data
    blocks = []
    for rows in matrix.split(_CPU_BLOCK_ROWS if like.is_cpu else len(matrix)):
        used = rows.any(0).nonzero()[:, 0].tolist()
        blocks.append((rows[:, used[0] : used[-1] + 1].contiguous().to(like, non_blocking=True), used[0]))
    product = {-3: _filter_first, -2: lambda data, block: block @ data, -1: F.linear}[axis]
    return lambda data: torch.cat([product(data.narrow(axis, at, rows.shape[1]), rows) for rows, at in blocks], axis)


def downsample(volume: Volume, spacing: float, convert: Callable[[Tensor], Tensor] = Tensor.float) -> Volume:
    """Blur a volume to a resolution of ``spacing`` mm, and keep only the voxels that this needs.

    Axes that are as coarse already stay as they are. The new grid shares the old one's centre, so the result does not
    depend on the order or the direction of the array's axes.

    Args:
        volume: Voxels of any dtype.
        spacing: The resolution wanted.
        convert: Turns voxels into floats. It gets a slab at a time, so a large scan is never copied whole.
    """
    volume = volume.in_memory_order()
    like = convert(volume.data[..., :1, :1, :1])
    steps = (spacing / volume.spacing).clamp_min(1)
    matrices, origin = [], []
    for size, step in zip(volume.shape, steps.tolist(), strict=True):
        count = max(1, round(size / step + 1e-3))
        positions = (torch.arange(count, dtype=torch.float64) - (count - 1) / 2) * step + (size - 1) / 2
        origin.append(positions[0])
        # The voxels are taken to have a blur of half their spacing already, and the result has the same.
        sigma = 0.5 * (step**2 - 1) ** 0.5
        weights = gaussian_matrix(positions, size, sigma) if sigma > 0.5 else _linear(positions, size)
        matrices.append(weights / weights.sum(1, keepdim=True))
    # Filled in place: results kept between the slabs' buffers would fragment the heap to several times its size.
    planes = like.new_empty(*volume.data.shape[:-2], len(matrices[1]), len(matrices[2]))
    first, second, third = (_banded(matrix, axis, like) for axis, matrix in enumerate(matrices, -3))
    count = max(1, (_CPU_SLAB if like.is_cpu else _GPU_SLAB) // (volume.shape[1] * volume.shape[2]))
    for start in range(0, volume.shape[0], count):
        slab = ..., slice(start, start + count), slice(None), slice(None)
        planes[slab] = third(second(convert(volume.data[slab])))
    affine = volume.affine @ homogeneous(steps.diag(), torch.stack(origin))
    return Volume(first(planes), affine)


def resample_parallel(volume: Volume, grid: Volume) -> Volume:
    """Interpolate a volume on a grid whose axes are parallel to its own. Beyond it, its outermost voxels repeat."""
    matrices, to_voxels = [], volume.affine.inverse() @ grid.affine
    for axis, (size, count) in enumerate(zip(volume.shape, grid.shape, strict=True)):
        positions = to_voxels[axis, axis] * torch.arange(count, dtype=torch.float64) + to_voxels[axis, 3]
        matrices.append(_linear(positions.clamp(0, size - 1), size).to(volume.data, non_blocking=True))
    return grid.with_data(filter_axes(volume.data, matrices))


def _linear(positions: Tensor, size: int) -> Tensor:
    return (1 - (positions[:, None] - torch.arange(size)).abs()).clamp_min(0)


def resample_mask(mask: Volume, grid: Volume) -> Volume:
    """Place a mask or a label map on another volume's grid, by world coordinates and nearest neighbours."""
    if mask.same_grid(grid):
        return grid.with_data(mask.data)
    placed = grid.with_data(mask.data.new_zeros(grid.shape))
    if mask.data.any():
        organ = mask.trimmed().to(torch.float32)
        box = placed.around(organ.corners, float(organ.spacing.max()))
        indices = torch.cartesian_prod(*(torch.arange(size) for size in (1, *box.shape[1:]))).double()
        first_plane = transform_points(box.affine, indices)
        for index, plane in enumerate(box.data):
            points = (first_plane + index * box.affine[:3, 0]).to(organ.data)
            plane.copy_(organ.sample(points, "nearest", "zeros").view_as(plane))
    return placed
