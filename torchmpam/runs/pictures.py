"""Small pictures of scans and surfaces, drawn without a display or a GPU."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume

SIZE = 280
"""Pixels along each side of a picture."""


class View(NamedTuple):
    """A direction to look in. Slices follow radiological convention."""

    name: str
    right: tuple[float, float, float]
    up: tuple[float, float, float]
    sides: str
    """The patient's sides at the picture's left, right, top and bottom."""


AXIAL = View("Axial", (-1, 0, 0), (0, 1, 0), "RLAP")
CORONAL = View("Coronal", (-1, 0, 0), (0, 0, 1), "RLSI")
SAGITTAL = View("Sagittal", (0, -1, 0), (0, 0, 1), "APSI")
FRONT = CORONAL._replace(name="From the front")
BACK = View("From behind", (1, 0, 0), (0, 0, 1), "LRSI")


class Picture(NamedTuple):
    view: View
    source: str
    """A ``data:`` URL."""
    outlines: Sequence[tuple[str, str]] = ()
    """The CSS class and the SVG path of each."""


def slice_picture(
    scan: Volume, masks: Sequence[tuple[str, Volume]], view: View, centre: Tensor, width: float
) -> Picture:
    """A plane of a single-channel scan, ``width`` mm across, with the outlines of label maps by their CSS classes."""
    from skimage.measure import find_contours

    line = torch.linspace(-width / 2, width / 2, SIZE)
    points = centre + line[:, None] * torch.tensor(view.right) - line[:, None, None] * torch.tensor(view.up)

    def slab(volume: Volume) -> Volume:
        return volume.around(points[:: SIZE - 1, :: SIZE - 1], float(volume.spacing.max())).to("cpu")

    def plane(part: Volume) -> np.ndarray:
        return part.sample(points).where(part.contains(points), torch.nan).numpy()

    grey = np.ma.masked_invalid(plane(slab(scan)))
    low, high = _window(scan, centre, width)
    image = Image.fromarray((((grey - low) / (high - low)).clip(0, 1).filled(0) * 255).astype(np.uint8))
    outlines = []
    for style, labels in masks:
        part = slab(labels)
        planes = (plane(part.with_data(part.data == value)) for value in part.data[part.data > 0].unique())
        contours = (line for each in planes for line in find_contours(np.nan_to_num(each), 0.5))
        lines = (np.vstack([line[::3], line[-1]]) + 0.5 for line in contours)
        outlines.append((style, "".join("M" + " ".join(f"{x:.1f},{y:.1f}" for y, x in line) for line in lines)))
    return Picture(view, _data_url(image), outlines)


def surface_picture(surfaces: Sequence[tuple[Surface, Tensor]], view: View, width: float | None = None) -> Picture:
    """Surfaces with ``(V, 3)`` colours from 0 to 1, lit from the viewer and painted from far to near."""
    right, up = torch.tensor(view.right).float(), torch.tensor(view.up).float()
    frame = torch.stack([right, -up, torch.linalg.cross(right, up)], 1)
    corners = torch.cat([surface.vertices[surface.faces].to(frame) for surface, _ in surfaces]) @ frame
    colours = torch.cat([colour.cpu()[surface.faces.cpu()].mean(1) for surface, colour in surfaces])
    facing = torch.cat([surface.normals()[surface.faces].mean(1).to(frame) for surface, _ in surfaces]) @ frame[:, 2]
    low, high = corners.flatten(0, 1)[:, :2].aminmax(dim=0)
    pixels = ((corners[..., :2] - (low + high) / 2) / (width or 1.2 * (high - low).max()) + 0.5) * 2 * SIZE
    shaded = (colours * (0.35 + 0.65 * facing.clamp_min(0))[:, None] * 255).long()
    order = corners[..., 2].mean(1).argsort()
    order = order[facing[order] > -0.5]
    image = Image.new("RGB", (2 * SIZE, 2 * SIZE))
    canvas = ImageDraw.Draw(image)
    for polygon, colour in zip(pixels[order].flatten(1).tolist(), shaded[order].tolist(), strict=True):
        canvas.polygon(polygon, tuple(colour))
    return Picture(view, _data_url(image.reduce(2)))


def heat(values: Tensor) -> Tensor:
    """``(..., 3)`` colours for values from 0 to 1: pale blue, through yellow, to red."""
    stops = [(0.2, 0.72, 0.84, 0.95), (0.6, 1.0, 0.85, 0.3), (1.0, 0.85, 0.1, 0.1)]
    places, *channels = zip(*stops, strict=True)
    return torch.from_numpy(np.stack([np.interp(values.numpy(force=True), places, each) for each in channels], -1))


def _window(scan: Volume, centre: Tensor, width: float) -> tuple[float, float]:
    """Nearly all of the values in a cube; but for CT with air in it, the usual soft-tissue window."""
    values = scan.around(centre, width / 2).data[::3, ::3, ::2].float().numpy(force=True)
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, [0.5, 99.5]) if len(values) else (0.0, 0.0)
    return (-160.0, 240.0) if low < -500 and high < 4000 else (low, max(high, low + 1e-6 * (1 + abs(low))))


def _data_url(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
