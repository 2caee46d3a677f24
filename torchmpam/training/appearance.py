"""From each case's profiles to an MPAM that is ready to tune."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmpam.clustering.boosting import POSTERIOR_THRESHOLD, ClusteringConfig, boosted_clustering
from torchmpam.clustering.mixture import Gaussians, fit_gaussians, merge_gaussians
from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.profiles import sample_profiles
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume
from torchmpam.priors.appearance.modes import ProfileModes
from torchmpam.priors.appearance.mpam import AppearanceConfig
from torchmpam.priors.appearance.rays import RayConfig, cast_rays, cut_profiles
from torchmpam.priors.intensity import interior_points
from torchmpam.training.cases import TuningCase

# Added to the variances of the modes that tuning starts from; profiles have a variance of about 1.
_RIDGE = 0.02


def cluster_case(level: Volume, surface: Surface, step: float, rays: RayConfig, config: ClusteringConfig) -> Tensor:
    """``(V, K)`` posteriors of a case's own mesh, from plain profiles of one ray, as in the paper."""
    reach = min(rays.reach, 4)
    offsets = torch.arange(-reach - rays.inward, reach + rays.outward + 1).to(surface.vertices) * step
    shifted = sample_profiles(level, surface.vertices, surface.normals(), offsets).unfold(1, rays.length, 1).flatten(2)
    sigma = shifted.shape[-1] * float(level.sample(interior_points(surface)).std(0).mean().clamp_min(0.01))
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
    total = torch.nn.functional.normalize(total, p=1, dim=1)
    return (total * (total > POSTERIOR_THRESHOLD)).to_sparse()


def initial_modes(
    cases: Sequence[TuningCase],
    posteriors: Sequence[Tensor],
    scale: int,
    step: float,
    harmonics: Tensor,
    config: AppearanceConfig,
) -> ProfileModes:
    """One M-step on each case's profiles at a scale, with all cases' modes then merged down to the cap.

    Args:
        cases: The training cases.
        posteriors: For each, sparse ``(V, K_p)`` posteriors on the reference.
        scale: Which of the cases' levels to read.
        step: Its mm between samples.
        harmonics: ``(V, H)`` smooth functions on the reference.
        config: The settings.
    """
    each = []
    for case, weights in zip(cases, posteriors, strict=True):
        rays = cast_rays(case.boundary_levels[scale], case.surface.vertices, case.normals, step, 0, config.rays)
        each.append(fit_gaussians(cut_profiles(rays - case.organ, config.rays)[:, 0], weights.to_dense(), _RIDGE))
    modes, membership = merge_gaussians(
        Gaussians(*(torch.cat(parts) for parts in zip(*each, strict=True))), config.modes
    )
    merged = torch.nn.functional.normalize(torch.cat(list(posteriors), 1) @ membership, p=1, dim=1)
    return ProfileModes.from_clusters(modes, merged, harmonics, config.rank)
