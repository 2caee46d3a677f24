"""From a mesh's intensity profiles to appearance modes."""

from torchmpam.clustering.boosting import ClusteringConfig, boosted_clustering
from torchmpam.clustering.mixture import (
    Gaussians,
    Mixture,
    expectation_maximisation,
    fit_gaussians,
    gray_code_centres,
    k_means,
    merge_gaussians,
)
from torchmpam.clustering.spectral import Embedding, eigengap, spectral_embedding

__all__ = [
    "ClusteringConfig",
    "Embedding",
    "Gaussians",
    "Mixture",
    "boosted_clustering",
    "eigengap",
    "expectation_maximisation",
    "fit_gaussians",
    "gray_code_centres",
    "k_means",
    "merge_gaussians",
    "spectral_embedding",
]
