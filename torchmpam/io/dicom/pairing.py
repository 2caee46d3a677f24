"""Finding the labels in a tree of DICOM files, and the scan that each was drawn on."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchmpam.errors import InputError, listed
from torchmpam.io.dicom.drawings import open_label
from torchmpam.io.dicom.frames import open_dataset
from torchmpam.io.dicom.series import Series
from torchmpam.io.dicom.tree import walk

SUFFIXES = (".seg.dcm", ".rtstruct.dcm")
"""Of labels that are named for their case."""


def find_labels(root: Path, other_suffixes: tuple[str, ...] = ()) -> list[Path]:
    """The SEG and RTSTRUCT files at any depth below a folder."""

    def is_label(path: Path) -> bool:
        with suppress(Exception):  # A damaged file is reported with its series.
            return open_label(path) is not None
        return False

    return [path for path in walk(root) if not path.name.lower().endswith(other_suffixes) and is_label(path)]


def paired(scans: Sequence[Series], labels: Sequence[Path]) -> dict[Series, Path]:
    """Each scan's label, if it has one. A label names its images, or else their series, or else their space."""
    own = [_identifiers(scan) for scan in scans] if labels else []
    pairs: dict[Series, Path] = {}
    for path in labels:
        cited = _cited(open_label(path))
        fits = ([scan for scan, each in zip(scans, own, strict=True) if each[kind] & cited] for kind in range(3))
        if len(found := next(filter(None, fits), [])) > 1:
            # An anonymiser may give all patients the same identifiers.
            found = [scan for scan in found if scan.folder.is_relative_to(path.parent)] or found
        if len(found) > 1:
            raise InputError(f"{path}: may be of {listed([scan.name for scan in found])}; list the pairs in a CSV")
        if found and pairs.setdefault(found[0], path) != path:
            raise InputError(f"{path}: is of the same scan as {pairs[found[0]]}; keep one, or list the pairs in a CSV")
    return pairs


def _identifiers(scan: Series) -> list[set[str]]:
    headers = [open_dataset(path, defer_size=1024) for path in dict.fromkeys(frame.path for frame in scan.frames)]
    keywords = "SOPInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"
    return [{header[keyword].value for header in headers if header.get(keyword)} for keyword in keywords]


def _cited(label: Any) -> set[str]:
    keywords = "ReferencedSeriesSequence", "ReferencedFrameOfReferenceSequence"
    items = [item for keyword in keywords for item in label.get(keyword, [])]
    return {
        label.get("FrameOfReferenceUID"),
        *(each.value for item in items for each in item.iterall() if each.VR == "UI"),
    }
