"""A case's entry in ``results.json``, and what else a folder of results remembers of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchmpam.errors import InputError
from torchmpam.io.segments import Segment
from torchmpam.segmentation.result import Finding, Segmentation

type Record = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """What a result was made from. It is kept only in the folder's hidden records."""

    atlas: str
    """A digest."""
    segments: dict[str, Segment]
    """Each structure's own name and its value, by its name in records."""
    is_ct: bool
    channels: int
    scans: list[str]
    """The path of each file, or of each DICOM series' folder."""
    frames: list[tuple[str, int] | None]
    """For a series: its first frame's file, and place in that."""
    orientation: str | None


@dataclass(frozen=True)
class CaseCard:
    """All that is recorded of a case."""

    name: str
    record: Record
    origin: Origin | None = None
    """``None`` for an error, and for a result that was found without records."""

    @property
    def structures(self) -> dict[str, Record]:
        """Each one's record; none for an error."""
        if self.record["status"] == "error":
            return {}
        return self.record.get("organs") or {next(iter(self.origin.segments)) if self.origin else "organ": self.record}


def share_of[Item](items: Sequence[Item], shard: tuple[int, int]) -> Sequence[Item]:
    """Every n-th item from the i-th on."""
    if not 1 <= shard[0] <= shard[1]:
        raise InputError(f"a shard is I/N with I from 1 to N, got {shard[0]}/{shard[1]}")
    return items[shard[0] - 1 :: shard[1]]


def error_record(message: str) -> Record:
    return {"status": "error", "confidence": 0.0, "truncated": False, "volume_ml": 0.0, "error": message}


def case_record(result: Segmentation, is_named: bool) -> Record:
    """The worst structure's verdict, and if they are ``is_named``, each one's own."""
    record = _verdict(result) | ({"reason": result.reason} if result.reason else {})
    if is_named:
        record["organs"] = {name: _verdict(each) | {"label": each.value} for name, each in result.structures.items()}
    return record


def _verdict(result: Segmentation | Finding) -> Record:
    return {
        "status": result.status,
        "confidence": round(result.confidence, 4),
        "truncated": result.truncated,
        "volume_ml": round(result.volume_ml, 3),
    }
