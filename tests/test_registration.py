import pycpd
import pytest
import torch
from support import bean, dice, ellipsoid, oblique_grid, pose
from torch.autograd import gradcheck
from torch.testing import assert_close

from torchmpam import InputError
from torchmpam.geometry import mask_to_surface, remesh, surface_to_mask
from torchmpam.geometry.intersections import crossing_faces
from torchmpam.geometry.transforms import transform_points
from torchmpam.io import Organ, read_mask
from torchmpam.registration import build_reference, currents_distance, em_icp, gmm_rigid, register_surface
from torchmpam.registration.currents import GriddedCurrents


def error(matrix, truth, points):
    return float((transform_points(matrix, points) - transform_points(truth, points)).norm(dim=-1).mean())


def test_mixtures_are_aligned_in_a_batch_despite_outliers(device):
    source, truth = bean().vertices.to(device), torch.stack([pose(), pose((-0.3, 0.2, 0))]).to(device)
    target = transform_points(truth, torch.cat([source[torch.randperm(len(source))], source[:20] + 150]))
    alignment = gmm_rigid(source, target, iterations=300, tolerance=1e-4)
    assert alignment.converged
    assert error(alignment.matrix, truth, source) < 0.5


@pytest.mark.parametrize("transform", ["rigid", "similarity", "affine"])
def test_em_icp_recovers_a_transform_between_different_samples(device, transform):
    truth = pose(scale=1.0 if transform == "rigid" else 1.25)
    if transform == "affine":
        truth[:3, :3] @= torch.tensor([[1.15, 0.1, 0], [0, 0.9, 0.05], [0, 0, 1]])
    source, target = remesh(bean(4), 2000).vertices, transform_points(truth, remesh(bean(4), 2600).vertices)
    alignment = em_icp(source.to(device), target.to(device), transform)
    assert alignment.converged
    assert error(alignment.matrix.cpu(), truth, source) < 0.7


def test_em_icp_does_not_drift_on_sparse_random_samples_of_a_liver(shared):
    mask = read_mask(shared / "data/abdomen-ct/labelsTr/ct_07.nii.gz", Organ([1]))
    points, truth = mask_to_surface(mask, 9000).vertices, pose(scale=1.1)
    source, other = points[torch.randperm(len(points))[:6000]].chunk(2)
    assert error(em_icp(source, transform_points(truth, other), "affine").matrix, truth, source) < 1.2


def test_affine_em_icp_is_as_accurate_as_pycpd():
    source, truth = bean(dtype=torch.float64).vertices, pose(scale=1.1, shift=(5, 0, 9), dtype=torch.float64)
    target = transform_points(truth, source) + 0.3 * torch.randn_like(source)
    peer = torch.from_numpy(pycpd.AffineRegistration(X=target.numpy(), Y=source.numpy()).register()[0])
    peer_error = float((peer - transform_points(truth, source)).norm(dim=1).mean())
    assert error(em_icp(source, target, "affine").matrix, truth, source) < peer_error + 0.1


def test_em_icp_names_bad_input():
    with pytest.raises(InputError, match="'elastic'"):
        em_icp(torch.randn(9, 3), torch.randn(9, 3), "elastic")
    with pytest.raises(InputError, match=r"\(9, 2\)"):
        em_icp(torch.randn(9, 2), torch.randn(9, 3))


def test_currents_match_their_formula():
    first, second = bean(0, dtype=torch.float64), ellipsoid(subdivisions=1, dtype=torch.float64)

    def product(one, other):
        (centres, normals), (other_centres, other_normals) = one.face_elements(), other.face_elements()
        return ((-torch.cdist(centres, other_centres).square() / 15**2).exp() * (normals @ other_normals.mT)).sum()

    expected = product(first, first) - 2 * product(first, second) + product(second, second)
    assert_close(currents_distance(first, second, 15.0), expected)


def test_gridded_currents_match_the_exact_ones_in_value_and_gradient():
    source, target = bean(dtype=torch.float64), ellipsoid(dtype=torch.float64)
    gridded = GriddedCurrents(target, 12.0, torch.cat([source.vertices, target.vertices]))
    source.vertices.requires_grad_()
    values = gridded(source), currents_distance(source, target, 12.0)
    gradients = [torch.autograd.grad(value, source.vertices)[0].flatten() for value in values]
    assert_close(*values, rtol=0.05, atol=0)
    assert torch.cosine_similarity(*gradients, 0) > 0.95
    small = bean(0, dtype=torch.float64).transformed(pose(shift=(1, 2, 3), dtype=torch.float64))
    assert gradcheck(lambda points: gridded(small.with_vertices(points)), small.vertices.requires_grad_(), atol=1e-2)


def test_registration_reaches_a_target_of_another_topology_without_folding(device):
    target, grid = remesh(bean(4, bend=1.5), 1200).transformed(pose(shift=(-5, 0, 0))), oblique_grid()
    registered = register_surface(ellipsoid().to(device), target.to(device)).to("cpu")
    assert dice(surface_to_mask(registered, grid), surface_to_mask(target, grid)) > 0.985
    assert not crossing_faces(registered).any()


def test_the_reference_is_the_mean_shape():
    surfaces = [remesh(ellipsoid((x, 20, 40)), 700) for x in (20, 40)]
    reference = build_reference(
        [surface.transformed(pose((0, 0, 0), (9 * k, 0, 50))) for k, surface in enumerate(surfaces)]
    )
    assert reference.topology.is_closed
    assert_close(reference.vertices.amax(0), torch.tensor([30.0, 20, 40]), atol=1.2, rtol=0)
