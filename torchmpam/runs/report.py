"""The summaries of a folder of results: ``volumes.csv``, and ``report.html``, in which people review them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from torchmpam.io.files import write_text
from torchmpam.io.tables import write_table
from torchmpam.runs import pictures
from torchmpam.runs.records import CaseCard

SLICES = "report"
"""The folder with each case's pictures, which the page loads only when it shows them."""

_SUGGESTED = 5


def write_volumes(path: Path, cards: Sequence[CaseCard]) -> None:
    """A structure that was not found has no volume, and nor has any in a scan that could not be used."""
    names, rows = dict.fromkeys(name for card in cards for name in card.structures) or [""], []
    for card in cards:
        for name, each in (card.structures or dict.fromkeys(names, card.record)).items():
            volume = each["volume_ml"] if each["status"] in ("ok", "doubtful") else None
            rows.append([card.name, name, volume, each["status"], each["confidence"], each["truncated"]])
    write_table(path, [["case", "structure", "volume_ml", "status", "confidence", "truncated"], *rows], quoted=True)


def worth_correcting(cards: Sequence[CaseCard]) -> list[str]:
    """The few cases of least mean confidence. One in which nothing was found is more likely of another body part."""
    found = [card for card in cards if any(each["status"] != "not_found" for each in card.structures.values())]
    found.sort(key=lambda card: fmean(each["confidence"] for each in card.structures.values()))
    return [card.name for card in found[:_SUGGESTED]]


def write_report(path: Path, cards: Sequence[CaseCard], stamps: Mapping[str, str | None]) -> None:
    """A reviewer's decision holds for as long as its case's stamp is the same."""
    cases = [
        {key: value for key, value in card.record.items() if key != "organs"}
        | {"name": card.name, "stamp": stamps.get(card.name), "structures": list(card.structures.items())}
        for card in cards
    ]
    write_page(path, "report.html", cases=cases, suggested=worth_correcting(cards), folder=SLICES)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fill in a template. All text is escaped."""
    import jinja2

    pages = jinja2.Environment(loader=jinja2.PackageLoader("torchmpam.runs"), autoescape=True, trim_blocks=True)
    write_text(path, pages.get_template(template).render(size=pictures.SIZE, **values))
