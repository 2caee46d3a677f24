import pytest
import torch
from support import as_trimesh, bean, dice, ellipsoid, oblique_grid, pose
from torch.autograd import gradcheck
from torch.testing import assert_close

from torchmpam import InputError, Surface, Volume
from torchmpam.geometry import mask_to_surface, surface_to_mask
from torchmpam.geometry.harmonics import surface_harmonics
from torchmpam.geometry.intersections import crossing_faces, untangle
from torchmpam.geometry.surface import joined
from torchmpam.geometry.transforms import fit_transform, transform_points
from torchmpam.geometry.voxelising import winding_numbers


def test_area_and_volume_match_trimesh():
    surface = bean(dtype=torch.float64).transformed(pose(dtype=torch.float64))
    assert float(surface.volume()) == pytest.approx(as_trimesh(surface).volume)
    assert float(surface.area()) == pytest.approx(as_trimesh(surface).area)


def test_winding_numbers_count_the_balls_that_hold_a_point_less_those_inside_out():
    ball, points = ellipsoid((1, 1, 1), 3), 0.7 * torch.randn(400, 3)
    centres, signs = torch.tensor([[0, 0, 0], [0.5, 0, 0], [0, 0.8, 0.5]]), torch.tensor([1, 1, -1])
    balls = [(ball if sign > 0 else ball.with_vertices(-ball.vertices)) for sign in signs]
    surface = joined([each.with_vertices(each.vertices + at) for each, at in zip(balls, centres, strict=True)])
    distances = torch.cdist(points, centres)
    clear = ((distances - 1).abs() > 0.02).all(1)
    assert winding_numbers(points, surface)[clear].tolist() == ((distances < 1) * signs).sum(1)[clear].tolist()


def test_a_spheres_normals_point_outward_and_are_differentiable():
    sphere = ellipsoid((1, 1, 1), 1, torch.float64)
    assert_close(sphere.normals(), sphere.vertices)
    assert gradcheck(lambda vertices: sphere.with_vertices(vertices).normals(), sphere.vertices.requires_grad_())


def test_an_open_or_miswound_mesh_is_not_closed():
    surface = bean()
    assert surface.topology.is_closed
    assert not Surface(surface.vertices, surface.faces[1:]).topology.is_closed
    assert not Surface(surface.vertices, torch.cat([surface.faces[:1].flip(1), surface.faces[1:]])).topology.is_closed


def test_harmonics_are_the_laplacians_lowest_eigenvectors():
    surface = bean(2, dtype=torch.float64)
    harmonics = surface_harmonics(surface, 9)
    values = torch.linalg.eigvalsh(surface.topology.laplacian(torch.eye(len(harmonics), dtype=torch.float64)))
    assert_close(surface.topology.laplacian(harmonics), harmonics * values[:9])
    assert_close(harmonics.mT @ harmonics / len(harmonics), torch.eye(9, dtype=torch.float64))


@pytest.mark.parametrize("kind", ["rigid", "similarity", "affine"])
def test_a_transform_is_recovered_despite_points_of_no_weight(kind):
    truth = pose(scale=1.0 if kind == "rigid" else 1.3, dtype=torch.float64)
    truth[0, 1] += 0.2 * (kind == "affine")
    source, weights = torch.randn(2, 9, 3, dtype=torch.float64), torch.arange(9.0, dtype=torch.float64)
    target = transform_points(truth, source)
    target[:, 0] += 50
    assert_close(fit_transform(source, target, kind, weights), truth.expand(2, 4, 4))
    assert gradcheck(lambda points: fit_transform(points, target, kind), source.requires_grad_())


def test_a_rigid_fit_never_mirrors():
    points = torch.randn(20, 3)
    assert torch.linalg.det(fit_transform(points, -points, "rigid")) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("shift", [0.0, 45.0, 500.0])
def test_voxelising_matches_a_half_space_test_on_any_grid(device, shift):
    grid, surface = oblique_grid(), ellipsoid(subdivisions=1, dtype=torch.float64)
    surface = surface.with_vertices(surface.vertices + shift)
    centres, normals = surface.face_elements()
    expected = (grid.to(torch.float64).points() @ normals.mT < (centres * normals).sum(-1)).all(-1)
    assert torch.equal(surface_to_mask(surface.to(device), grid).data.cpu(), expected)


