"""Where a mask ends along each normal: the truth in tuning, and a network's opinion in refining."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.profiles import sample_profiles
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Field
from torchmpam.priors.appearance.evidence import Evidence
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.priors.terms import LocalEnergy, Search


def between_offsets(mask: Field, points: Tensor, directions: Tensor, step: float, reach: int) -> Tensor:
    """``(..., 2 reach + 2)`` a float mask's values on both sides of each offset of a ray."""
    edges = torch.arange(2 * reach + 2, dtype=points.dtype, device=points.device) - reach - 0.5
    return sample_profiles(mask, points, directions, edges * step)


def mask_endings(mask: Field, points: Tensor, directions: Tensor, step: float, reach: int) -> Tensor:
    """``(..., 2 reach + 3)`` the chance that a float mask ends at each offset of a ray, or beyond either end."""
    inside = between_offsets(mask, points, directions, step, reach)
    falls, middle = (-inside.diff()).clamp_min(0), inside[..., reach, None]
    beyond = (1 - falls.sum(-1, keepdim=True)).clamp_min(0)
    return F.normalize(torch.cat([beyond * (1 - middle), falls, beyond * middle], -1), p=1, dim=-1)


@dataclass(frozen=True)
class Outline:
    """An energy term that draws surfaces to the outlines of masks, as far as those are in reach.

    Args:
        mask: Floats from 0 to 1. Beyond its grid, nothing is known.
        sampling: The appearance prior's, whose steps it shares.
        share: Its weight, as a share of that prior's.
    """

    mask: Field
    sampling: Sampling
    share: float = 1.0

    def __call__(self, surface: Surface, search: Search) -> LocalEnergy:
        points, normals = (each[..., : search.vertices, :] for each in (surface.vertices, surface.normals()))
        step, config = self.sampling.steps[search.scale], self.sampling.config
        endings = mask_endings(self.mask, points, normals, step, search.reach or config.rays.reach)
        evidence = Evidence(points, normals, step, endings, self.mask.contains(points))
        return evidence.local_energy(search.width or 2.0, self.share * config.weight)
