import pytest
import torch
from support import bean, learned, pose
from torch.testing import assert_close

from torchmpam.geometry.surface import stacked
from torchmpam.priors import ShapeConfig, ShapeModel
from torchmpam.priors.shape.basis import ShapeBasis
from torchmpam.priors.shape.plausibility import left_out_energy, plausibility
from torchmpam.priors.shape.posterior import Conditioning


def varied(count, spread):
    """A model of beans that are each warped at random, and twenty more such beans."""
    mean = bean()
    warps = torch.randn(count + 20, 3, 3, generator=torch.Generator().manual_seed(0))
    shapes, others = (mean.vertices + spread * (mean.vertices / 20).cos() @ warps).split([count, 20])
    return ShapeModel.learn(mean, list(shapes), ShapeConfig(smooth_modes=30), shapes), mean.with_vertices(others)


def test_a_shape_of_the_family_is_plausible_in_any_pose_and_size_and_half_of_it_is_not():
    whole = bean(bend=0.85)
    half = whole.with_vertices(whole.vertices.minimum(torch.tensor([99.0, 99.0, 0.0])))
    values = plausibility(learned(), stacked([whole, whole.transformed(pose(scale=1.5)), half]))
    assert_close(values[0], values[1], rtol=1e-3, atol=0)
    assert values[0] > 1
    assert values[2] < 0.5


def test_more_is_allowed_of_an_organ_whose_training_shapes_differ_more():
    (steady, _), (variable, others) = varied(8, 1.0), varied(8, 8.0)
    assert plausibility(steady, others).median() < 0.6
    assert (1 / plausibility(variable, others)).mean() == pytest.approx(1, abs=0.2)


def test_a_model_of_one_shape_allows_some_change():
    model, others = varied(1, 1.0)
    assert 1 < plausibility(model, others).min() < plausibility(model, model.reference)


@pytest.mark.parametrize(("count", "tolerance"), [(2, 0.001), (6, 0.2)])
def test_the_left_out_energy_is_about_that_of_leaving_each_shape_out(count, tolerance):
    model, _ = varied(count, 3.0)
    basis, modes, precision = model.basis(), len(model.modes), 1e-3
    centred = torch.linalg.qr(torch.cat([torch.ones(count, 1), torch.randn(count, modes)], 1)).Q[:, 1:]
    offsets, energies = basis.displacements(count**0.5 * centred), []
    for k, own in enumerate(offsets):
        rest = torch.cat([offsets[:k], offsets[k + 1 :]])
        others = ShapeBasis((rest - rest.mean(0)) / count**0.5, basis.fields)
        seen = precision * others.transposed(gap := own - rest.mean(0))
        explained = seen @ torch.linalg.solve(torch.eye(len(seen)) + precision * others.gram(), seen)
        energies.append((precision * gap.square().sum() - explained) / 2)
    fit = Conditioning(model.reference, basis).on_vertices(model.mean, precision)
    assert_close(left_out_energy(fit, modes), torch.stack(energies).mean(), rtol=tolerance, atol=0)


def test_plausibility_passes_gradcheck():
    model, surface = learned(1, torch.float64, smooth_modes=8), bean(1, 0.5, torch.float64)
    vertices = surface.vertices.requires_grad_()
    assert torch.autograd.gradcheck(lambda each: plausibility(model, surface.with_vertices(each)), vertices)
