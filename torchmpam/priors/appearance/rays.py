"""The rays along which a prior looks, and the profiles that it cuts from them."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.pairwise import kernel_sum
from torchmpam.geometry.profiles import along, parallel_rays, sample_profiles
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Field
from torchmpam.priors.intensity import interior_points
from torchmpam.settings import Settings

# Coils shade a scan over this distance, whatever the organ's size.
SHADING_MM = 40.0
# A value this far from its neighbours', in quarters of the window, is a vessel, a lesion or another organ.
_OTHER_TISSUE = 0.3


@dataclass(frozen=True)
class RayConfig(Settings):
    """The layout of a profile. Lengths are in samples.

    Args:
        inward: Samples inside the boundary.
        outward: Samples outside it.
        reach: How far each way along a normal the boundary is sought.
        profile: What a single ray's profile holds, in clustering and in the published priors.
        side_distance: How far the four side rays are from the middle one.
        linear_range: Differences from the organ's intensity beyond this, in quarters of the window, are compressed.
    """

    inward: int = 6
    outward: int = 5
    reach: int = 7
    profile: Literal["plain", "gradient", "normalised"] = "plain"
    side_distance: float = 2.5
    linear_range: float = 0.2

    may_be_zero = ("inward", "outward", "side_distance")

    @property
    def length(self) -> int:
        return self.inward + 1 + self.outward

    def offsets(self, reach: int, like: Tensor) -> Tensor:
        """The samples of a ray that holds a profile at each offset up to ``reach``."""
        return torch.arange(-reach - self.inward, reach + self.outward + 1, dtype=like.dtype, device=like.device)


def organ_intensity(level: Field, surface: Surface, is_shaded: bool, count: int | None = None) -> Tensor:
    """``(..., N, C)`` the organ's own intensity at the first ``count`` vertices, which their profiles are relative to.

    It is the median just inside each surface, so that contrast agent matters less. In a scan that ``is_shaded``, as MR
    is by its coils, it also follows the slow changes from one end of the organ to the other.
    """
    inner, vertices = interior_points(surface), surface.vertices[..., :count, :]
    values, visible = level.sample(inner), level.contains(inner)[..., None]
    median = values.where(visible, torch.nan).nanquantile(0.5, -2, keepdim=True, interpolation="lower").nan_to_num(0.0)
    if not is_shaded:
        return median.expand(*vertices.shape[:-1], -1)
    shading = torch.zeros_like(values)
    for points in (inner, inner, vertices):
        weights = visible / (1 + ((values - median - shading) / _OTHER_TISSUE).square()).square()
        sums = kernel_sum(points, inner, torch.cat([weights * (values - median), weights], -1), SHADING_MM)
        total, weight = sums.chunk(2, -1)
        shading = total / (weight + 0.1)
    return median + shading


def single_profiles(
    level: Field, points: Tensor, normals: Tensor, step: float, reach: int, config: RayConfig
) -> Tensor:
    """``(..., N, T, D)`` the paper's profile of one ray, at each offset in reach."""
    ray = sample_profiles(level, points, normals, config.offsets(reach, points) * step)
    profiles = ray.unfold(-2, config.length, 1)
    if config.profile == "gradient":
        profiles = profiles.diff()
    elif config.profile == "normalised":
        profiles = F.normalize(profiles - profiles.mean(-1, keepdim=True), dim=-1, eps=1e-3)
    return profiles.flatten(-2)


def cast_rays(
    points: Tensor, normals: Tensor, step: float, reach: int, config: RayConfig, up: Tensor | None = None
) -> Tensor:
    """``(..., 5, L, 3)`` places along five parallel rays, long enough for a profile at each offset in reach."""
    origins = parallel_rays(points, normals, config.side_distance * step, up)
    return along(origins, normals[..., None, :], step * config.offsets(reach, points))


def cut_profiles(rays: Tensor, config: RayConfig) -> Tensor:
    """``(..., T, D)`` the profile at each offset of ``(..., 5, L, C)`` rays, relative to the organ's intensity."""
    compressed = rays * (rays.abs() + config.linear_range).rsqrt()
    return compressed.unfold(-2, config.length, 1).movedim(-3, -4).flatten(-3)
