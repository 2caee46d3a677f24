import numpy as np
import pytest
import torch
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import kneighbors_graph
from torch.autograd import gradcheck
from torch.testing import assert_close

from torchmpam import clustering
from torchmpam.clustering.boosting import keep_localised


def blobs(count, spread=1.0, dimensions=6):
    centres = 3 * torch.randn(4, dimensions, dtype=torch.float64)
    return centres[torch.arange(count) % 4] + spread * torch.randn(count, dimensions, dtype=torch.float64)


def naive_spectrum(profiles, sigma, edges=()):
    distances = torch.cdist(profiles, profiles).numpy()
    for i, j in edges:
        distances[i, j] = distances[j, i] = 0.8 * distances[i, j]
    np.fill_diagonal(distances, 0)
    graph = kneighbors_graph(distances, round(0.14 * len(profiles)), metric="precomputed").toarray()
    affinity = np.maximum(graph, graph.T) * np.exp(-(distances**2) / (2 * sigma**2))
    values, vectors = np.linalg.eigh(affinity / np.sqrt(np.outer(affinity.sum(0), affinity.sum(0))))
    return torch.from_numpy(values[::-1].copy()), torch.from_numpy(vectors[:, ::-1].copy())


def subspace_cosine(first, second):
    return float(torch.linalg.svdvals(torch.linalg.qr(first).Q.mT @ torch.linalg.qr(second).Q).min())


@pytest.mark.parametrize("count", [150, 600])
def test_the_exact_embedding_matches_scikit_learns_graph(device, count):
    profiles, edges = blobs(count, 2.5), torch.arange(count).view(2, -1).mT
    values, vectors = naive_spectrum(profiles, 9.0, edges.tolist())
    embedding = clustering.spectral_embedding(profiles.to(device), 9.0, edges=edges.to(device), landmarks=None)
    assert_close(embedding.eigenvalues.cpu(), values[:20], atol=3e-3, rtol=0)
    assert subspace_cosine(embedding.eigenvectors[:, :4].cpu(), vectors[:, :4]) > 0.9999


def test_landmarks_give_nearly_the_exact_subspace():
    profiles = blobs(2400, 1.8)
    values, vectors = naive_spectrum(profiles, 9.0)
    embedding = clustering.spectral_embedding(profiles.float(), 9.0, landmarks=600)
    assert embedding.eigenvectors.shape == (2400, 20)
    assert_close(embedding.eigenvalues[:4].double(), values[:4], atol=0.04, rtol=0)
    assert subspace_cosine(embedding.eigenvectors[:, :4].double(), vectors[:, :4]) > 0.99


@pytest.mark.parametrize("count", [40, 700, 1500])
def test_identical_profiles_give_a_finite_embedding(count):
    embedding = clustering.spectral_embedding(torch.ones(count, 5), 1.0)
    assert embedding.eigenvalues[0] == pytest.approx(1, abs=1e-4)
    assert embedding.eigenvectors.isfinite().all()


@pytest.mark.parametrize(
    ("values", "modes"),
    [([1, 0.95, 0.9, 0.6, 0.55, 0.3, 0.28], 5), ([1, 0.98, 0.95, 0.85, 0.8], 3), ([1, 0.2, 0.1, 0.1], 2)],
)
def test_the_eigengap_takes_the_last_wide_drop_or_else_the_widest(values, modes):
    assert clustering.eigengap(torch.tensor(values)) == modes


def test_gray_code_centres_are_distinct_unit_vectors_one_bit_apart():
    centres = clustering.gray_code_centres(7, 7)
    assert_close(centres.norm(dim=1), torch.ones(7))
    assert (centres.diff(dim=0) != 0).sum(1).tolist() == [1] * 6
    assert len(centres.unique(dim=0)) == 7
    assert (centres[:, 0] > 0).all()


def test_batched_em_reaches_scikit_learns_likelihood(device):
    points = torch.stack([blobs(400, 0.6), blobs(400, 0.8)])
    mixture = clustering.expectation_maximisation(points.to(device), points[:, :4], 1e-6, 300, 1e-7)
    assert mixture.converged
    for each, likelihood in zip(points.numpy(), mixture.log_likelihood.tolist(), strict=True):
        peer = GaussianMixture(4, means_init=each[:4], tol=1e-7, random_state=0).fit(each)
        assert likelihood == pytest.approx(peer.score(each), abs=1e-3)


def test_em_reseeds_a_centre_that_no_point_wants():
    points = blobs(400, 0.3)
    mixture = clustering.expectation_maximisation(points, torch.cat([points[:3], points[:1] + 1000]))
    assert_close(mixture.modes.counts, torch.full((4,), 100.0, dtype=torch.float64), atol=0.01, rtol=0)


def test_the_m_step_matches_weighted_moments_and_is_differentiable():
    points, weights = blobs(12, dimensions=2), torch.rand(12, 2, dtype=torch.float64)
    modes = clustering.fit_gaussians(points, weights, 0.0)
    assert_close(modes.covariances[1], points.mT.cov(correction=0, aweights=weights[:, 1]))
    assert gradcheck(lambda x: clustering.fit_gaussians(x, weights, 0.1).log_joint(x), points.requires_grad_())


def test_merging_joins_like_modes_and_keeps_their_moments():
    points = blobs(800, 0.3)
    weights = torch.nn.functional.one_hot(torch.arange(800) % 8).double()
    merged, membership = clustering.merge_gaussians(clustering.fit_gaussians(points, weights, 0.0), 4)
    assert torch.equal(membership[:4], membership[4:])
    assert_close(tuple(merged), tuple(clustering.fit_gaussians(points, weights @ membership, 0.0)), atol=1e-5, rtol=0)


def edges_and_flats():
    """300 rays with a rising edge, 300 with a falling one, and 100 with none."""
    rays = torch.tensor([1.0] * 300 + [-2.0] * 300 + [0.0] * 100)[:, None] * (torch.arange(20) > 9)
    return (rays + 0.05 * torch.randn(700, 20)).unfold(1, 12, 1)


def test_a_pass_rejects_the_profiles_that_show_no_boundary():
    responsibilities = torch.nn.functional.one_hot(torch.arange(700) // 300).float()
    kept = keep_localised(edges_and_flats(), responsibilities, 1e-2, tolerance=0).any(1)
    assert kept[:600].all()
    assert kept[600:].float().mean() < 0.4


def test_boosted_clustering_keeps_edges_and_tells_their_kinds_apart(device):
    posteriors = clustering.boosted_clustering(edges_and_flats().to(device), sigma=2.0)
    assert posteriors[:600].any(1).all()
    assert not set(posteriors[:300].argmax(1).tolist()) & set(posteriors[300:600].argmax(1).tolist())
