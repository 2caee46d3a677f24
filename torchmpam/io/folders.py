"""Finding the cases in folders, and naming them."""

import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchmpam.errors import InputError
from torchmpam.io import dicom, markups, predictions, results, surfaces, volumes
from torchmpam.io.files import AnyPath
from torchmpam.io.volumes import Source

_SUFFIXES = (*volumes.SUFFIXES, *surfaces.SUFFIXES, *predictions.SUFFIXES, ".img", markups.SUFFIX)
_NAMED = (*_SUFFIXES, *dicom.SUFFIXES)
_DETACHED = (".raw", ".zraw", ".raw.gz")
_CHANNEL = re.compile(r"(.+)_(\d{4})")


def case_name(path: Source) -> str:
    """A file's name without its format's suffix, or a DICOM folder's name."""
    if isinstance(path, dicom.Series):
        return path.name
    name = unicodedata.normalize("NFC", path.name if path.name not in ("", "..") else path.resolve().name)
    return name[: len(name) - next((len(end) for end in (*_NAMED, ".dcm") if name.lower().endswith(end)), 0)]


def find_cases(paths: Sequence[AnyPath], channels: int = 1) -> dict[str, tuple[Source, ...]]:
    """Each case's scans, by name, for :func:`read_volume`: the files directly in folders, and DICOM at any depth.

    Channels follow nnU-Net: ``case_0000``, ``case_0001`` and so on, unless one file holds them all. With one channel,
    that ending is dropped only where every file has ``_0000``; otherwise it is part of the name.
    """
    return _by_case(_sources([Path(path) for path in paths], volumes.SUFFIXES), channels)


def find_masks(paths: Sequence[Path], suffixes: tuple[str, ...] = ()) -> dict[str, Source]:
    """Each case's label map, segments or mesh, by name. A file with one of the further ``suffixes`` serves at need.

    A DICOM label goes by the name of its scan, if that is in the folder too.
    """
    sources, drawn = list[Source](), dict[str, Source]()
    for path in paths:
        labels = dicom.find_labels(path, (*_NAMED, *_DETACHED)) if path.is_dir() else []
        if labels:
            pairs = dicom.paired(dicom.find_series(path, (*_NAMED, *_DETACHED)), labels)
            drawn |= {scan.name: label for scan, label in pairs.items()}
            sources += [label for label in labels if label not in pairs.values()]
        else:
            found = _sources([path], (*volumes.SUFFIXES, *surfaces.SUFFIXES, *dicom.SUFFIXES, *suffixes))
            sources += _newest(found) if (path / "results.json").exists() else found
    preferred = {case_name(each): None for each in sources if not each.name.lower().endswith(suffixes)}
    kept = [each for each in sources if not each.name.lower().endswith(suffixes) or case_name(each) not in preferred]
    return {name: files[0] for name, files in _by_case(list(dict.fromkeys(kept)), 1).items()} | drawn


def _newest(sources: Sequence[Source]) -> list[Source]:
    """Of a result in several formats, the last that was written is the one that someone has corrected."""

    def recency(source: Source) -> tuple[float, list[bool]]:
        return Path(source).stat().st_mtime, [source.name.endswith(end) for end in reversed(results.SUFFIXES.values())]

    newest = {case_name(source): source for source in sorted(sources, key=recency)}
    return [source for source in sources if newest[case_name(source)] is source]


def _by_case(sources: Sequence[Source], channels: int) -> dict[str, tuple[Source, ...]]:
    endings = [_CHANNEL.fullmatch(case_name(source)) for source in sources]
    all_first = all(ending and ending[2] == "0000" for ending in endings)
    cases: dict[str, dict[int, Source]] = {}
    seen: dict[tuple[str, int], Source] = {}
    for source, ending in zip(sources, endings, strict=True):
        if ending and (all_first or (channels > 1 and not _has_channels(source))):
            name, channel = ending[1], int(ending[2])
        else:
            name, channel = case_name(source), 0
        # Some file systems do not tell letter cases apart.
        if (other := seen.setdefault((name.casefold(), channel), source)) is not source:
            raise InputError(f"{source}: has the same case name as {other}, so their outputs would clash; rename one")
        cases.setdefault(name, {})[channel] = source
    return {name: tuple(each[channel] for channel in sorted(each)) for name, each in cases.items()}


def _has_channels(source: Source) -> bool:
    with suppress(InputError):  # Reading the case says what is wrong with it.
        return volumes.count_channels(source) > 1
    return False


def _sources(paths: Sequence[Path], suffixes: tuple[str, ...]) -> list[Source]:
    paths = list(dict.fromkeys(paths))
    found = [source for path in paths for source in _entries(path, suffixes)]
    names = [source.name.casefold() for source in found if isinstance(source, dicom.Series)]
    if len(paths) > 1 and len(set(names)) < len(names):  # Such as P1/T1 and P2/T1.
        base = Path(os.path.commonpath([os.path.normpath(path.absolute()) for path in paths]))
        found = [source for path in paths for source in _entries(path, suffixes, base)]
    return list(dict.fromkeys(found))


def _entries(path: Path, suffixes: tuple[str, ...], base: Path | None = None) -> Sequence[Source]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder; check the path")
    series = dicom.find_series(path, (*_NAMED, *_DETACHED), base)
    if not path.is_dir():
        return series or [path]
    visible = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    files = [entry for entry in visible if entry.name.lower().endswith(suffixes) and not entry.is_dir()]
    if not files and not series:
        raise InputError(f"{path}: holds no scans; give a folder with {', '.join(suffixes)} files or DICOM series")
    return [*files, *series]
