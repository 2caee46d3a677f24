"""Chung and Delingette's MPAM as published, and their PCA baseline (PCAP)."""

import torch
from torch import Tensor

from torchmpam.clustering.measures import dissimilarities
from torchmpam.geometry.volume import Field
from torchmpam.priors.appearance.evidence import best_offsets
from torchmpam.priors.appearance.prior import AppearancePrior, Rays
from torchmpam.priors.appearance.rays import single_profiles


class NearestMode(AppearancePrior):
    """The boundary is at the offset whose profile is closest to any of the vertex's modes (section 4.1).

    In the MPAM, a vertex has the modes whose posteriors reached it. In PCAP it has one, from its own training profiles.
    Its buffers are the ``(K, D)`` ``means``, their ``metric``, and ``(V, M)`` ``members``: each vertex's modes, padded
    with -1. A vertex with none is an outlier, and feels no force.
    """

    means: Tensor
    metric: Tensor
    members: Tensor

    def probabilities(self, level: Field, scale: int, rays: Rays, reach: int) -> Tensor:
        config, members = self.sampling.config, self.members[rays.vertex]
        profiles = single_profiles(level, rays.points, rays.normals, self.sampling.steps[scale], reach, config.rays)
        costs = dissimilarities(profiles, self.means[members], self.metric[members], config.measure)
        return best_offsets(-costs.masked_fill(members[:, None] < 0, torch.inf).amin(-1))
