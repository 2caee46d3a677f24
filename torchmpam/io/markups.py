"""Points from 3D Slicer's markups files."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec import Struct, convert, field
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.grids import FLIP_LPS, millimetres

SUFFIX = ".mrk.json"

_TO_RAS = {"LPS": torch.from_numpy(FLIP_LPS).diagonal()[:3], "RAS": torch.ones(3)}


class _Point(Struct, rename="camel"):
    position: list[float] | str | None = None
    """Slicer writes an empty string for a point that is not placed."""
    position_status: str = "defined"


class _Markup(Struct, rename="camel"):
    type: str = "Fiducial"
    coordinate_system: str = "LPS"
    coordinate_units: str | tuple[str, str, str] = "mm"
    """A coded entry begins with the unit's symbol."""
    control_points: list[_Point] = field(default_factory=list)


class _File(Struct):
    markups: list[_Markup]


def read_points(path: AnyPath) -> Tensor:
    """``(N, 3)`` RAS mm: the placed control points of every point list, line and curve in a ``.mrk.json`` file."""
    with reading(path, "a 3D Slicer markups file"):
        markups = convert(json.loads(Path(path).read_bytes()), _File, strict=False).markups
        points = [point for markup in markups for point in _placed(markup)]
        if not points:
            raise InputError("has no placed point; add some on the organ's boundary")
        return torch.stack(points).float()


def _placed(markup: _Markup) -> Iterator[Tensor]:
    space, units = markup.coordinate_system.strip().upper(), markup.coordinate_units
    for point in markup.control_points:
        if not point.position or point.position_status.strip().lower() != "defined":
            continue
        if space not in _TO_RAS:
            raise InputError(f"is in {space}; save it in LPS or RAS")
        if markup.type.lower() in ("roi", "plane"):
            raise InputError(f"holds a {markup.type}, which marks no boundary; save only points and curves")
        if isinstance(point.position, str) or len(point.position) != 3 or not all(map(math.isfinite, point.position)):
            raise InputError(f"has a point at {point.position}; place it again")
        yield torch.tensor(point.position) * _TO_RAS[space] * millimetres(units if isinstance(units, str) else units[0])
