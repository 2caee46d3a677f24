"""A folder of results, as a later command finds it: with its reviewer's decisions and corrections."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import Organ
from torchmpam.io.anatomy import LabelMap, read_structures
from torchmpam.io.files import digest, naming
from torchmpam.io.folders import case_name
from torchmpam.io.organ import find_name, plain
from torchmpam.io.results import SUFFIXES
from torchmpam.io.segments import Segment
from torchmpam.io.tables import read_table
from torchmpam.runs.folder import Entry
from torchmpam.runs.ledger import Ledger
from torchmpam.runs.records import CaseCard

WHOLE_CASE = ""

_DECISIONS = {"accept": True, "accepted": True, "yes": True, "reject": False, "rejected": False, "no": False}


@dataclass
class Result:
    """One case."""

    folder: Path
    card: CaseCard
    entry: Entry | None
    decisions: dict[str, bool] = field(default_factory=dict)
    """Whether each structure that was decided on, or the ``WHOLE_CASE``, is accepted."""

    @property
    def segments(self) -> dict[str, Segment]:
        if self.card.origin:
            return self.card.origin.segments
        return {name: Segment(name, each.get("label", 1)) for name, each in self.card.structures.items()}

    def decision(self, structure: str) -> bool | None:
        return self.decisions.get(structure, self.decisions.get(WHOLE_CASE))

    @cached_property
    def correction(self) -> Path | None:
        """The label file that someone has changed since it was written; the latest, if there are several."""
        written = self.entry.files if self.entry else {}
        changed = [path for path in self._label_files if written.get(path.name, own := digest(path)) != own]
        return max(changed, key=lambda path: path.stat().st_mtime, default=None)

    @cached_property
    def corrected_volumes(self) -> dict[str, float]:
        """Each structure's ml in the correction; none if there is none."""
        labels = self.correction and self.labels()
        return {name: labels.of(n).mask.millilitres() for n, name in enumerate(self.segments)} if labels else {}

    def labels(self, scan: Volume | None = None) -> LabelMap:
        """As corrected, if they were."""
        if not (path := self.correction or next(iter(self._label_files), None)):
            raise InputError(f"{self.folder / self.card.name}.nii.gz: is missing; segment this case again")
        structures = [Organ([each.value], {each.name: (each.value,)}) for each in self.segments.values()]
        labels = read_structures(path, structures, scan, None)
        return labels.placed(scan, path) if scan else labels

    @property
    def _label_files(self) -> list[Path]:
        paths = (self.folder / (self.card.name + suffix) for suffix in reversed(SUFFIXES.values()))
        return [path for path in paths if path.is_file()]


def read_results(folder: Path, decisions: Path | None = None) -> dict[str, Result]:
    """By case name. ``decisions`` is a CSV as the report saves it."""
    results = {card.name: Result(folder, card, entry) for card, entry in Ledger(folder, [], (1, 1)).cases()}
    if len({tuple(result.segments.items()) for result in results.values() if result.card.origin}) > 1:
        raise InputError(f"{folder}: holds results from different atlases, of other structures; segment all with one")
    if decisions:
        _add_decisions(results, decisions)
    return results


class CaseNames:
    """Finds the case that a table's cell means, though it be a file's path, or have been through a spreadsheet."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names, self.loosely = set(names), dict[str, list[str]]()
        for name in self.names:
            self.loosely.setdefault(_loose(name), []).append(name)

    def find(self, cell: str) -> str | None:
        stem = case_name(Path(cell.replace("\\", "/") or "_"))
        alike = (self.loosely.get(_loose(each), []) for each in (cell, stem, stem.removesuffix("_0000")))
        return cell if cell in self.names else next((each[0] for each in alike if len(each) == 1), None)


def _loose(name: str) -> str:
    """A spreadsheet drops a number's leading zeros."""
    return str(int(name)) if name.isdecimal() else plain(name)


def _add_decisions(results: Mapping[str, Result], path: Path) -> None:
    table, names = read_table(path, ("case", "decision")), CaseNames(results)
    for row in table.rows:
        case, structure, word = (next(iter(table.cells(row, each)), "") for each in ("case", "structure", "decision"))
        with naming(f"{path}, line {row.line}"):
            if (name := names.find(case)) is None:
                raise InputError(f"there is no result for {case!r}; give the decisions on this folder")
            if word and plain(word) not in _DECISIONS:
                raise InputError(f"a decision is accept or reject, got {word!r}")
            if word:
                key = find_name(structure, results[name].card.structures) if structure else WHOLE_CASE
                if results[name].decisions.setdefault(key, _DECISIONS[plain(word)]) != _DECISIONS[plain(word)]:
                    raise InputError(f"{case} is both accepted and rejected; remove one row")
