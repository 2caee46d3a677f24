"""The training cases as an appearance prior is built from them: profiles, and their clusters."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.clustering.boosting import POSTERIOR_THRESHOLD, ClusteringConfig, boosted_clustering
from torchmpam.clustering.mixture import Gaussians, fit_gaussians
from torchmpam.errors import InputError
from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume
from torchmpam.priors.appearance.rays import RayConfig, single_profiles
from torchmpam.priors.intensity import interior_points


class Example(NamedTuple):
    """One structure in one training case."""

    levels: Sequence[Volume]
    """The scan around it at each of the prior's scales."""
    surface: Surface
    """The reference, registered to it."""
    organ: Tensor
    """``(V, C)`` its own intensity at each vertex of that."""
    mesh: Surface
    """The label's own."""
    posteriors: Tensor
    """``(M, K)`` of that mesh's profiles, from boosted clustering. K is 0 if the case was not clustered."""


def cluster_case(level: Volume, surface: Surface, step: float, rays: RayConfig, config: ClusteringConfig) -> Tensor:
    """``(V, K)`` posteriors of a case's own mesh, from profiles of one ray."""
    shifted = single_profiles(level, surface.vertices, surface.normals(), step, rays.reach, rays)
    # The paper's σ is the profile's length times the organ's own standard deviation.
    deviation = level.sample(interior_points(surface)).std(0).mean().clamp_min(0.01)
    sigma = 1.0 if rays.profile == "normalised" else shifted.shape[-1] * float(deviation)
    return boosted_clustering(shifted, sigma, surface.topology.edges, config)


def transfer_posteriors(posteriors: Tensor, surface: Surface, points: Tensor) -> Tensor:
    """Carry a mesh's ``(V, K)`` posteriors to ``(N, 3)`` points of the registered reference.

    Each point takes those of its closest vertex and that vertex's neighbours, weighted by inverse distance. Negligible
    ones are dropped, so the result is a sparse ``(N, K)``; a row is empty if all those profiles were rejected.
    """
    size = len(surface.vertices)
    own = torch.arange(size, device=points.device)
    pairs = torch.cat([surface.topology.half_edges.mT, own.expand(2, -1)], 1)
    rings = torch.sparse_coo_tensor(pairs, torch.ones_like(pairs[0]), (size, size), check_invariants=False)
    point, vertex = rings.index_select(0, nearest(points, surface.vertices)).coalesce().indices()
    weights = 1 / ((points[point] - surface.vertices[vertex]).norm(dim=1, keepdim=True) + 1e-6)
    total = posteriors.new_zeros(len(points), posteriors.shape[1]).index_add(0, point, weights * posteriors[vertex])
    total = F.normalize(total, p=1, dim=1)
    return (total * (total > POSTERIOR_THRESHOLD)).to_sparse()


def clustered(examples: Sequence[Example]) -> tuple[list[Example], Tensor]:
    """The examples that have clusters, and the sparse ``(V, K)`` posteriors of all those on the reference."""
    examples = [each for each in examples if each.posteriors.shape[1]]
    if not examples:
        raise InputError("the images show no boundary where the labels end; check that they belong together")
    posteriors = [transfer_posteriors(each.posteriors, each.mesh, each.surface.vertices) for each in examples]
    return examples, torch.cat(posteriors, 1)


def modes_of(profiles: Sequence[Tensor], posteriors: Sequence[Tensor], ridge: float) -> Gaussians:
    """The modes of several sets of profiles, side by side. ``ridge`` is a share of each set's own variance."""
    pairs = zip(profiles, posteriors, strict=True)
    mixtures = [fit_gaussians(each, weights, ridge * float(each.var()) + 1e-6) for each, weights in pairs]
    return Gaussians(*(torch.cat(parts) for parts in zip(*mixtures, strict=True)))
