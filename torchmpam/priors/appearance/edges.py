"""Hufnagel's external force: strong edges, weighed by the grey values on the way to them (sections II.B and II.D)."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Field, Volume, VolumeBatch
from torchmpam.priors.appearance.evidence import best_offsets
from torchmpam.priors.appearance.examples import Example
from torchmpam.priors.appearance.prior import AppearancePrior, Rays, Sampling, View
from torchmpam.priors.intensity import interior_points

# An outward path that is darker than the organ by more than this many of its standard deviations gives no force.
_DARK = 1.5
# The share of the voxels near the organ that the evolutionary search takes for edges.
_EDGE_SHARE = 0.15


class EdgePrior(AppearancePrior):
    """Its buffers are the organ's ``mean`` grey value and standard ``deviation``, in the first channel."""

    kinds = ("edges",)
    mean: Tensor
    deviation: Tensor

    @classmethod
    def build(cls, sampling: Sampling, reference: Surface, examples: Sequence[Example]) -> Self:
        values = torch.cat([each.levels[0].sample(interior_points(each.surface))[:, 0] for each in examples])
        return cls(sampling, reference.vertices, reference.faces, mean=values.mean(), deviation=values.std())

    def probabilities(self, level: Field, scale: int, rays: Rays, reach: int) -> Tensor:
        step, offsets = self.sampling.steps[scale], torch.arange(-reach, reach + 1).to(rays.points)
        places = rays.points[..., None, :] + step * offsets[:, None] * rays.normals[..., None, :]
        values = level.sample(places)[..., 0]
        # The mean from the vertex up to each candidate, without the candidate, which is half way over an edge.
        inward, outward = values[..., 1 : reach + 1].flip(-1).cumsum(-1), values[..., reach:-1].cumsum(-1)
        stepped_over = torch.cat([inward.flip(-1), values[..., reach, None], outward], -1) / offsets.abs().clamp_min(1)
        standardised = (stepped_over - self.mean) / self.deviation
        typical = (-standardised.square() / 2).exp()
        weights = torch.where(offsets < 0, 1 - typical, typical * (standardised > -_DARK))
        scores = weights * _gradient_magnitude(level, places, step) / offsets.abs().sqrt()
        return best_offsets(scores.masked_fill(offsets == 0, -torch.inf))

    def fitness(self, view: View, start: Surface) -> Callable[[Tensor, Tensor], Tensor]:
        """The mean distance from the points to the nearest voxel with a strong gradient."""
        level = view.levels[0]
        distances = level.map(self._edge_distances) if isinstance(level, VolumeBatch) else self._edge_distances(level)
        return lambda points, normals: distances.sample(points).mean(-1)

    def _edge_distances(self, level: Volume) -> Volume:
        from scipy.ndimage import distance_transform_edt

        strength = _gradient_magnitude(level, level.points(), self.sampling.steps[0])
        weak = strength < strength.flatten().kthvalue(round((1 - _EDGE_SHARE) * strength.numel())).values
        return level.with_data(torch.from_numpy(distance_transform_edt(weak.cpu(), level.spacing)).to(strength))


def _gradient_magnitude(level: Field, points: Tensor, step: float) -> Tensor:
    axes = step * torch.eye(3).to(points)
    differences = level.sample(points[..., None, :] + axes) - level.sample(points[..., None, :] - axes)
    return differences[..., 0].norm(dim=-1) / (2 * step)
