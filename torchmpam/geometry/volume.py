"""Voxels that know where they are."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.planes import Planes
from torchmpam.geometry.transforms import homogeneous, transform_points

_MANY_POINTS = 2000  # From here on, interpolating in planes repays its further operations.


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan, a mask or a feature map.

    Args:
        data: ``(X, Y, Z)`` voxels, or ``(C, X, Y, Z)`` with channels.
        affine: ``(4, 4)`` invertible map from voxel indices to RAS+ mm. It is kept on the CPU in float64, so that
            planning a crop never waits for a GPU.
    """

    data: Tensor
    affine: Tensor

    def __post_init__(self) -> None:
        self._take(self.data)
        object.__setattr__(self, "affine", torch.as_tensor(self.affine, dtype=torch.float64, device="cpu"))
        if self.affine.shape != (4, 4):
            raise InputError(f"the affine must be (4, 4), got shape {tuple(self.affine.shape)}")
        if not (self.affine.isfinite().all() and self.voxel_volume > 1e-6 * self.spacing.prod()):
            raise InputError(f"the affine must be invertible, got the singular {self.affine[:3].tolist()}")

    def _take(self, data: Tensor) -> None:
        object.__setattr__(self, "data", torch.as_tensor(data))
        if self.data.ndim not in (3, 4) or not self.data.numel():
            raise InputError(f"voxels must be (X, Y, Z) or (C, X, Y, Z), got shape {tuple(self.data.shape)}")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.data.numpy(force=True), dtype=dtype, copy=copy)

    @property
    def shape(self) -> tuple[int, ...]:
        """The grid's size, without channels."""
        return tuple(self.data.shape[-3:])

    @property
    def channels(self) -> Tensor:
        """The voxels as ``(C, X, Y, Z)``."""
        return self.data if self.data.ndim == 4 else self.data[None]

    @property
    def spacing(self) -> Tensor:
        """``(3,)`` mm between voxels along each array axis."""
        return self.affine[:3, :3].norm(dim=0)

    @property
    def voxel_volume(self) -> float:
        """One voxel, in mm³."""
        return float(torch.linalg.det(self.affine[:3, :3]).abs())

    @property
    def corners(self) -> Tensor:
        """``(8, 3)`` world positions of the outermost voxels."""
        return transform_points(self.affine, _box_corners(torch.zeros(3), torch.tensor(self.shape) - 1.0))

    @cached_property
    def _world_to_grid(self) -> Tensor:
        """To ``grid_sample``'s coordinates, which run over [-1, 1] with the last array axis first."""
        size = torch.tensor(self.shape, dtype=torch.float64)
        matrix = homogeneous(torch.diag(2 / size), 1 / size - 1) @ self.affine.inverse()
        return matrix[[2, 1, 0]].to(self.data.device, non_blocking=True)

    @cached_property
    def _planes(self) -> Planes | None:
        return Planes.of(self.channels, self.affine) if Planes.suit(self.channels) else None

    def millilitres(self) -> float:
        """The volume of a mask's non-zero voxels."""
        return int(self.data.count_nonzero()) * self.voxel_volume / 1000

    def with_data(self, data: Tensor) -> Volume:
        """Other voxels on the same grid."""
        volume = object.__new__(Volume)  # Checking the affine again would cost more than most work on a patch.
        object.__setattr__(volume, "affine", self.affine)
        volume._take(data)
        return volume

    def to(self, *args: Any, **kwargs: Any) -> Volume:
        """Move or cast the voxels, as ``Tensor.to`` does."""
        return self.with_data(self.data.to(*args, **kwargs))

    def same_grid(self, other: Volume) -> bool:
        """Whether the two have the same voxel positions, to a hundredth of a voxel."""
        return self.shape == other.shape and bool((self.corners - other.corners).abs().max() < self.spacing.min() / 100)

    def points(self) -> Tensor:
        """``(X, Y, Z, 3)`` world position of every voxel."""
        dtype = torch.promote_types(self.data.dtype, torch.float32)
        axes = [torch.arange(size, dtype=dtype, device=self.data.device) for size in self.shape]
        return transform_points(self.affine.to(axes[0]), torch.stack(torch.meshgrid(axes, indexing="ij"), -1))

    def contains(self, points: Tensor) -> Tensor:
        """``(...,)`` whether each of ``(..., 3)`` world points is in the field of view."""
        return (_mapped(self._world_to_grid, points).abs().amax(0) <= 1).view(points.shape[:-1])

    def sample(self, points: Tensor, mode: str = "bilinear", padding: str = "border") -> Tensor:
        """Interpolate at ``(..., 3)`` world points; differentiable in the voxels and the points.

        Returns:
            ``(...,)`` values in the points' dtype, or ``(..., C)`` if the volume has channels.
        """
        is_fixed = points.dtype == self.data.dtype and not self.data.requires_grad
        if (
            (mode, padding) == ("bilinear", "border")
            and is_fixed
            and points.numel() > 3 * _MANY_POINTS
            and self._planes
        ):
            values = self._planes(points)
        else:
            grid = _mapped(self._world_to_grid, points).mT[None, None, None]
            values = _interpolated(self.channels[None].to(points.dtype), grid, mode, padding).movedim(1, -1)
        return values.reshape(points.shape[:-1] + self.data.shape[:-3])

    def sample_each(self, points: Tensor) -> Tensor:
        """``(C, ...)`` each channel, interpolated at its own of ``(C, ..., 3)`` world points."""
        grid = _mapped(self._world_to_grid, points).mT.view(len(points), 1, 1, -1, 3)
        values = _interpolated(self.channels[:, None].to(points.dtype), grid, "bilinear", "border")
        return values.view(points.shape[:-1])

    def in_memory_order(self) -> Volume:
        """A view whose last axis is the contiguous one; in most files it is the first."""
        first, _, last = self.data.stride()[-3:]
        return Volume(self.data.transpose(-1, -3), self.affine[:, [2, 1, 0, 3]]) if first < last else self

    def in_world_order(self) -> Volume:
        """The same voxels in the same places, with the axes that run closest to R, A and S."""
        cosines = self.affine[:3, :3] / self.spacing
        order = list(max(itertools.permutations(range(3)), key=lambda order: cosines[range(3), order].abs().sum()))
        data, affine = self.data.movedim([axis - 3 for axis in order], [-3, -2, -1]), self.affine[:, [*order, 3]]
        flips = [axis for axis in range(3) if affine[axis, axis] < 0]
        for axis in flips:
            affine[:, 3] += affine[:, axis] * (data.shape[axis - 3] - 1)
            affine[:, axis] *= -1
        return Volume(data.flip([axis - 3 for axis in flips]) if flips else data, affine)

    def crop(self, start: Sequence[int], stop: Sequence[int]) -> Volume:
        """A view of the voxels from ``start`` up to ``stop``."""
        shift = homogeneous(torch.eye(3, dtype=torch.float64), torch.tensor(start, dtype=torch.float64))
        x, y, z = map(slice, start, stop, strict=True)
        return Volume(self.data[..., x, y, z], self.affine @ shift)

    def around(self, points: Tensor, margin: float) -> Volume:
        """A view, never empty, of the voxels within ``margin`` mm of the bounding box of ``(..., 3)`` world points."""
        inverse = self.affine.inverse()
        voxels = transform_points(inverse, points.detach().reshape(-1, 3).to("cpu", torch.float64))
        reach, last = margin * inverse[:3, :3].norm(dim=1), torch.tensor(self.shape) - 1
        start = (voxels.amin(0) - reach).floor().clamp_min(0).minimum(last)
        stop = (voxels.amax(0) + reach).ceil().clamp_min(0).minimum(last) + 1
        return self.crop(start.long().tolist(), stop.long().tolist())

    def trimmed(self) -> Volume:
        """A view of the smallest box that holds every non-zero voxel of a mask that has some."""
        mask = self.data.bool().view(torch.uint8)
        plane = mask.amax(0)
        used = [line.nonzero()[:, 0] for line in (mask.amax((1, 2)), plane.amax(1), plane.amax(0))]
        return self.crop([int(line[0]) for line in used], [int(line[-1]) + 1 for line in used])

    def padded(self, voxels: int) -> Volume:
        """The volume inside a border of zeros."""
        shift = homogeneous(torch.eye(3, dtype=torch.float64), torch.full((3,), -voxels, dtype=torch.float64))
        return Volume(F.pad(self.data, [voxels] * 6), self.affine @ shift)


