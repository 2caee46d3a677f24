import inspect
import runpy
import subprocess
from pathlib import Path

import numpy as np
import torch
from support import bean, dice
from torch.testing import assert_close

from torchmpam import nn
from torchmpam.geometry import remesh, surface_to_mask
from torchmpam.geometry.resampling import downsample
from torchmpam.priors import MeshesLoss
from torchmpam.registration import register_currents
from torchmpam.segmentation import Stage

ORACLE = """
import sys, numpy, torch
from pytorch3d.structures import Meshes
given = numpy.load(sys.argv[1])
mesh = Meshes([torch.tensor(given["vertices"])], [torch.tensor(given["faces"])])
laplacian = mesh.laplacian_packed().mm(mesh.verts_packed())
numpy.savez(sys.argv[1], normals=mesh.verts_normals_packed(), laplacian=laplacian, area=mesh.faces_areas_packed().sum())
"""


def test_normals_laplacian_and_area_match_pytorch3d(pytorch3d_env, tmp_path):
    surface, path = bean(), tmp_path / "mesh.npz"
    np.savez(path, vertices=surface.vertices.numpy(), faces=surface.faces.numpy())
    subprocess.run([pytorch3d_env / "bin" / "python", "-c", ORACLE, path], check=True)
    theirs, degree = np.load(path), surface.faces.flatten().bincount()[:, None]
    assert_close(surface.normals().numpy(), theirs["normals"])
    assert_close(
        (-surface.topology.laplacian(surface.vertices) / degree).numpy(), theirs["laplacian"], atol=1e-4, rtol=0
    )
    assert_close(surface.area().numpy(), theirs["area"])


def test_energies_take_meshes_of_mixed_sizes_and_keep_the_gradient(meshes_type, atlas, unseen, result):
    surfaces = [result.surface, remesh(result.surface, 600)]
    vertices = [surface.vertices.clone().requires_grad_() for surface in surfaces]

    def energy(mesh):
        return atlas.shape_prior.energy(mesh) + atlas.appearance_prior.energy(mesh, unseen[0])

    energies = energy(meshes_type(vertices, [surface.faces for surface in surfaces]))
    assert_close(energies, torch.stack([energy(surface) for surface in surfaces]))
    assert all(each.isfinite().all() and each.any() for each in torch.autograd.grad(energies.sum(), vertices))


def test_meshes_come_back_as_meshes(meshes_type, atlas, unseen, result):
    mesh = meshes_type([result.surface.vertices + 3], [result.surface.faces])
    found = atlas.segment(unseen[0], start=mesh).surface
    for returned in (found, remesh(mesh, 400), atlas.shape_prior.project(mesh), register_currents(mesh, found)):
        assert isinstance(returned, meshes_type)
    assert dice(surface_to_mask(found, unseen[0]), unseen[1]) > 0.96


def test_a_pytorch3d_loss_is_an_energy_term(meshes_type, atlas, unseen, result):
    # The package `pytorch3d.loss` needs the compiled extension, but this file of it does not.
    path = Path(inspect.getfile(meshes_type)).parents[1] / "loss/mesh_edge_loss.py"
    edge_loss = runpy.run_path(str(path))["mesh_edge_loss"]
    taut = atlas.segment(unseen[0], result.surface, terms=[MeshesLoss(edge_loss, 500.0)]).surface
    assert_close(MeshesLoss(edge_loss).energy(taut, unseen[0]), taut.edge_lengths().square().mean())
    assert taut.edge_lengths().mean() < 0.97 * result.surface.edge_lengths().mean()


def test_layers_and_shape_tools_take_meshes_of_mixed_sizes(meshes_type, atlas, unseen, result):
    surfaces, scan = [result.surface, remesh(result.surface, 500)], downsample(unseen[0], 5.0)
    meshes = meshes_type([each.vertices for each in surfaces], [each.faces for each in surfaces])
    images, layer = scan.channels.expand(2, 1, -1, -1, -1), nn.SegmentationLayer(atlas, [Stage(0, 1, 2.0, vertices=50)])
    for loss in (nn.AppearanceLoss(atlas), nn.SoftVoxeliser()):
        assert_close(loss(meshes, images, scan.affine), loss(surfaces, images, scan.affine))
    assert_close(atlas.shape_prior.log_prob(meshes), atlas.shape_prior.log_prob(surfaces))
    assert isinstance(layer(images, scan.affine, meshes), meshes_type)
    assert_close(atlas.shape_prior.posterior(meshes[1]).pose, atlas.shape_prior.posterior(surfaces[1]).pose)
