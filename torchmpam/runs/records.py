"""``results.json`` and ``report.html``, for one job or for the shards of a cluster array."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from torchmpam.atlas import Segmentation
from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io.files import reading, write_text
from torchmpam.runs.report import CaseCard, write_report

type Record = dict[str, Any]

_WORST_FIRST = ("error", "not_found", "doubtful", "ok")


def share_of(items: Sequence[Any], shard: tuple[int, int]) -> Sequence[Any]:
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
    }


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


class Ledger:
    """Collects a job's cases. Each shard leaves its own in ``shards/``, and whichever ends last joins them."""

    def __init__(self, out: Path, names: Sequence[str], shard: tuple[int, int]) -> None:
        self.results, self.report = out / "results.json", out / "report.html"
        count = shard[1]
        self.names, self.cards = share_of(names, shard), list[CaseCard]()
        self.parts = {out / f"shards/{n}-of-{count}.json": share_of(names, (n, count)) for n in range(1, count + 1)}
        self.own = list(self.parts)[shard[0] - 1] if count > 1 else None
        self.records: dict[str, Record] = {}

    def open(self) -> None:
        if self.own:
            self.own.unlink(missing_ok=True)
        if self.results.exists():  # Other cases' masks stay in the folder, so their entries stay too.
            with reading(self.results, "earlier results"):
                self.records = dict(json.loads(self.results.read_bytes()))

    def add(self, card: CaseCard) -> None:
        self.cards.append(card)
        if not self.own:
            self._write_results([card])

    def close(self) -> None:
        cards = self.cards
        if self.own:
            write_text(self.own, json.dumps(msgspec.to_builtins(cards)))
            if not all(path.exists() for path in self.parts):
                return
            parts = [msgspec.convert(json.loads(path.read_bytes()), list[CaseCard]) for path in self.parts]
            if [[card.name for card in part] for part in parts] != list(self.parts.values()):
                return  # A part is left from a run on other scans, and its shard has yet to begin.
            cards = [card for part in parts for card in part]
            self._write_results(cards)
        ranked = sorted(cards, key=lambda card: (_WORST_FIRST.index(card.record["status"]), card.record["confidence"]))
        write_report(self.report, ranked)

    def _write_results(self, cards: Sequence[CaseCard]) -> None:
        self.records |= {card.name: card.record for card in cards}
        write_text(self.results, json.dumps(self.records, indent=2) + "\n")
