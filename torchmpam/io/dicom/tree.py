"""Finding the volumes in a tree of DICOM files, and naming them."""

import hashlib
import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torchmpam.errors import InputError, listed
from torchmpam.io.dicom.frames import Frame, IsLabel, NoFrames, is_dicom, read_frames
from torchmpam.io.dicom.series import Series, grouped, volumes

logger = logging.getLogger(__name__)


def find_series(root: Path, other_suffixes: tuple[str, ...] = (), base: Path | None = None) -> list[Series]:
    """The volumes at any depth below a folder, or in one file. What is left out is logged, with the reason.

    Args:
        root: Where to look.
        other_suffixes: Those of files that other readers take.
        base: The folder from which on a volume's path gives its name; by default, ``root``.
    """
    skipped: dict[str, dict[Path, None]] = defaultdict(dict)

    def skip(paths: Iterable[Path], reason: str) -> None:
        for path in paths:
            skipped[reason][path] = None

    files = [path for path in walk(root) if not path.name.lower().endswith(other_suffixes)]
    dicom = dict.fromkeys(filter(is_dicom, files))
    if not dicom:
        return []
    frames, damaged, patterns = list[Frame](), list[Path](), set(map(_pattern, dicom))
    for path in files:
        if path in dicom:
            try:
                frames += read_frames(path)
            except IsLabel:
                continue
            except NoFrames as kind:
                skip([path], str(kind))
            except Exception:
                damaged.append(path)
        elif _pattern(path) in patterns and _is_stub(path):
            damaged.append(path)
        else:
            skip([path], "not DICOM")

    found = list(_named(list(volumes(frames, skip)), damaged, root, base or root))
    for reason, paths in skipped.items():
        names = [str(path.relative_to(root)) if path != root else path.name for path in paths]
        logger.warning("%s: left out %d file(s), each %s: %s", root, len(names), reason, listed(names))
    return found


def only_series(root: Path) -> Series:
    """The one volume below a folder, or in a file."""
    found = find_series(root)
    if len(found) != 1:
        names = listed([series.name for series in found])
        several = f"holds {len(found)} DICOM series or phases ({names}); choose one from torchmpam.io.find_cases"
        raise InputError(f"{several}, or give it its own folder" if found else "holds no DICOM series of a 3D scan")
    return found[0]


def walk(root: Path) -> Iterator[Path]:
    """Visible files. A folder that links lead to twice is seen once."""
    if root.is_file():
        yield root
    seen = set()
    for folder, folders, names in root.walk(follow_symlinks=True):
        is_new = folder.resolve() not in seen
        seen.add(folder.resolve())
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        paths = (folder / name for name in sorted(names) if is_new and not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _pattern(path: Path) -> tuple[Path, str]:
    """Slices are numbered, so this is the same for most of a series' files."""
    return path.parent, path.suffix if path.suffix[1:].isalpha() else re.sub(r"[\d.]+", "", path.name)


def _is_stub(path: Path) -> bool:
    """Whether a file may be a slice that was cut, or never filled in, before its mark."""
    with path.open("rb") as file:
        head = file.read(132)
    return len(head) < 132 or not any(head)


def _named(
    found: Sequence[tuple[str, list[Frame]]], damaged: Sequence[Path], root: Path, base: Path
) -> Iterator[Series]:
    """A name is the path to the volume's folder, and then only as much as tells it from the others in that folder."""

    def home(frames: Sequence[Frame]) -> Path:
        return root if root.is_file() else Path(os.path.commonpath({frame.path.parent for frame in frames}))

    unclaimed = dict.fromkeys(damaged)
    for neighbours in grouped(found, lambda volume: folder_name(home(volume[1]), base).casefold()):
        series = {frames[0].series: frames[0].series_number for _, frames in neighbours}
        for words, frames in neighbours:
            own, folders = frames[0].series, {frame.path.parent for frame in frames}
            if len(series) > 1:
                is_unique = list(series.values()).count(series[own]) == 1
                digest = hashlib.sha256(own[1].encode()).hexdigest()[:8]
                words = f"_series{series[own]}{'' if is_unique else f'-{digest}'}{words}"
            broken = [path for path in damaged if path.parent in folders]
            unclaimed = {path: None for path in unclaimed if path not in broken}
            broken += dict.fromkeys(frame.path for frame in frames if not frame.is_whole)
            yield Series(home(frames), folder_name(home(frames), base) + words, frames, broken)
    for paths in grouped(unclaimed, lambda path: path.parent):
        yield Series(paths[0].parent, folder_name(paths[0].parent, base), (), paths)


def folder_name(folder: Path, base: Path) -> str:
    """Discs and archives call a folder DICOM for every patient, so that word names nothing."""
    folder, base = (Path(os.path.normpath(each.absolute())) for each in (folder, base))
    below = [part for part in folder.relative_to(base).parts if part.casefold() != "dicom"]
    above = [part for part in base.parts[1:] if part.casefold() != "dicom"][-1:]
    name = "_".join(below or above or ["scan"])
    return unicodedata.normalize("NFC", re.sub(r"(?i)\.dcm$", "", name) if folder.is_file() else name)
