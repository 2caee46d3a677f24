"""Several organs in one scan."""

from collections.abc import Mapping
from pathlib import Path

import torch

from torchmpam.atlas import Atlas, Segmentation
from torchmpam.errors import InputError
from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.runs import default_device


def atlas_files(path: Path) -> list[Path]:
    """One atlas file, or all those in a folder."""
    paths = sorted(each for each in path.glob("[!.]*.mpam") if each.is_file()) if path.is_dir() else [path]
    if not paths:
        raise InputError(f"{path}: holds no .mpam file; give an atlas, or a folder of them, first")
    return paths


def load_atlases(path: Path) -> dict[str, Atlas]:
    """Those of :func:`atlas_files`, by their files' names, on a GPU if there is one."""
    atlases = {each.stem: Atlas.load(each).to(default_device()) for each in atlas_files(path)}
    if len({atlas.channels for atlas in atlases.values()}) > 1:
        raise InputError(f"{path}: its atlases need different numbers of channels; use them one at a time")
    return atlases


def label_values(atlases: Mapping[str, Atlas]) -> dict[str, int]:
    """The data set's own number for each organ; or, if two share one, 1, 2, 3 and so on."""
    values = {name: atlas.summary.value for name, atlas in atlases.items()}
    return values if len(set(values.values())) == len(values) else {name: n for n, name in enumerate(values, 1)}


def label_map(results: Mapping[int, Segmentation]) -> Volume:
    """Join results for one scan, by their label values. A voxel that two claim goes to the one that it is deeper in."""
    grid = next(iter(results.values())).mask
    labels = torch.zeros_like(grid.data, dtype=torch.uint8 if max(results) < 256 else torch.int32)
    shared = torch.zeros_like(grid.data)
    for value, result in results.items():
        shared |= result.mask.data & labels.bool()
        labels.masked_fill_(result.mask.data, value)
    voxels = shared.nonzero()
    if len(voxels):
        points = transform_points(grid.affine.to(voxels.device), voxels.double()).float()
        deepest = torch.full_like(points[:, 0], -1)
        for value, result in results.items():
            if result.surface is not None:
                vertices = result.surface.vertices.float()
                depth = (points - vertices[nearest(points, vertices)]).norm(dim=1)
                wins = result.mask.data[voxels.unbind(1)] & (depth > deepest)
                labels[voxels[wins].unbind(1)], deepest = value, depth.where(wins, deepest)
    return grid.with_data(labels)