def test_voxelising_does_not_leak_through_vertices_on_the_lattice():
    corners = torch.cat([torch.eye(3), -torch.eye(3)])
    faces = [[0, 1, 2], [1, 3, 2], [3, 4, 2], [4, 0, 2], [1, 0, 5], [3, 1, 5], [4, 3, 5], [0, 4, 5]]
    grid = Volume(torch.zeros(13, 13, 13), torch.eye(4))
    mask, distance = surface_to_mask(Surface(4 * corners + 6, faces), grid).data, (grid.points() - 6).abs().sum(-1)
    assert mask[distance < 4].all()
    assert not mask[distance > 4].any()


def test_a_mask_with_an_island_a_cavity_and_a_tunnel_gives_an_even_sphere():
    grid = oblique_grid()
    points, clean = grid.points(), surface_to_mask(bean(), grid)
    tunnel, cavity = points[..., 1:].norm(dim=-1) < 3.5, (points - torch.tensor([3, 0, 20])).norm(dim=-1) < 7
    island = (points - torch.tensor([-35, 30, 0])).norm(dim=-1) < 5
    surface = mask_to_surface(grid.with_data(clean.data & ~tunnel & ~cavity | island), vertices=1500)
    mesh, edges = as_trimesh(surface), surface.edge_lengths()
    assert mesh.is_volume
    assert (mesh.euler_number, mesh.body_count) == (2, 1)
    assert len(surface.vertices) == pytest.approx(1500, rel=0.15)
    assert edges.std() < 0.15 * edges.mean()
    assert dice(surface_to_mask(surface, grid), clean) > 0.97


def test_a_ring_keeps_its_hole():
    grid = oblique_grid()
    x, y, z = grid.points().unbind(-1)
    assert mask_to_surface(grid.with_data((x.hypot(y) - 30).hypot(z) < 9), 1000).topology.genus == 1


def test_a_mask_that_fills_its_grid_is_closed():
    assert as_trimesh(mask_to_surface(Volume(torch.ones(10, 12, 8), torch.eye(4)), 500)).is_volume


def test_an_empty_mask_has_no_surface():
    with pytest.raises(InputError, match="empty"):
        mask_to_surface(oblique_grid())


def pushed_through(surface, depth):
    """The top pressed down, through the bottom if it is deep."""
    x, y, z = surface.vertices.unbind(-1)
    return surface.with_vertices(torch.stack([x, y - depth * (y > 0) * (-(x**2 + z**2) / 200).exp(), z], -1))


def naive_crossings(surface):
    """Möller and Trumbore's test of every edge against every face."""
    a, b, c = surface.vertices[surface.faces].unbind(1)
    crossing = torch.zeros(len(a), dtype=torch.bool)
    for edge in surface.topology.edges:
        start, stop = surface.vertices[edge]
        system = torch.stack([b - a, c - a, (start - stop).expand_as(a)], -1)
        u, v, t = torch.linalg.solve_ex(system, start - a).result.unbind(-1)
        shared = torch.isin(surface.faces, edge).sum(1)
        hit = (u > 0) & (v > 0) & (u + v < 1) & (t > 0) & (t < 1) & (shared == 0)
        crossing |= hit | (shared == 2) & hit.any()
    return crossing


@pytest.mark.parametrize("jitter", [0.3, 3.0])
def test_crossing_faces_match_a_naive_search(jitter):
    surface = pushed_through(ellipsoid(subdivisions=2, dtype=torch.float64), 55)
    surface = surface.with_vertices(surface.vertices + jitter * torch.randn_like(surface.vertices))
    assert crossing_faces(surface).any()
    assert torch.equal(crossing_faces(surface), naive_crossings(surface))


def test_a_crumple_that_pushing_cannot_undo_is_ironed_out_and_the_fit_is_kept(monkeypatch):
    monkeypatch.setattr("torchmpam.geometry.intersections._repaired", lambda surface: None)
    start = ellipsoid(subdivisions=4)
    is_cap = start.vertices[:, 2:] > 36
    fit = start.with_vertices(1.2 * start.vertices + 3 * is_cap * torch.randn_like(start.vertices))
    freed, is_far = untangle([start, fit]), start.vertices[:, 2] < 0
    assert crossing_faces(fit).any()
    assert not crossing_faces(freed).any()
    assert torch.equal(freed.vertices[is_far], fit.vertices[is_far])


def test_untangling_frees_a_surface_and_leaves_the_rest_of_it(device):
    path = [pushed_through(ellipsoid().to(device), depth) for depth in range(0, 60, 5)]
    freed = untangle(path)
    assert crossing_faces(path[-1]).any()
    assert not naive_crossings(freed.to("cpu", torch.float64)).any()
    assert (freed.vertices - path[-1].vertices).norm(dim=1).median() < 0.1
    assert torch.equal(untangle(path[:3]).vertices, path[2].vertices)
