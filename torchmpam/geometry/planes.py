"""Trilinear interpolation at many points on a CPU, which has vector instructions for ``grid_sample`` only in 2D."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_ROWS = 2**16  # Among so many, float32 places a point to 0.005 of a voxel.


class Planes(NamedTuple):
    """A volume's planes, laid end to end as one picture. Beyond the volume, its outermost voxels repeat."""

    picture: Tensor
    """``(C, 2, (X - 1) Y, Z)`` a view of all planes but the last, and of all but the first."""
    to_places: Tensor
    """``(3, 4)`` from RAS mm to the plane's number, and to ``grid_sample``'s coordinates in the first plane."""
    planes: int
    """X - 1"""

    @staticmethod
    def suit(voxels: Tensor) -> bool:
        _, x, y, z = voxels.shape
        return voxels.is_cpu and voxels.is_contiguous() and min(x, y, z) > 1 and x * y <= _MOST_ROWS

    @classmethod
    def of(cls, voxels: Tensor, affine: Tensor) -> Planes:
        """Of ``(C, X, Y, Z)`` voxels that :meth:`suit`."""
        channels, x, y, z = voxels.shape
        rows = (x - 1) * y
        scaling = affine.new_tensor([[1, 0, 0, 0], [0, 0, 2 / (z - 1), -1], [0, 2 / (rows - 1), 0, -1]])
        picture = voxels.as_strided((channels, 2, rows, z), (x * y * z, y * z, z, 1))
        return cls(picture, (scaling @ affine.inverse()).to(voxels.dtype), x - 1)

    def __call__(self, points: Tensor) -> Tensor:
        """``(N, C)`` values at ``(..., 3)`` world points; differentiable in those."""
        channels, _, rows, _ = self.picture.shape
        places = torch.addmm(self.to_places[:, 3:], self.to_places[:, :3], points.movedim(-1, 0).reshape(3, -1))
        depths, row, height = places[0].clone().clamp_(0, self.planes), 2 / (rows - 1), rows // self.planes
        first = depths.detach().floor().clamp_max_(self.planes - 1)
        places[2].clamp_(-1, (height - 1) * row - 1).add_(first, alpha=height * row)
        grid = places[1:].mT.expand(channels, 1, -1, 2)
        below, above = F.grid_sample(self.picture, grid, padding_mode="border", align_corners=True)[:, :, 0].unbind(1)
        return below.lerp(above, depths - first).mT