@dataclass(frozen=True)
class VolumeBatch:
    """Volumes on any grids, which are sampled at ``(B, ..., 3)`` points: each at its own."""

    volumes: Sequence[Volume]

    def contains(self, points: Tensor) -> Tensor:
        return torch.stack([volume.contains(own) for volume, own in zip(self.volumes, points, strict=True)])

    def sample(self, points: Tensor) -> Tensor:
        return torch.stack([volume.sample(own) for volume, own in zip(self.volumes, points, strict=True)])

    def map(self, function: Callable[[Volume], Volume]) -> VolumeBatch:
        return VolumeBatch([function(volume) for volume in self.volumes])


type Field = Volume | VolumeBatch


def stacked_levels(pyramids: Sequence[Sequence[Volume]]) -> list[VolumeBatch]:
    """One pyramid of batches, from a pyramid for each scan."""
    return [VolumeBatch(level) for level in zip(*pyramids, strict=True)]


def label_type(highest: int) -> torch.dtype:
    """That of a label map with values up to ``highest``."""
    return torch.uint8 if highest < 256 else torch.int32


def _mapped(matrix: Tensor, points: Tensor) -> Tensor:
    """``(3, N)`` of ``(..., 3)`` points, as a CPU is several times faster along long rows than across short ones."""
    matrix = matrix.to(points.dtype)
    return torch.addmm(matrix[:, 3:], matrix[:, :3], points.movedim(-1, 0).reshape(3, -1))


def _interpolated(voxels: Tensor, grid: Tensor, mode: str, padding: str) -> Tensor:
    """``grid_sample``. Its backward pass has no deterministic GPU kernel, so where one is demanded the CPU's serves."""
    if voxels.is_cuda and torch.are_deterministic_algorithms_enabled() and (voxels.requires_grad or grid.requires_grad):
        return _interpolated(voxels.cpu(), grid.cpu(), mode, padding).to(voxels.device)
    return F.grid_sample(voxels, grid, mode, padding, align_corners=False)


def _box_corners(low: Tensor, high: Tensor) -> Tensor:
    return torch.tensor(list(itertools.product(*zip(low.tolist(), high.tolist(), strict=True))), dtype=torch.float64)


def world_grid(points: Tensor, spacing: float, margin: float = 0.0) -> Volume:
    """A volume of zeros, with axes along R, A and S, that covers ``(..., 3)`` points and a margin in mm."""
    low, high = points.detach().reshape(-1, 3).to("cpu", torch.float64).aminmax(dim=0)
    size = ((high - low + 2 * margin) / spacing - 1e-3).ceil() + 1
    affine = homogeneous(spacing * torch.eye(3, dtype=torch.float64), (low + high - (size - 1) * spacing) / 2)
    return Volume(points.new_zeros(()).expand(size.long().tolist()), affine)
