"""NRRD, and 3D Slicer's segmentations, through pynrrd."""

import io
import math
import re
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from torchmpam.errors import InputError
from torchmpam.io.grids import FLIP_LPS, Voxels, check_shape, millimetres, scaled, stated_affine

SUFFIXES = (".seg.nrrd", ".nrrd", ".nhdr")

_TO_RAS = {"RAS": np.eye(4), "LAS": np.diag([-1.0, 1.0, 1.0, 1.0]), "LPS": FLIP_LPS}
_LONGEST_LINE = 2**20


class Segment(NamedTuple):
    """One structure of a Slicer segmentation. Those that overlap are on different layers."""

    name: str
    layer: int
    value: int


def read(path: Path, orientation: str | None, layers: bool = False) -> Voxels:
    """With ``layers``, the array is ``(L, X, Y, Z)``, as a Slicer segmentation's or a network's output may be."""
    with path.open("rb") as file:
        header, pairs = _header(file)
        directions, spatial = _axes(header)
        shape, others = header["sizes"][spatial].tolist(), header["sizes"][~spatial].tolist()
        # Slicer crops a segmentation to what is drawn, which may be one slice.
        check_shape([max(size, 2) if "Segment0_Name" in pairs else size for size in shape] + others * (not layers))
        check_shape((2 * math.prod(others), 2, max(math.prod(shape) // 4, 2)))
        affine = _affine(header, directions[spatial][:3], orientation)
        units = header.get("space units") or np.array(header.get("units", [""] * len(spatial)))[spatial]
        array = np.moveaxis(_array(header, file, path), np.flatnonzero(spatial)[:3], (-3, -2, -1))
    return Voxels(array.reshape((-1, *shape[:3]) if layers else shape[:3], order="A"), scaled(affine, _unit(units)))


def count_layers(path: Path) -> int:
    with path.open("rb") as file:
        header, _ = _header(file)
    return math.prod(header["sizes"][~_axes(header)[1]].tolist())


def segments(path: Path) -> list[Segment]:
    """Those of a Slicer segmentation; none for any other file."""
    if not path.name.lower().endswith(SUFFIXES):
        return []
    with path.open("rb") as file:
        _, pairs = _header(file)
    numbers = [int(match[1]) for key in pairs if (match := re.fullmatch(r"Segment(\d+)_Name", key))]
    return [
        Segment(
            pairs[f"Segment{number}_Name"],
            int(pairs.get(f"Segment{number}_Layer", number)),
            int(pairs.get(f"Segment{number}_LabelValue", 1)),
        )
        for number in numbers
    ]


def _header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, str]]:
    """The fields, and the key/value pairs. Left to itself, pynrrd minds letter case and drops all but ASCII."""
    import nrrd

    fields, pairs = [file.readline(16).decode("ascii", "replace")], {}
    while fields[0].startswith("NRRD") and (line := file.readline(_LONGEST_LINE).decode(errors="replace").rstrip()):
        name, separator, value = (each.strip() for each in re.split(r"(:=|: |$)", line, maxsplit=1))
        if separator == ":=":
            pairs[name] = re.sub(r"\\([n\\])", lambda escape: escape[1].replace("n", "\n"), value)
        elif separator and not name.startswith("#"):
            name = name.lower().replace("datafile", "data file")
            if name == "data file" and re.match(r"LIST\b|\S*%\d*d\S* -?\d", value):
                raise InputError("has its voxels in many files; save it as one .nrrd")
            fields.append(f"{name}: {value.lower() if name in ('type', 'encoding', 'endian') else value}")
    return nrrd.read_header(fields), pairs


def _array(header: dict[str, Any], file: BinaryIO, path: Path) -> np.ndarray:
    import nrrd

    if header["encoding"] != "hex":
        return nrrd.read_data(header, file, str(path))
    digits = (path.parent / header.pop("data file")).read_bytes() if "data file" in header else file.read()
    return nrrd.read_data(header | {"encoding": "raw"}, io.BytesIO(bytes.fromhex("".join(digits.decode().split()))))


def _axes(header: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Each axis's step, and whether it is one of space, and not of time, colour or layers."""
    if "space directions" in header:
        directions = np.array(header["space directions"], float)[:, :3]
        return directions, np.nan_to_num(directions).any(1)
    spacings = np.array(header.get("spacings", np.ones(len(header["sizes"]))), float)
    kinds = header.get("kinds", ["domain"] * len(spacings))
    spatial = np.isfinite(spacings) & np.isin(np.char.lower(kinds), ["domain", "space", "none", "???"])
    return np.eye(len(spacings))[spatial.cumsum() - 1, :3] * spacings[:, None], spatial


def _affine(header: dict[str, Any], directions: np.ndarray, orientation: str | None) -> np.ndarray:
    space = header.get("space", "").upper()
    space = "".join(word[0] for word in space.split("-")[:3]) if space.count("-") >= 2 else space[:3]
    if space not in _TO_RAS:
        return stated_affine(orientation, np.linalg.norm(directions, axis=1))
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = directions.T, np.nan_to_num(header.get("space origin", np.zeros(3))[:3])
    return _TO_RAS[space] @ affine


def _unit(units: Any) -> float:
    if len(factors := set(map(millimetres, units[:3]))) > 1:
        raise InputError(f"its axes have different units, {', '.join(units[:3])}; save it in mm")
    return factors.pop()
