"""The rays along which a prior looks, and the profiles that it cuts from them."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.profiles import parallel_rays, sample_profiles
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Field
from torchmpam.priors.intensity import interior_points
from torchmpam.settings import Settings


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


def organ_intensity(level: Field, surface: Surface) -> Tensor:
    """``(..., C)`` the median just inside each surface. Profiles are relative to it, so contrast agent matters less."""
    points = interior_points(surface)
    values = level.sample(points)
    return values.where(level.contains(points)[..., None], torch.nan).nanmedian(-2).values.nan_to_num(0.0)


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


def cast_rays(level: Field, points: Tensor, normals: Tensor, step: float, reach: int, config: RayConfig) -> Tensor:
    """``(..., 5, L, C)`` intensities along five parallel rays, long enough for a profile at each offset in reach."""
    origins = parallel_rays(points, normals, config.side_distance * step)
    return sample_profiles(level, origins, normals[..., None, :], config.offsets(reach, points) * step)


def cut_profiles(rays: Tensor, config: RayConfig) -> Tensor:
    """``(..., T, D)`` the profile at each offset of ``(..., 5, L, C)`` rays, relative to the organ's intensity."""
    compressed = rays * (rays.abs() + config.linear_range).rsqrt()
    return compressed.unfold(-2, config.length, 1).movedim(-3, -4).flatten(-3)
