import csv

import pytest
import torch
import trimesh
from sklearn.decomposition import PCA
from support import as_trimesh, bean, learned, oblique_grid, pose
from torch.testing import assert_close

from torchmpam import Atlas, InputError, ShapeModel, read_surface, write_surface, write_volume
from torchmpam.cli import main
from torchmpam.geometry import surface_to_mask
from torchmpam.geometry.distances import closest_points, surface_distance
from torchmpam.geometry.transforms import transform_points
from torchmpam.priors.shape.quality import shape_curves


def test_closest_points_match_a_search_of_every_face():
    surface, points = bean(2, dtype=torch.float64), 25 * torch.randn(200, 3, dtype=torch.float64)
    theirs = trimesh.proximity.closest_point_naive(as_trimesh(surface), points.numpy())[1]
    errors = (points - closest_points(points, surface)[0]).norm(dim=1) - torch.tensor(theirs)
    assert errors.abs().quantile(0.95) < 1e-6
    assert errors.abs().max() < 0.2


def test_log_prob_is_the_density_of_the_dense_gaussian():
    model, mesh = learned(1, torch.float64, 6), bean(1, 1.4, torch.float64)
    basis = model.basis().displacements(torch.eye(model.n_coefficients).double()).flatten(1)
    noise = (model.config.noise * model.radius) ** 2 * len(model.mean) / model.config.independent_points
    normal = torch.distributions.MultivariateNormal(model.mean.flatten(), basis.mT @ basis + noise * torch.eye(126))
    unposed = transform_points(model.encode(mesh)[0].inverse(), mesh.vertices)
    assert_close(model.log_prob(mesh), normal.log_prob(unposed.flatten()), rtol=1e-4, atol=0)


def test_the_posterior_given_landmarks_is_gaussian_process_regression():
    model, index = learned(1, torch.float64, 6), torch.tensor([0, 5, 9, 20])
    points = model.mean[index] + 3 * torch.randn(4, 3).double()
    posterior = model.posterior(points, index, noise=0.5, pose=torch.eye(4))
    basis = model.basis().displacements(torch.eye(model.n_coefficients).double())
    every, seen = basis.flatten(1), basis[:, index].flatten(1)
    gain = every.mT @ seen @ (seen.mT @ seen + 0.25 * torch.eye(12)).inverse()
    covariance = (every.mT @ every - gain @ seen.mT @ every).view(42, 3, 42, 3)
    normals, mean = posterior.mean.normals(), posterior.mean.vertices
    assert_close(mean, model.mean + (gain @ (points - model.mean[index]).flatten()).view(-1, 3), atol=1e-5, rtol=0)
    deviations = torch.einsum("vc,vcvd,vd->v", normals, covariance, normals).sqrt()
    assert_close(posterior.deviations(), deviations, atol=1e-5, rtol=0)
    assert_close(((posterior.sample(4000).vertices - mean) * normals).sum(-1).std(0), deviations, atol=0, rtol=0.06)


def test_a_partial_surface_is_completed(device):
    model, whole = learned().to(device), bean(4, 1.5).transformed(pose((0.1, 0, -0.1))).to(device)
    kept = whole.vertices[:, 2] > whole.vertices[:, 2].quantile(0.35)
    posterior = model.posterior(whole.vertices[kept])
    seen = posterior.mean.vertices[:, 2] > whole.vertices[kept, 2].min()
    assert surface_distance(posterior.mean, whole) < 0.8
    assert posterior.deviations()[~seen].mean() > 2 * posterior.deviations()[seen].mean()
    with pytest.raises(InputError, match="4 or more without a pose"):
        model.posterior(whole.vertices[:2], [0, 1])


def test_the_curves_match_scikit_learns_pca():
    shapes = torch.randn(7, 20, 3, dtype=torch.float64) * torch.tensor([3.0, 2, 1])
    curves, flat = shape_curves(shapes, 3), shapes.flatten(1)
    assert_close(curves.compactness.numpy(), PCA(3).fit(flat).explained_variance_ratio_.cumsum())
    fits = [PCA(2).fit(flat[torch.arange(7) != k]) for k in range(7)]
    rebuilt = torch.stack([torch.tensor(fit.inverse_transform(fit.transform(flat))[k]) for k, fit in enumerate(fits)])
    assert_close(curves.generalisation[1], (rebuilt.view_as(shapes) - shapes).norm(dim=-1).mean())
    fit = PCA(3).fit(flat)
    draws = torch.tensor(fit.inverse_transform(torch.randn(2000, 3).numpy() * (fit.explained_variance_ * 6 / 7) ** 0.5))
    nearest = (draws.view(-1, 1, 20, 3) - shapes).norm(dim=-1).mean(-1).amin(1)
    assert_close(curves.specificity[2], nearest.mean(), rtol=0.05, atol=0)


def test_a_model_is_learned_from_masks_and_meshes_with_one_side_mirrored(tmp_path):
    shapes, grid = {"a": bean(3, 0.6), "=b": bean(3, 1.0), "c_R": bean(3, 1.4).mirrored()}, oblique_grid((60, 60, 50))
    write_surface(shapes["a"], tmp_path / "in/a.stl")
    for name in ("=b", "c_R"):
        write_volume(surface_to_mask(shapes[name], grid), tmp_path / f"in/{name}.nii.gz")
    (tmp_path / "quick.yaml").write_text("atlas: {reference: {vertices: 500, rounds: 1}, shape: {smooth_modes: 20}}")
    out, command = tmp_path / "out", ["shapes", str(tmp_path / "in"), "--config", str(tmp_path / "quick.yaml")]
    assert main([*command, "--out", str(out), "--mirror", "*_L"]) == 1
    assert main([*command, "--out", str(out), "--mirror", "*_r"]) == 0

    model, rows = ShapeModel.load(out / "model.ssm"), list(csv.DictReader((out / "coefficients.csv").open()))
    first_mode = {row["case"]: float(row["mode_1"]) for row in rows}
    assert first_mode["a"] * first_mode["c_R"] < -1 and abs(first_mode["'=b"]) < 0.4
    points = [[float(row[axis]) for axis in "ras"] for row in csv.DictReader((out / "points.csv").open())]
    mesh = read_surface(out / "meshes/c_R.ply")
    assert_close(torch.tensor(points[-len(model.mean) :]), mesh.vertices, atol=1e-3, rtol=0)
    assert surface_distance(mesh, shapes["c_R"]) < 0.5
    assert len((out / "curves.csv").read_text().splitlines()) == 2
    with pytest.raises(InputError, match="shape model alone"):
        Atlas.load(out / "model.ssm")


def test_a_shape_model_is_read_from_an_atlas_too(atlas, atlas_path):
    assert_close(ShapeModel.load(atlas_path).state_dict(), atlas.shape_prior.state_dict())
