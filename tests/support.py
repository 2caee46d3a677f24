"""Shapes, grids and settings that many tests use."""

import csv
import json
from pathlib import Path

import msgspec
import torch
import trimesh

from torchmpam import Surface, Volume
from torchmpam.cli import main
from torchmpam.geometry.transforms import homogeneous, rotation_matrix
from torchmpam.priors import ShapeConfig, ShapeModel
from torchmpam.runs.demo import SMALL

QUICK = SMALL
STORED_ATLAS = Path(__file__).parent / "stored/format-2.safetensors"


def ellipsoid(radii=(30.0, 20.0, 40.0), subdivisions=3, dtype=torch.float32):
    sphere = trimesh.creation.icosphere(subdivisions)
    return Surface(torch.tensor(sphere.vertices, dtype=dtype) * torch.tensor(radii, dtype=dtype), sphere.faces.copy())


def bean(subdivisions=3, bend=1.0, dtype=torch.float32):
    """A shape without any symmetry."""
    surface = ellipsoid(subdivisions=subdivisions, dtype=dtype)
    x, y, z = surface.vertices.unbind(-1)
    return surface.with_vertices(torch.stack([x + bend * z**2 / 100, y * (1 + z / 120) + x**2 / 150, z], -1))


def pose(turn=(0.2, -0.1, 0.3), shift=(40.0, -25.0, 300.0), scale=1.0, dtype=torch.float32):
    return homogeneous(rotation_matrix(torch.tensor(turn, dtype=dtype)) * scale, torch.tensor(shift, dtype=dtype))


BENDS = (0.4, 0.7, 1.0, 1.3, 1.6)


def family(subdivisions=3, dtype=torch.float32):
    poses = [pose((0.05 * k, 0, 0.1), (20 * k, 0, 0), dtype=dtype) for k in range(len(BENDS))]
    return [bean(subdivisions, bend, dtype).transformed(each) for bend, each in zip(BENDS, poses, strict=True)]


def learned(subdivisions=3, dtype=torch.float32, smooth_modes=30):
    shapes = torch.stack([surface.vertices for surface in family(subdivisions, dtype)])
    return ShapeModel.learn(
        bean(subdivisions, dtype=dtype), list(shapes), ShapeConfig(smooth_modes=smooth_modes), shapes
    )


def oblique_grid(shape=(60, 50, 40), spacing=(1.7, -2.1, 2.6)):
    """Turned, sheared and left-handed, with its centre at the origin."""
    linear = rotation_matrix(torch.tensor([0.3, 0.1, -0.2])) @ (
        torch.tensor(spacing).diag() + 0.2 * torch.eye(3).roll(1, 0)
    )
    return Volume(torch.zeros(shape), homogeneous(linear, -linear @ (torch.tensor(shape) - 1.0) / 2))


def reordered(volume, order, flips):
    """The same voxels in the same places, stored along other axes."""
    data, affine = volume.data.permute(*order), volume.affine[:, [*order, 3]].clone()
    for axis in flips:
        affine[:, 3] += affine[:, axis] * (data.shape[axis] - 1)
        affine[:, axis] *= -1
    return Volume(data.flip(list(flips)).contiguous(), affine)


def dice(first, second):
    first, second = first.data.bool().cpu(), second.data.bool().cpu()
    return float(2 * (first & second).sum() / (first.sum() + second.sum()))


def as_trimesh(surface):
    return trimesh.Trimesh(surface.vertices.numpy(force=True), surface.faces.numpy(force=True), process=False)


def run(*words):
    return main([str(word) for word in words])


def results(folder):
    return json.loads((folder / "results.json").read_text())


def table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines(keepends=True)))


def config_file(path, config):
    path.write_bytes(msgspec.yaml.encode({"atlas": config}))
    return path
