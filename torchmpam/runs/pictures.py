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
    """A direction to look in."""

    name: str
    right: tuple[float, float, float]
    up: tuple[float, float, float]
    sides: str
    """The patient's sides at the picture's left, right, top and bottom."""


FRONT = View("From the front", (-1, 0, 0), (0, 0, 1), "RLSI")
BACK = View("From behind", (1, 0, 0), (0, 0, 1), "LRSI")
LEFT = View("From the left", (0, -1, 0), (0, 0, 1), "APSI")
BELOW = View("From below", (-1, 0, 0), (0, 1, 0), "RLAP")
ABOVE = View("From above", (1, 0, 0), (0, 1, 0), "LRAP")


class Picture(NamedTuple):
    view: View
    source: str
    """A ``data:`` URL."""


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
    return Picture(view, data_url(image.reduce(2)))


def heat(values: Tensor) -> Tensor:
    """``(..., 3)`` colours for values from 0 to 1: pale blue, through yellow, to red."""
    stops = [(0.2, 0.72, 0.84, 0.95), (0.6, 1.0, 0.85, 0.3), (1.0, 0.85, 0.1, 0.1)]
    places, *channels = zip(*stops, strict=True)
    return torch.from_numpy(np.stack([np.interp(values.numpy(force=True), places, each) for each in channels], -1))


def window(scan: Volume) -> tuple[float, float]:
    """Nearly all of the values; but for CT with air in it, the usual soft-tissue window."""
    values = scan.data[::3, ::3, ::2].float().numpy(force=True)
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, [0.5, 99.5]) if len(values) else (0.0, 0.0)
    return (-160.0, 240.0) if low < -500 and high < 4000 else (low, max(high, low + 1e-6 * (1 + abs(low))))


def data_url(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()
