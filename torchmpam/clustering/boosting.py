"""Cascading boosted clustering with the hierarchical approach (Chung and Delingette, section 3)."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.clustering.measures import Measure, dissimilarities, metric_of
from torchmpam.clustering.mixture import expectation_maximisation, fit_gaussians, gray_code_centres, k_means
from torchmpam.clustering.spectral import Graph, eigengap, spectral_embedding
from torchmpam.settings import Settings

POSTERIOR_THRESHOLD = 1e-3
"""A profile belongs to the modes whose posterior probability is above this."""

# A pass or a cascade has settled when it changes less than this share of the profiles.
_STEADY = 0.02


@dataclass(frozen=True)
class ClusteringConfig(Settings):
    """Boosted spectral clustering of one mesh's profiles.

    Args:
        variant: One pass; a cascade that clusters the rejected profiles anew; or one that also adds modes until enough
            are kept. ``k-means`` is a baseline with ``most_modes`` clusters, and no embedding or boosting.
        graph: Which profiles are joined.
        start: EM's first centres.
        measure: How a profile is compared with a mode, to find the boundary.
        neighbours: The share of the profiles that are each one's neighbours in the graph.
        neighbour_weight: What the distance between profiles of adjacent vertices is multiplied by (ω).
        landmarks: How many profiles the spectrum is found on; with none, all.
        gap: The drop in the eigenvalues that sets the first number of modes (δ).
        tolerance: A profile is kept if its modes place the boundary within this many samples of the truth.
        least_share: The share of all profiles that a mixture must keep to be saved (ρ).
        least_modes: The number of modes with which rejected profiles are first clustered.
        most_modes: The number of modes at which the cascade gives up.
        ridge: Added to every variance, as a share of the profiles' own.
    """

    variant: Literal["single", "cascade", "hierarchical", "k-means"] = "hierarchical"
    graph: Graph = "nearest"
    start: Literal["gray", "random"] = "gray"
    measure: Measure = "mahalanobis"
    neighbours: float = 0.14
    neighbour_weight: float = 0.8
    landmarks: int | None = 300
    gap: float = 0.15
    tolerance: int = 1
    least_share: float = 0.03
    least_modes: int = 3
    most_modes: int = 10
    ridge: float = 1e-3

    may_be_zero = ("tolerance",)


def boosted_clustering(
    shifted: Tensor, sigma: float, edges: Tensor | None = None, config: ClusteringConfig | None = None
) -> Tensor:
    """Cluster a mesh's profiles into modes that can each find the boundary.

    Profiles that their modes cannot localise are rejected and clustered anew, with ever more modes if need be.

    Args:
        shifted: ``(V, T, D)`` each vertex's profile at T offsets along its normal; the middle one is on the boundary.
        sigma: The width of the affinity between profiles.
        edges: ``(E, 2)`` the mesh's edges.
        config: The settings.

    Returns:
        ``(V, K)`` posterior probabilities. The row of a profile that was never kept is zero.
    """
    config = config or ClusteringConfig()
    profiles = shifted[:, shifted.shape[1] // 2]
    if config.variant == "k-means":
        return k_means(profiles, _random_rows(profiles, config.most_modes))
    is_hierarchical, ridge = config.variant == "hierarchical", config.ridge * float(profiles.var(0).mean()) + 1e-12
    least_kept = max((config.least_share if is_hierarchical else _STEADY) * len(profiles), 2 * config.most_modes)
    posteriors = profiles.new_zeros(len(profiles), 0)
    rejected = torch.ones_like(profiles[:, 0], dtype=torch.bool)
    while rejected.sum() > least_kept:
        embedding = spectral_embedding(
            profiles[rejected],
            sigma,
            neighbours=config.neighbours,
            edges=None if edges is None else (rejected.cumsum(0) - 1)[edges[rejected[edges].all(1)]],
            neighbour_weight=config.neighbour_weight,
            landmarks=config.landmarks,
            graph=config.graph,
        )
        starts_over = is_hierarchical and posteriors.shape[1]
        first = min(
            config.least_modes if starts_over else eigengap(embedding.eigenvalues, config.gap), config.most_modes
        )
        for count in range(first, (config.most_modes if is_hierarchical else first) + 1):
            spectral = F.normalize(embedding.eigenvectors[:, :count], dim=1)
            centres = (
                gray_code_centres(count, spectral.shape[1]) if config.start == "gray" else _random_rows(spectral, count)
            )
            responsibilities = expectation_maximisation(spectral, centres).responsibilities
            kept = keep_localised(shifted[rejected], responsibilities, ridge, config.tolerance, config.measure)
            if kept.any(1).sum() >= least_kept:
                break
        else:
            break
        found = profiles.new_zeros(len(profiles), kept.shape[1])
        found[rejected] = kept
        posteriors, rejected = torch.cat([posteriors, found], 1), rejected & ~found.any(1)
        if config.variant == "single":
            break
    return posteriors


def _random_rows(points: Tensor, count: int) -> Tensor:
    return points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:count]]


def keep_localised(
    shifted: Tensor, responsibilities: Tensor, ridge: float, tolerance: int, measure: Measure = "mahalanobis"
) -> Tensor:
    """One boosting pass: refit the modes and reject the profiles that they mislocate, until hardly any more go.

    Returns:
        The ``(V, K')`` responsibilities, with rejected rows zeroed and without the modes that kept next to nothing.
    """
    middle = shifted.shape[1] // 2
    weights = responsibilities * (responsibilities > POSTERIOR_THRESHOLD)
    while len(active := weights.any(1).nonzero()[:, 0]):
        candidates = shifted[active]
        modes = fit_gaussians(candidates[:, middle], weights[active], ridge)
        costs = dissimilarities(candidates.flatten(0, 1), modes.means, metric_of(modes, measure), measure)
        costs = costs.unflatten(0, candidates.shape[:2]).masked_fill(weights[active, None] == 0, torch.inf)
        best = costs.amin(2).argmin(1)
        lost = active[(best - middle).abs() > tolerance]
        weights[lost] = 0
        if len(lost) <= _STEADY * len(active):
            break
    return weights[:, weights.sum(0) > 2]
