"""A case's entry in ``results.json``."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchmpam.atlas import Segmentation
from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume

type Record = dict[str, Any]


def share_of[Item](items: Sequence[Item], shard: tuple[int, int]) -> Sequence[Item]:
    """Every n-th item from the i-th on."""
    if not 1 <= shard[0] <= shard[1]:
        raise InputError(f"a shard is I/N with I from 1 to N, got {shard[0]}/{shard[1]}")
    return items[shard[0] - 1 :: shard[1]]


def error_record(message: str) -> Record:
    return {"status": "error", "confidence": 0.0, "truncated": False, "volume_ml": 0.0, "error": message}


def organ_record(result: Segmentation) -> Record:
    return {
        "status": result.status,
        "confidence": round(result.confidence, 4),
        "truncated": result.truncated,
        "volume_ml": round(result.volume_ml, 3),
    } | ({"reason": result.reason} if result.reason else {})


def joint_record(results: Mapping[str, Segmentation], values: Mapping[str, int], labels: Volume) -> Record:
    """For several organs in one label map: the least confident one's verdict, and then each one's own."""
    organs = {
        organ: organ_record(result)
        | {"volume_ml": round(labels.with_data(labels.data == values[organ]).millilitres(), 3), "label": values[organ]}
        for organ, result in results.items()
    }
    worst = min(organs.values(), key=lambda record: record["confidence"])
    return {
        "status": worst["status"],
        "confidence": worst["confidence"],
        "truncated": any(record["truncated"] for record in organs.values()),
        "volume_ml": round(sum(record["volume_ml"] for record in organs.values()), 3),
        "organs": organs,
    }
