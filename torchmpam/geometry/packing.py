"""Normalised intensities and masks at a byte a voxel, so that many training cases fit in memory."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.volume import Volume, VolumeBatch

STEPS = 63
"""Between 0 and 1. Over a CT window of 500 HU, each is 2 HU."""


def packed(values: Tensor) -> Tensor:
    """Values from -2 to 2, as whole :data:`STEPS`."""
    return (values * STEPS).round_().to(torch.int8)


class Packed(Volume):
    """A volume that is kept :func:`packed`. It is sampled as it is, and unpacked whenever its voxels are asked for."""

    def __init__(self, steps: Tensor, affine: Tensor) -> None:
        self.steps = steps
        object.__setattr__(self, "affine", affine)

    @classmethod
    def of(cls, volume: Volume) -> Packed:
        return cls(packed(volume.data), volume.affine)

    @property
    def data(self) -> Tensor:
        return self.steps / STEPS

    def to(self, *args: Any, **kwargs: Any) -> Packed:
        return Packed(self.steps.to(*args, **kwargs), self.affine)

    def sample(self, points: Tensor, mode: str = "bilinear", padding: str = "border") -> Tensor:
        if (mode, padding) != ("bilinear", "border"):
            return super().sample(points, mode, padding)
        return PackedBatch([self]).sample(points[None])[0]

    @cached_property
    def cells(self) -> _Cells:
        return _Cells.of(self.steps if self.steps.ndim == 4 else self.steps[None], self.affine)


class PackedBatch(VolumeBatch):
    """Is sampled in one pass."""

    volumes: Sequence[Packed]

    def sample(self, points: Tensor) -> Tensor:
        values = _Cells.joined([volume.cells for volume in self.volumes])(points) / STEPS
        return values.reshape(points.shape[:-1] + self.volumes[0].steps.shape[:-3])


class _Cells(NamedTuple):
    """Interpolates B volumes, on any grids, by reading each point's eight voxels. Beyond one, its outermost repeat."""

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
    def of(cls, voxels: Tensor, affine: Tensor) -> _Cells:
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
    def joined(cls, parts: Sequence[_Cells]) -> _Cells:
        voxels, *tensors = zip(*parts, strict=True)
        return cls([each for own in voxels for each in own], *map(torch.cat, tensors))

    def __call__(self, points: Tensor) -> Tensor:
        """``(B, N, C)`` values at ``(B, ..., 3)`` world points."""
        matrices, rows = self.to_voxels.to(points.dtype), points.movedim(-1, 1).reshape(len(points), 3, -1)
        places = torch.baddbmm(matrices[..., 3:], matrices[..., :3], rows)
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
        return values[:, 0].mT
