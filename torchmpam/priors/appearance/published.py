"""Chung and Delingette's MPAM as published, and their PCA baseline (PCAP)."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.clustering.boosting import POSTERIOR_THRESHOLD
from torchmpam.clustering.measures import dissimilarities, metric_of
from torchmpam.clustering.mixture import Gaussians
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Field
from torchmpam.priors.appearance.evidence import best_offsets
from torchmpam.priors.appearance.examples import Example, clustered, modes_of
from torchmpam.priors.appearance.prior import AppearancePrior, Rays, Sampling
from torchmpam.priors.appearance.rays import single_profiles

_RIDGE = 1e-3  # Added to the modes' variances, as a share of the profiles' own.


class NearestMode(AppearancePrior):
    """The boundary is at the offset whose profile is closest to any of the vertex's modes (section 4.1).

    In the MPAM, a vertex has the modes whose posteriors reached it. In PCAP it has one, from its own training profiles.
    Its buffers are the ``(K, D)`` ``means``, their ``metric``, and ``(V, M)`` ``members``: each vertex's modes, padded
    with -1. A vertex with none is an outlier, and feels no force.
    """

    kinds, clustered_kinds = ("mpam", "pcap"), ("mpam",)
    means: Tensor
    metric: Tensor
    members: Tensor

    @classmethod
    def build(cls, sampling: Sampling, reference: Surface, examples: Sequence[Example]) -> Self:
        config = sampling.config

        def profiles(example: Example, surface: Surface) -> Tensor:
            points, normals = surface.vertices, surface.normals()
            return single_profiles(example.levels[0], points, normals, sampling.steps[0], 0, config.rays)[:, 0]

        if config.kind == "pcap":
            own = torch.stack([profiles(each, each.surface) for each in examples], 1)
            modes = Gaussians(*(part[:, 0] for part in modes_of([own], [torch.ones_like(own[..., :1])], _RIDGE)))
            members = torch.arange(len(own), device=own.device)[:, None]
        else:
            examples, posteriors = clustered(examples)
            weights = [each.posteriors for each in examples]
            modes, members = (
                modes_of([profiles(each, each.mesh) for each in examples], weights, _RIDGE),
                _members(posteriors),
            )
        metric = metric_of(modes, config.measure, config.variance_kept)
        return cls(sampling, reference.vertices, reference.faces, means=modes.means, metric=metric, members=members)

    def probabilities(self, level: Field, scale: int, rays: Rays, reach: int) -> Tensor:
        config, members = self.sampling.config, self.members[rays.vertex]
        profiles = single_profiles(level, rays.points, rays.normals, self.sampling.steps[scale], reach, config.rays)
        costs = dissimilarities(profiles, self.means[members], self.metric[members], config.measure)
        return best_offsets(-costs.masked_fill(members[:, None] < 0, torch.inf).amin(-1))


def _members(posteriors: Tensor) -> Tensor:
    """``(V, M)`` each vertex's modes whose posterior over all cases is above the threshold, padded with -1."""
    dense = F.normalize(posteriors.to_dense(), p=1, dim=1)
    values, modes = dense.topk(int((dense > POSTERIOR_THRESHOLD).sum(1).max()))
    return modes.masked_fill(values <= POSTERIOR_THRESHOLD, -1)
