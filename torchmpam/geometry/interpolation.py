"""Trilinear interpolation by reading each point's eight voxels.

Unlike ``grid_sample``, it takes voxels of any dtype without converting them all. For many points it is also faster on a
CPU.
"""

from itertools import product

import torch
from torch import Tensor

_CPU_POINTS = 2**15  # At a time, so that the work stays in the cache.


class Trilinear:
    """For ``(C, X, Y, Z)`` voxels, which may be a view of others. Beyond them, the outermost repeat."""

    def __init__(self, voxels: Tensor) -> None:
        self.voxels, shape, self.strides = voxels, voxels.shape[1:], voxels.stride()[1:]
        steps = [(0, stride * (size > 1)) for size, stride in zip(shape, self.strides, strict=True)]
        corners = torch.tensor([sum(corner) for corner in product(*steps)])[:, None, None]
        self.span = 1 + sum((size - 1) * stride for size, stride in zip(voxels.shape, voxels.stride(), strict=True))
        corners = corners + voxels.stride(0) * torch.arange(len(voxels))[:, None]
        self.corners = corners.to(voxels.device, torch.int32 if self.span < 2**31 else torch.int64, non_blocking=True)
        self.last = (torch.tensor(shape)[:, None] - 1).to(voxels.device, non_blocking=True)

    def __call__(self, places: Tensor) -> Tensor:
        """``(C, N)`` values at ``(3, N)`` places in voxels; differentiable in the places."""
        parts = places.split(_CPU_POINTS, 1) if places.is_cpu else [places]
        return torch.cat([self._at(part) for part in parts], 1) if len(parts) > 1 else self._at(places)

    def _at(self, places: Tensor) -> Tensor:
        last = self.last.to(places.dtype)
        places = places.nan_to_num().clamp_min(0).minimum(last)
        cells = places.detach().floor().clamp_max_((last - 1).clamp_min(0))
        (x, y, z), (first, second, third) = cells.to(self.corners.dtype), self.strides
        index = (x * first).add_(y, alpha=second).add_(z, alpha=third) + self.corners
        values = self.voxels.as_strided([self.span], [1]).index_select(0, index.flatten()).view_as(index)
        values = values.to(places.dtype)
        for share in places - cells:
            below, above = values.chunk(2)
            values = below.lerp(above, share)
        return values[0]
