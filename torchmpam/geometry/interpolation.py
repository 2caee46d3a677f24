"""Trilinear interpolation by reading each point's eight voxels.

Unlike ``grid_sample``, it takes voxels in half precision without converting them all. For many points it is also faster
on a CPU.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

_CPU_POINTS = 2**15  # At a time, so that the work stays in the cache.


class Trilinear(NamedTuple):
    """For B volumes, on any grids. Beyond one, its outermost voxels repeat."""

    voxels: Sequence[Tensor]
    """The ``(M,)`` stretch of memory that each lies in."""
    to_voxels: Tensor
    """``(B, 3, 4)`` from RAS mm."""
    last: Tensor
    """``(B, 3, 1)`` the last voxel along each axis."""
    strides: Tensor
    """``(B, 3, 1)``"""
    corners: Tensor
    """``(B, 8, C, 1)`` the steps in memory from a cell's first voxel to each of its own, in each channel."""

    @classmethod
    def of(cls, voxels: Tensor, affine: Tensor) -> Trilinear:
        """Of one volume's ``(C, X, Y, Z)`` voxels, which may be a view of others."""
        last, strides = torch.tensor(voxels.shape) - 1, torch.tensor(voxels.stride())
        corners = torch.tensor(list(product((0, 1), repeat=3))) @ (strides * last.sign())[1:]
        corners, span = corners[:, None] + strides[0] * torch.arange(len(voxels)), int(last @ strides) + 1
        whole = (
            each[..., None].to(torch.int32 if span < 2**31 else torch.int64)
            for each in (last[1:], strides[1:], corners)
        )
        tensors = (each[None].to(voxels.device, non_blocking=True) for each in (affine.inverse()[:3], *whole))
        return cls([voxels.as_strided([span], [1])], *tensors)

    @classmethod
    def joined(cls, parts: Sequence[Trilinear]) -> Trilinear:
        voxels, *tensors = zip(*parts, strict=True)
        return cls([each for own in voxels for each in own], *map(torch.cat, tensors))

    def __call__(self, points: Tensor) -> Tensor:
        """``(B, N, C)`` values at ``(B, ..., 3)`` world points; differentiable in those."""
        matrices, rows = self.to_voxels.to(points.dtype), points.movedim(-1, 1).reshape(len(points), 3, -1)
        places = torch.baddbmm(matrices[..., 3:], matrices[..., :3], rows)
        parts = places.split(max(1, _CPU_POINTS // len(points)), -1) if places.is_cpu else [places]
        return (torch.cat(list(map(self._at, parts)), -1) if len(parts) > 1 else self._at(places)).mT

    def _at(self, places: Tensor) -> Tensor:
        last = self.last.to(places.dtype)
        places = places.nan_to_num().clamp_min(0).minimum(last)
        cells = places.detach().floor().clamp_max_((last - 1).clamp_min_(0))
        x, y, z = cells.to(self.strides.dtype).mul_(self.strides).unbind(1)
        index = x.add_(y).add_(z)[:, None, None] + self.corners
        values = torch.stack([own.index_select(0, at) for own, at in zip(self.voxels, index.flatten(1), strict=True)])
        values = values.view_as(index).to(places.dtype)
        for share in (places - cells)[:, :, None, None].unbind(1):
            below, above = values.chunk(2, 1)
            values = below.lerp(above, share)
        return values[:, 0]
