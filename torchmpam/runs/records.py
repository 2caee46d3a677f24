"""A case's entry in ``results.json``."""

from collections.abc import Sequence
from typing import Any

from torchmpam.errors import InputError
from torchmpam.segmentation.result import Finding, Segmentation

type Record = dict[str, Any]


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
