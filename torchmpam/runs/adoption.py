"""Recognising our files in a folder that has no records: one of version 0.5.0, or a copy without its hidden part."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.io import read_surface, read_volume, surfaces
from torchmpam.io.files import digest
from torchmpam.runs.folder import Entry
from torchmpam.runs.report import SLICES

_EDITED = "edited"
_MESH_DELAY = 60.0  # The most seconds from a mask to its mesh.


def stored_results(path: Path) -> dict[str, dict[str, Any]] | None:
    """The records in a ``results.json``; ``None`` if it is missing, or is another program's."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        records = json.loads(path.read_bytes())
        if records and all(
            {"status", "confidence", "truncated", "volume_ml"} <= set(each) for each in records.values()
        ):
            return records
    return None


def adopted(name: str, root: Path, files: Iterable[Path]) -> Entry:
    return Entry(name, {path.relative_to(root).as_posix(): digest(path) for path in files if path.is_file()})


def no_newer_than(last: Iterable[Path], files: Iterable[Path]) -> list[Path]:
    """Those files that have not changed since a run wrote its ``last`` ones."""
    ended = max((path.stat().st_mtime for path in last if path.exists()), default=None)
    return [path for path in files if ended and path.exists() and path.stat().st_mtime <= ended]


def segmented_case(name: str, root: Path, case: str, record: Mapping[str, Any]) -> Entry:
    """A mask is ours if it has the recorded volume, and either fills its mesh or is older than the record.

    Times alone would not do, as a copy renews them; nor would meshes, as a refined mask has finer detail.
    """
    path, results, mask = root / f"{case}.nii.gz", root / "results.json", None
    with suppress(InputError):
        mask = read_volume(path, dtype=None)
    if mask is None or record["status"] == "error":
        return Entry(name)
    parts = {f"{case}.{organ}": each for organ, each in record.get("organs", {}).items()} or {case: record}
    meshes, fills_all, has_volumes = [], True, set(mask.data.unique().tolist()) <= {0, *map(_value, parts.values())}
    for stem, part in parts.items():
        has_volumes &= abs(mask.with_data(mask.data == _value(part)).millilitres() - part["volume_ml"]) < 6e-4
        candidates = [mesh for suffix in surfaces.SUFFIXES if (mesh := root / "meshes" / f"{stem}{suffix}").is_file()]
        filled = [mesh for mesh in candidates if _fills(mask, _value(part), mesh)]
        timely = no_newer_than([results], candidates)
        meshes += filled + [mesh for mesh in timely if 0 <= mesh.stat().st_mtime - path.stat().st_mtime < _MESH_DELAY]
        fills_all &= bool(filled) or not part["volume_ml"]
    entry = adopted(name, root, [path, *meshes, root / SLICES / f"{case}.js"])
    if not (has_volumes and (fills_all or no_newer_than([results], [path]))):
        entry.files[path.name] = _EDITED
    return entry


def _value(record: Mapping[str, Any]) -> int:
    return record.get("label", 1)


def _fills(labels: Volume, value: int, mesh: Path) -> bool:
    """To within the voxel or two that the rounding of a file's coordinates moves."""
    with suppress(InputError):
        own = labels.data == value
        inside = surface_to_mask(read_surface(mesh), labels).data & (own | (labels.data == 0))
        return int(torch.count_nonzero(inside ^ own)) <= 2 + int(own.count_nonzero()) // 100_000
    return False
