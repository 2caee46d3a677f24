"""From each case's profiles to an appearance prior."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.clustering.boosting import POSTERIOR_THRESHOLD, ClusteringConfig, boosted_clustering
from torchmpam.clustering.measures import metric_of
from torchmpam.clustering.mixture import Gaussians, fit_gaussians, merge_gaussians
from torchmpam.errors import InputError
from torchmpam.geometry.harmonics import surface_harmonics
from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume
from torchmpam.priors import MPAM, AppearancePrior, EdgePrior, NearestMode
from torchmpam.priors.appearance.modes import ProfileModes
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.priors.appearance.rays import RayConfig, cast_rays, cut_profiles, single_profiles
from torchmpam.priors.intensity import interior_points
from torchmpam.training.cases import TuningCase

# Added to variances, as a share of the profiles' own: for the modes that tuning starts from, and for final ones.
_STARTING_RIDGE, _FINAL_RIDGE = 0.04, 1e-3


class Clusters(NamedTuple):
    """A case's own mesh, and the ``(V, K)`` posteriors of its profiles."""

    surface: Surface
    posteriors: Tensor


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


def build_appearance(
    sampling: Sampling, reference: Surface, cases: Sequence[TuningCase], clusters: Sequence[Clusters]
) -> AppearancePrior:
    """The prior of the config's kind. Only ``tuned`` goes on to be trained by gradient."""
    config, frame = sampling.config, (sampling, reference.vertices.detach().clone(), reference.faces)
    if config.kind != "tuned" and len(sampling.steps) > 1:
        raise InputError(f"the {config.kind} prior has one scale; set appearance.step_mm, or appearance.scales to 1")
    if config.kind == "edges":
        values = torch.cat([case.boundary_levels[0].sample(interior_points(case.surface))[:, 0] for case in cases])
        return EdgePrior(*frame, mean=values.mean(), deviation=values.std())
    if config.kind == "pcap":
        profiles = torch.stack([_plain_profiles(sampling, case, case.surface) for case in cases], 1)
        modes = Gaussians(*(part[:, 0] for part in _m_step(profiles, torch.ones_like(profiles[..., :1]), _FINAL_RIDGE)))
        members = torch.arange(len(profiles), device=profiles.device)[:, None]
        return NearestMode(*frame, means=modes.means, metric=_metric(modes, sampling), members=members)

    if not any(each.posteriors.shape[1] for each in clusters):
        raise InputError("the images show no boundary where the labels end; check that they belong together")
    pairs = list(zip(cases, clusters, strict=True))
    posteriors = torch.cat([transfer_posteriors(own, mesh, case.surface.vertices) for case, (mesh, own) in pairs], 1)
    if config.kind == "mpam":
        modes = _joined(
            [_m_step(_plain_profiles(sampling, case, mesh), own, _FINAL_RIDGE) for case, (mesh, own) in pairs]
        )
        return NearestMode(*frame, means=modes.means, metric=_metric(modes, sampling), members=_members(posteriors))

    harmonics, scales = surface_harmonics(reference, config.harmonics), []
    for scale in range(len(sampling.steps)):
        each = [
            _m_step(_rich_profiles(sampling, scale, case, mesh), own, _STARTING_RIDGE) for case, (mesh, own) in pairs
        ]
        modes, membership = merge_gaussians(_joined(each), config.modes)
        merged = F.normalize(posteriors @ membership, p=1, dim=1)
        scales.append(ProfileModes.from_clusters(modes, merged, harmonics, config.rank))
    return MPAM(*frame, harmonics, scales)


def _plain_profiles(sampling: Sampling, case: TuningCase, surface: Surface) -> Tensor:
    level, step, rays = case.boundary_levels[0], sampling.steps[0], sampling.config.rays
    return single_profiles(level, surface.vertices, surface.normals(), step, 0, rays)[:, 0]


def _rich_profiles(sampling: Sampling, scale: int, case: TuningCase, surface: Surface) -> Tensor:
    level, step, rays = case.boundary_levels[scale], sampling.steps[scale], sampling.config.rays
    organ = case.organ[nearest(surface.vertices, case.surface.vertices), None, None]
    return cut_profiles(level.sample(cast_rays(surface.vertices, surface.normals(), step, 0, rays)) - organ, rays)[:, 0]


def _m_step(profiles: Tensor, posteriors: Tensor, ridge: float) -> Gaussians:
    return fit_gaussians(profiles, posteriors, ridge * float(profiles.var()) + 1e-6)


def _joined(mixtures: Sequence[Gaussians]) -> Gaussians:
    return Gaussians(*(torch.cat(parts) for parts in zip(*mixtures, strict=True)))


def _metric(modes: Gaussians, sampling: Sampling) -> Tensor:
    return metric_of(modes, sampling.config.measure, sampling.config.variance_kept)


def _members(posteriors: Tensor) -> Tensor:
    """``(V, M)`` each vertex's modes whose posterior over all cases is above the threshold, padded with -1."""
    dense = F.normalize(posteriors.to_dense(), p=1, dim=1)
    values, modes = dense.topk(int((dense > POSTERIOR_THRESHOLD).sum(1).max()))
    return modes.masked_fill(values <= POSTERIOR_THRESHOLD, -1)
