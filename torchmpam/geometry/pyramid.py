"""A scan at several resolutions in one buffer, from which many voxels are read far faster than by interpolation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from torchmpam.geometry.packing import STEPS, packed
from torchmpam.geometry.transforms import homogeneous, transform_points
from torchmpam.geometry.volume import Volume


@dataclass(frozen=True)
class Pyramid:
    """L levels whose axes are parallel. A *place* is a position in the finest level's voxels, coordinates first."""

    values: Tensor
    """``(C, M)`` the voxels of each level in turn."""
    grids: Sequence[Volume]
    """Each level's grid, finest first, without its voxels."""
    to_places: Tensor
    """``(4, 4)`` from RAS mm."""
    steps: Tensor
    """``(3, 3)`` the mm from one place to the next, along each axis."""
    scaling: Tensor
    """``(3, 3, 1, L, 1)`` the factors and shifts from a place to each level's voxels, and the last of those."""
    strides: Tensor
    """``(3, L, 1)`` of each level's first two axes, and where the level begins."""

    @classmethod
    def of(cls, levels: Sequence[Volume]) -> Pyramid:
        """The result does not depend on the order or the direction of the levels' axes."""
        levels = [level.in_world_order() for level in levels]
        values = torch.cat([level.channels.flatten(1) for level in levels], 1)
        maps = torch.stack([level.affine.inverse() @ levels[0].affine for level in levels])
        shapes = torch.tensor([level.shape for level in levels])
        scaling = torch.stack([maps.diagonal(dim1=1, dim2=2)[:, :3], maps[:, :3, 3] + 0.5, shapes - 0.5]).mT
        sizes = shapes.prod(1)
        strides = torch.stack([shapes[:, 1:].prod(1), shapes[:, 2], sizes.cumsum(0) - sizes]).int()
        return cls(
            values,
            [level.with_data(values.new_zeros(()).expand(level.shape)) for level in levels],
            levels[0].affine.inverse().to(values),
            levels[0].affine[:3, :3].mT.to(values),
            scaling[:, :, None, :, None].to(values),
            strides[..., None].to(values.device),
        )

    def to(self, device: torch.device | str) -> Pyramid:
        grids = [grid.with_data(self.to_places.new_zeros((), device=device).expand(grid.shape)) for grid in self.grids]
        tensors = {name: each.to(device) for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, grids=grids, **tensors)

    def packed(self) -> Pyramid:
        """In a quarter of the memory."""
        return replace(self, values=packed(self.values))

    def places(self, points: Tensor) -> Tensor:
        """``(3, N)`` of ``(N, 3)`` points in RAS mm."""
        return transform_points(self.to_places, points).mT

    def snapped(self, points: Tensor) -> Tensor:
        """The centres of the finest voxels that hold ``(..., 3)`` points: on thick slices, nothing lies between."""
        places = transform_points(self.to_places, points)
        return points + (places.round() - places) @ self.steps

    def indices(self, places: Tensor) -> Tensor:
        """``(N, L, P)`` the voxel nearest to each of ``(3, N, L, P)`` places, of the first L levels."""
        (x, y, z), (first, second, start) = self._voxels(places), self.strides[:, : places.shape[2]]
        return z.addcmul_(x, first).addcmul_(y, second).add_(start)

    def indexer(self, offsets: Tensor) -> Callable[[Tensor], Tensor]:
        """From ``(N, 3)`` of the finest voxels to the :meth:`indices` of the same ``(3, L, P)`` offsets from each.

        Each axis adds its own part to an index, so the parts are looked up in three small tables.
        """
        line = torch.arange(max(self.grids[0].shape), dtype=offsets.dtype, device=offsets.device)
        (x, y, z), (first, second, start) = self._voxels(offsets[:, None] + line[:, None, None]), self.strides
        tables = x * first, y * second, z + start
        return lambda voxels: reduce(Tensor.add_, map(torch.index_select, tables, (0, 0, 0), voxels.mT, strict=True))

    def _voxels(self, places: Tensor) -> Tensor:
        factors, shifts, last = self.scaling[..., : places.shape[2], :]
        return (places.detach() * factors).add_(shifts).clamp_min_(0).clamp_max_(last).int()

    def read(self, indices: Tensor) -> Tensor:
        """``(..., C)`` values; differentiable in the voxels."""
        channels = [channel.index_select(0, indices.flatten()).view_as(indices) for channel in self.values]
        values = torch.stack(channels, -1) if len(channels) > 1 else channels[0][..., None]
        return values if values.is_floating_point() else values.to(self.to_places.dtype).div_(STEPS)

    def lattice(self, points: Tensor, margin: float, spacing: float) -> Volume:
        """A grid of finest voxels about ``spacing`` mm apart, within ``margin`` mm of the box of some points."""
        box = self.grids[0].around(points, margin)
        steps, size = (spacing / box.spacing).round().clamp_min(1), torch.tensor(box.shape)
        start = (size - 1) % steps // 2
        x, y, z = (slice(int(first), None, int(step)) for first, step in zip(start, steps, strict=True))
        return Volume(box.data[x, y, z], box.affine @ homogeneous(steps.diag(), start))
