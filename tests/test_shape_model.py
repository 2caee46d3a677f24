import pytest
import torch
import trimesh
from support import BENDS, bean, family, learned, pose
from torch.autograd import gradcheck
from torch.testing import assert_close

from torchmpam.geometry import remesh
from torchmpam.priors import ShapeModel
from torchmpam.priors.shape import learning
from torchmpam.priors.shape.deformations import ModelDeformation, NormalDeformation
from torchmpam.priors.terms import LocalEnergy


@pytest.fixture(scope="module")
def model():
    return learned()


@pytest.mark.parametrize(
    "update",
    [
        lambda estimate, matches: learning.update_poses(estimate, matches, "affine"),
        lambda estimate, matches: learning.update_coefficients(estimate, matches, 3.0),
        learning.update_mean,
        learning.update_modes,
    ],
    ids=["poses", "coefficients", "mean", "modes"],
)
def test_each_update_lowers_the_criterion(update):
    observations = [surface.vertices + torch.randn_like(surface.vertices) for surface in family(3, torch.float64)]
    estimate = learning.learn_shapes(observations, bean(2, dtype=torch.float64).vertices, [5.0], modes=2)
    updated = update(estimate, learning.expectation(observations, estimate.shapes(), 3.0))
    assert learning.criterion(updated, observations, 3.0) < learning.criterion(estimate, observations, 3.0) - 1e-3


def test_the_one_true_mode_is_learned_without_correspondences(device):
    observations = [remesh(surface, 900 + 100 * k).vertices.to(device) for k, surface in enumerate(family(4))]
    template = remesh(bean(4), 400).vertices.to(device)
    estimate = learning.learn_shapes(observations, template, [4.0, 3.5, 3.0, 2.5, 2.5, 2.0, 2.0], 3, "rigid")
    modes = estimate.modes.flatten(1).cpu()
    assert torch.stack([estimate.coefficients[:, 0].cpu(), torch.tensor(BENDS)]).corrcoef()[0, 1].abs() > 0.98
    assert estimate.spreads[0] > 1.5 * estimate.spreads[1]
    assert_close(modes @ modes.mT, torch.eye(3), atol=1e-4, rtol=0)
    for shape, points in zip(estimate.shapes(), observations, strict=True):
        assert torch.cdist(shape, points).amin(1).mean() < 1.5


def test_rings_are_learned_from_bare_points():
    def ring(radius, sections):
        return torch.tensor(trimesh.creation.torus(radius, 8, sections, 12).vertices, dtype=torch.float32)

    radii = [27.0, 29.0, 31.0, 33.0]
    observations = [ring(radius, 50 + 7 * k) for k, radius in enumerate(radii)]
    estimate = learning.learn_shapes(observations, ring(30, 32), [4.0] * 6 + [3.0] * 6 + [2.0] * 6, 1, "rigid")
    assert_close(estimate.shapes()[..., :2].norm(dim=-1).mean(1), torch.tensor(radii), atol=0.5, rtol=0)


def test_projecting_a_sample_returns_it_in_any_pose(model):
    samples = model.sample(3).transformed(pose(scale=1.4))
    assert (model.project(samples).vertices - samples.vertices).norm(dim=-1).max() < 0.2


def test_energy_ignores_pose_and_grows_with_strangeness(model):
    typical = bean(bend=1.3)
    spiky = typical.with_vertices(typical.vertices + 2 * torch.randn_like(typical.vertices))
    assert_close(model.energy(typical.transformed(pose(scale=2.0))), model.energy(typical), atol=1e-2, rtol=1e-2)
    assert model.energy(typical) < model.energy(bean(bend=3.0)) < model.energy(spiky)


def test_a_mesh_of_another_topology_is_projected_and_judged(model):
    other = remesh(bean(4, bend=1.4), 1500).transformed(pose())
    dented = other.with_vertices(other.vertices + 4 * other.normals() * (other.vertices[:, :1] / 3).sin())
    projected = model.project(other)
    assert projected.corresponds_to(model.reference)
    assert torch.cdist(projected.vertices, other.vertices).amin(1).mean() < 1.3
    assert float(projected.volume() / other.volume()) == pytest.approx(1, abs=0.04)
    assert model.energy(dented) > 2 * model.energy(other)


def test_energy_is_differentiable_in_the_vertices():
    model, surface = learned(1, torch.float64, 6), bean(1, 1.2, torch.float64)
    assert gradcheck(lambda vertices: model.energy(surface.with_vertices(vertices)), surface.vertices.requires_grad_())


def test_one_shape_gives_a_model_of_smooth_modes():
    model, target = ShapeModel.learn(bean(), [bean().vertices], correspondences=bean().vertices[None]), bean(bend=1.5)
    assert len(model.modes) == 0
    assert (model.project(target).vertices - target.vertices).norm(dim=1).mean() < 0.2


def test_the_basis_agrees_with_its_dense_matrix(model):
    basis, directions = model.basis(), torch.randn(50, 3)
    dense = basis.displacements(torch.eye(model.n_coefficients)).double()
    assert_close(basis.gram().double(), dense.flatten(1) @ dense.flatten(1).mT, atol=0.5, rtol=1e-4)
    assert_close(basis.along(directions).double(), (dense[:, :50] * directions).sum(-1).mT, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("free", [False, True])
def test_a_preconditioner_inverts_the_gauss_newton_matrix(free):
    model = learned(1, torch.float64, 6)
    surface = model.reference.transformed(pose(dtype=torch.float64))
    deformation = NormalDeformation(surface, 0.5, 0.2) if free else ModelDeformation(model, surface)
    normals, stiffness = surface.normals(), torch.rand(len(surface.vertices), dtype=torch.float64)

    descent = deformation.descent(surface, LocalEnergy(None, stiffness))

    def energy(parameters):
        moves = ((deformation.surface(parameters).vertices - surface.vertices) * normals).sum(-1)
        return descent.internal(parameters) + (stiffness * moves.square()).sum() / 2

    step = torch.randn_like(deformation.start)
    gradient = torch.autograd.functional.hessian(energy, deformation.start) @ step
    assert_close(descent.scaled(gradient), step, atol=0.05, rtol=0.05)
