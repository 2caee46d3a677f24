"""Points from 3D Slicer's markups files."""

import json
from pathlib import Path

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.grids import FLIP_LPS, MILLIMETRES

SUFFIX = ".mrk.json"

_TO_RAS = {"LPS": torch.from_numpy(FLIP_LPS).diagonal()[:3], "RAS": torch.ones(3)}
_UNITS = {"mm": 1.0, **MILLIMETRES}


def read_points(path: AnyPath) -> Tensor:
    """``(N, 3)`` RAS mm: the placed control points of every point list, line and curve in a ``.mrk.json`` file."""
    points = []
    with reading(path, "a 3D Slicer markups file"):
        for markup in json.loads(Path(path).read_bytes())["markups"]:
            space, unit = markup.get("coordinateSystem", "LPS").strip().upper(), markup.get("coordinateUnits", "mm")
            unit = (unit if isinstance(unit, str) else unit[0]).strip().lower()  # It may be a coded entry.
            if space not in _TO_RAS or unit not in _UNITS:
                raise InputError(f"is in {space} and {unit}; save it in LPS or RAS, and in mm")
            if markup.get("type", "").lower() in ("roi", "plane"):
                raise InputError(f"holds a {markup['type']}, which marks no boundary; save only points and curves")
            placed = [
                p for p in markup.get("controlPoints", []) if p.get("positionStatus", "defined").lower() == "defined"
            ]
            points += [torch.tensor(each["position"]).view(3) * _TO_RAS[space] * _UNITS[unit] for each in placed]
        if not points:
            raise InputError("has no placed point; add some on the organ's boundary")
        return torch.stack(points).float()
