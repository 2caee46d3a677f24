"""Finding the cases in folders, and naming them."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from torchmpam.errors import InputError
from torchmpam.io import markups, surfaces, volumes

_SUFFIXES = volumes.SUFFIXES + surfaces.SUFFIXES
_CHANNEL = re.compile(r"(.+)_(\d{4})")


def case_name(path: Path) -> str:
    """A file's name without its format's suffix, or a DICOM folder's name."""
    name = unicodedata.normalize("NFC", path.name if path.name not in ("", "..") else path.resolve().name)
    return name[
        : len(name) - next((len(end) for end in (*_SUFFIXES, ".img", markups.SUFFIX) if name.lower().endswith(end)), 0)
    ]


def find_cases(paths: Sequence[Path], channels: int = 1, meshes: bool = False) -> dict[str, tuple[Path, ...]]:
    """Each case's files, by name, from files and folders. Hidden files and other strays are passed over.

    Channels follow nnU-Net: ``case_0000``, ``case_0001`` and so on. With one channel, that ending is dropped only where
    every file has ``_0000``; otherwise it is part of the name.
    """
    files = list(dict.fromkeys(file for path in paths for file in _entries(path, meshes)))
    endings = [_CHANNEL.fullmatch(case_name(file)) for file in files]
    numbered = channels > 1 or all(ending and ending[2] == "0000" for ending in endings)
    cases: dict[str, dict[int, Path]] = {}
    seen: dict[tuple[str, int], Path] = {}
    for file, ending in zip(files, endings, strict=True):
        name, channel = (ending[1], int(ending[2])) if numbered and ending else (case_name(file), 0)
        # Some file systems do not tell letter cases apart.
        if (other := seen.setdefault((name.casefold(), channel), file)) != file:
            raise InputError(f"{file}: has the same case name as {other}, so their outputs would clash; rename one")
        cases.setdefault(name, {})[channel] = file
    return {name: tuple(file for _, file in sorted(each.items())) for name, each in cases.items()}


def _entries(path: Path, meshes: bool) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder; check the path")
    if not path.is_dir():
        return [path]
    visible = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    suffixes = _SUFFIXES if meshes else volumes.SUFFIXES
    files = [entry for entry in visible if entry.name.lower().endswith(suffixes) and not entry.is_dir()]
    if found := files + [folder for folder in (path, *visible) if _has_dicom(folder)]:
        return found
    raise InputError(f"{path}: holds no scans; give a folder with {', '.join(suffixes)} files or DICOM series")


def _has_dicom(folder: Path) -> bool:
    def is_dicom(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM" and path.name.upper() != "DICOMDIR"

    return folder.is_dir() and any(is_dicom(path) for path in folder.iterdir() if path.is_file())
