"""One case as the report shows it: the voxels around what was found, and the surfaces painted by their uncertainty."""

import base64
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchmpam.geometry.resampling import resample_mask
from torchmpam.geometry.transforms import homogeneous, transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.io.files import write_text
from torchmpam.io.segments import Segment
from torchmpam.runs import pictures
from torchmpam.segmentation.result import Finding, Segmentation

_MOST_VOXELS = 256  # Along an axis.
_MARGIN = 0.2  # Of the result's width.
_RED = 0.12  # The uncertainty that is painted red, in radii.


def write_slices(
    path: Path, scan: Volume, result: Segmentation, segments: Mapping[str, Segment], reference: Volume | None
) -> None:
    """As a script, which is all that a page opened from disk may load."""
    found = {name: each for name, each in result.structures.items() if each.status != "not_found"}
    points = (torch.cat([each.surface.vertices for each in found.values()]) if found else scan.corners).cpu()
    margin = _MARGIN * float((points.amax(0) - points.amin(0)).max())
    grey, labels = (_thinned(each.around(points, margin)) for each in (scan.with_data(scan.channels[0]), result.labels))
    content: dict[str, Any] = {
        "shape": grey.shape,
        "spacing": grey.spacing.tolist(),
        "slices": _mosaic(grey),
        "labels": _packed(labels),
        "reference": reference and _packed(resample_mask(_thinned(reference.around(points, margin)), grey)),
        "structures": [
            {"name": name, "value": each.value, "colour": segments[name].colour, "place": _least_sure(each, grey)}
            for name, each in found.items()
        ],
    }
    if found:
        red = max(_RED * max(float(each.surface.radius()) for each in found.values()), 2.5 * float(scan.spacing.min()))
        painted = [(each.surface, pictures.heat(_uncertainty(each) / red)) for each in found.values()]
        views = [pictures.surface_picture(painted, view) for view in (pictures.FRONT, pictures.BACK)]
        content |= {"red": red, "surfaces": [(each.view.name, each.source) for each in views]}
    write_text(path, f"document.currentScript.show({json.dumps(content)});\n")


def _thinned(volume: Volume) -> Volume:
    x, y, z = steps = [math.ceil(size / _MOST_VOXELS) for size in volume.shape]
    affine = volume.affine @ homogeneous(torch.tensor(steps).double().diag(), torch.zeros(3).double())
    return Volume(volume.data[::x, ::y, ::z].cpu(), affine).in_world_order()


def _mosaic(scan: Volume) -> str:
    """The axial slices, side by side, as one JPEG."""
    low, high = pictures.window(scan)
    grey = ((scan.data.float() - low) * (255 / (high - low))).nan_to_num(0.0).clamp(0, 255).byte()
    columns = math.isqrt(len(slices := grey.permute(2, 1, 0)))
    slices = torch.cat([slices, slices[: -len(slices) % columns]]).unflatten(0, (-1, columns))
    return pictures.data_url(Image.fromarray(slices.transpose(1, 2).flatten(2).flatten(0, 1).numpy()))


def _packed(labels: Volume) -> str:
    return base64.b64encode(zlib.compress(np.asarray(labels).astype("<u2").tobytes("F"), 1)).decode()


def _uncertainty(finding: Finding) -> Tensor:
    assert finding.uncertainty is not None
    return finding.uncertainty


def _least_sure(finding: Finding, grid: Volume) -> list[int]:
    """The voxel at the middle of the most uncertain patch that is in view."""
    surface = finding.surface.to("cpu")
    doubts = (_uncertainty(finding).cpu() * grid.contains(surface.vertices))[:, None]
    for _ in range(6):
        doubts = surface.topology.smoothed(doubts, 0.7)
    vertex = surface.vertices[(doubts[:, 0] * grid.contains(surface.vertices)).argmax(), None].double()
    voxel = transform_points(grid.affine.inverse(), vertex)[0].round().long()
    return voxel.clamp_min(0).minimum(torch.tensor(grid.shape) - 1).tolist()
