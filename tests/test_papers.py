"""The published methods: their forces are the gradients of their energies, and their configs segment."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import QUICK, bean, dice, ellipsoid, oblique_grid, pose
from test_clustering import blobs, edges_and_flats, subspace_cosine
from torch.testing import assert_close

from torchmpam import Atlas, clustering
from torchmpam.clustering.measures import dissimilarities, metric_of
from torchmpam.geometry import remesh, surface_to_mask
from torchmpam.priors import AppearanceConfig, EdgePrior, NearestMode, Normalisation, ShapeModel
from torchmpam.priors.appearance.prior import Sampling, View
from torchmpam.priors.appearance.rays import RayConfig, single_profiles
from torchmpam.priors.shape.forces import ForceConfig, MatchedDeformation, SimplexDeformation
from torchmpam.priors.shape.simplex import ShapeMemory
from torchmpam.priors.terms import Search
from torchmpam.registration import ReferenceConfig, register_surface
from torchmpam.runs.jobs import parse_job
from torchmpam.runs.training import train
from torchmpam.segmentation import Stage, minimise
from torchmpam.training import DataConfig, TuningConfig

CONFIGS = Path(__file__).parents[1] / "configs"
SPHERE = ellipsoid((20, 20, 20), 1)


def sampling(kind):
    config = AppearanceConfig(kind, step_mm=1.0, measure="absolute", rays=RayConfig(inward=2, outward=2, reach=6))
    return Sampling(config, Normalisation(False, (-2.0,), (2.0,)), (1.0,))


def shells(profile):
    """An image whose intensity depends on the distance from the origin alone."""
    grid = oblique_grid((90, 90, 90), (0.7, 0.7, 0.7))
    return grid.with_data(profile(grid.points().norm(dim=-1))[None])


def external_force(prior, level):
    vertices = SPHERE.vertices.clone().requires_grad_()
    energy = View(prior, [level])(SPHERE, Search(0, len(vertices), None))
    return -torch.autograd.grad(energy.value(SPHERE.with_vertices(vertices)), vertices)[0]


@pytest.mark.parametrize("measure", ["mahalanobis", "diagonal", "absolute", "linear"])
def test_each_measure_matches_its_formula(measure):
    points = blobs(60)
    modes = clustering.fit_gaussians(points, torch.rand(60, 2, dtype=torch.float64), 0.1)
    offset, covariance = points[0] - modes.means[1], modes.covariances[1]
    expected = {
        "mahalanobis": offset @ covariance.inverse() @ offset,
        "diagonal": (offset.square() / covariance.diagonal()).sum(),
        "absolute": offset.abs().sum(),
        "linear": 1 - np.corrcoef(points[0], modes.means[1])[0, 1] ** 2,
    }[measure]
    assert float(dissimilarities(points, modes.means, metric_of(modes, measure), measure)[0, 1]) == pytest.approx(
        float(expected)
    )


def test_the_truncated_distance_uses_the_leading_axes_alone():
    modes = clustering.Gaussians(torch.ones(1), torch.zeros(1, 3), torch.tensor([1.0, 80, 19]).diag()[None])
    distance = dissimilarities(torch.ones(1, 3), modes.means, metric_of(modes, "mahalanobis", 0.9), "mahalanobis")
    assert float(distance) == pytest.approx(1 / 80 + 1 / 19)


@pytest.mark.parametrize("graph", ["epsilon", "full"])
def test_other_graphs_match_their_definitions(graph):
    profiles = blobs(200, 2.5)
    distances = torch.cdist(profiles, profiles).fill_diagonal_(torch.inf)
    closest = distances.amin(1)
    limit = closest.maximum(closest[:, None]).clamp_min(distances.kthvalue(28).values.median()) + 1e-9
    affinity = (-distances.square() / (2 * 4.0**2)).exp() * ((distances <= limit) | (graph == "full"))
    values, vectors = torch.linalg.eigh(affinity / affinity.sum(0).outer(affinity.sum(0)).sqrt())
    embedding = clustering.spectral_embedding(profiles, 4.0, graph=graph)
    assert_close(embedding.eigenvalues, values.flip(0)[:20], atol=5e-3, rtol=0)
    assert subspace_cosine(embedding.eigenvectors[:, :4], vectors[:, -4:]) > 0.999


@pytest.mark.parametrize("start", ["gray", "random"])
def test_each_boosting_variant_keeps_at_least_as_much_as_the_simpler_one(start):
    shifted, variants = edges_and_flats() + 0.5 * torch.randn(700, 9, 12), ("single", "cascade", "hierarchical")
    configs = [clustering.ClusteringConfig(variant, start=start, tolerance=0) for variant in variants]
    single, cascade, hierarchical = (
        clustering.boosted_clustering(shifted, 2.0, config=each).any(1).sum() for each in configs
    )
    assert 300 < single <= min(cascade, hierarchical)


def test_k_means_finds_separate_clusters():
    members = clustering.k_means(points := blobs(80, 0.2), points[:4])
    assert torch.equal(members.argmax(1), torch.arange(80) % 4)


def test_profiles_are_plain_gradient_or_normalised_and_may_be_one_sided():
    def profile(**settings):
        arguments = shells(lambda radius: radius), SPHERE.vertices[:1], SPHERE.normals()[:1], 2.0, 0
        return single_profiles(*arguments, RayConfig(**settings))[0, 0].tolist()

    assert profile(inward=2, outward=0) == pytest.approx([16, 18, 20], abs=0.02)
    assert profile(inward=0, outward=2, profile="gradient") == pytest.approx([2, 2], abs=0.02)
    assert profile(inward=1, outward=1, profile="normalised") == pytest.approx([-(0.5**0.5), 0, 0.5**0.5], abs=0.02)


def test_the_mpams_force_points_to_the_best_offset_of_the_vertexs_own_modes():
    level = shells(lambda radius: ((radius > 16.5) & (radius < 23.5)).float())
    means = torch.tensor([[1.0, 1, 1, 0, 0], [0, 0, 1, 1, 1]])
    members = torch.tensor([[0, -1], [1, -1], [-1, -1]]).repeat(14, 1)
    prior = NearestMode(
        sampling("mpam"), SPHERE.vertices, SPHERE.faces, means=means, metric=means[:, None], members=members
    )
    assert_close(external_force(prior, level), torch.tensor([3.0, -3, 0]).repeat(14)[:, None] * SPHERE.normals())


@pytest.mark.parametrize(("organ", "expected"), [(1.0, 4.0), (2.0, -3.0)])
def test_the_edge_force_goes_out_through_the_organs_grey_and_in_through_any_other(organ, expected):
    level = shells(lambda radius: (4 * (17 - radius)).sigmoid() + (4 * (24 - radius)).sigmoid())
    prior = EdgePrior(
        sampling("edges"), SPHERE.vertices, SPHERE.faces, mean=torch.tensor(organ), deviation=torch.tensor(0.2)
    )
    assert_close(external_force(prior, level), expected * SPHERE.normals(), atol=1.01, rtol=0)


def test_shape_memory_is_at_rest_in_any_pose_and_size_and_pulls_a_spike_back():
    surface = bean(dtype=torch.float64)
    memory, moved = ShapeMemory(surface, rigidity=10), surface.transformed(pose(scale=1.7, dtype=torch.float64))
    assert_close(memory.targets(moved), moved.vertices, atol=1e-5, rtol=0)
    spiked = surface.with_vertices(surface.vertices + 2 * surface.normals() * (torch.arange(642) == 300)[:, None])
    assert (memory.targets(spiked) - surface.vertices)[300].norm() < 1


@pytest.mark.parametrize("kind", [SimplexDeformation, MatchedDeformation])
def test_a_step_is_alpha_times_the_internal_force_plus_beta_times_the_external(kind):
    level, config = shells(lambda radius: (4 * (23 - radius)).sigmoid()), ForceConfig(0.35, 0.6)
    prior = EdgePrior(
        sampling("edges"), SPHERE.vertices, SPHERE.faces, mean=torch.tensor(1.0), deviation=torch.tensor(0.2)
    )
    mean = bean(1)
    model, external = (
        ShapeModel.learn(mean, [mean.vertices], correspondences=mean.vertices[None]),
        external_force(prior, level),
    )
    twin = kind(model, SPHERE, config)
    targets = twin.targets(SPHERE, external)
    if kind is MatchedDeformation:
        points = twin.estimate.shapes()[0]
        assert_close(
            targets,
            (-torch.cdist(SPHERE.vertices + external, points).square() / (2 * float(twin.sigma) ** 2)).softmax(1)
            @ points,
            atol=1e-3,
            rtol=0,
        )
    (stepped,) = minimise(kind(model, SPHERE, config), [View(prior, [level])], [Search(0, 42, None)])
    assert_close(
        stepped.vertices, SPHERE.vertices + 0.35 * (targets - SPHERE.vertices) + 0.6 * external, atol=1e-4, rtol=0
    )


def test_a_case_can_be_registered_to_the_reference_instead():
    target, grid = remesh(bean(4), 1200), oblique_grid()
    registered = register_surface(ellipsoid(), target, ReferenceConfig(direction="to_reference"))
    assert dice(surface_to_mask(registered, grid), surface_to_mask(target, grid)) > 0.975


@pytest.mark.parametrize("name", ["mpam", "pcap", "ssm"])
def test_each_papers_config_trains_saves_and_improves_a_start(name, dataset, unseen, common):
    path = common / "papers/a.mpam"  # They share its cache of registrations.
    job = parse_job(["--config", str(CONFIGS / f"paper-{name}.yaml")])
    config = replace(job.atlas, reference=replace(QUICK.reference, refinement=1.2), tuning=TuningConfig(steps=1))
    train(replace(job, data=DataConfig(str(dataset)), atlas=config, out=str(path), overwrite=True))
    atlas, (scan, truth) = Atlas.load(path), unseen
    start = truth.with_data(truth.data.roll(2, 0))  # From the true pose, there is next to nothing to improve.
    found = atlas.segment(scan, start)
    atlas.config = replace(atlas.config, stages=(Stage(0, 1, moves="asm"),))
    assert dice(found.mask, truth) > dice(atlas.segment(scan, start).mask, truth) + 0.01
    vertices = found.surface.vertices.clone().requires_grad_()
    assert torch.autograd.grad(atlas.appearance_prior.energy(found.surface.with_vertices(vertices), scan), vertices)[
        0
    ].any()
