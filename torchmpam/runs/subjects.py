"""A table of subjects, as people save it, read into the variables of a study."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from torchmpam.errors import InputError, listed
from torchmpam.io.organ import plain
from torchmpam.io.tables import PATIENT, Row, read_table
from torchmpam.runs.results import CaseNames
from torchmpam.study import Variable

_MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "?", "-")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass
class Subjects:
    """The rows of a table, by case."""

    path: Path
    header: list[str]
    rows: dict[str, Row]
    """A row that matches no result goes by its own name."""
    subject: int | None
    """The column that says whose each case is."""

    @classmethod
    def read(cls, path: Path, cases: Collection[str], columns: Sequence[str], subject: str | None) -> Subjects:
        """The column of case names is the one that matches most of ``cases``."""
        table, names, rows = read_table(path, [*columns, *filter(None, [subject])]), CaseNames(cases), dict[str, Row]()
        matches = [len({names.find(row.cells[k]) for row in table.rows} - {None}) for k in range(len(table.header))]
        if not any(matches):
            raise InputError(f"{path}: has no column with the results' case names, such as {next(iter(cases))}")
        key = max(range(len(matches)), key=lambda k: (matches[k], k in table.columns("case")))
        for row in table.rows:
            name = names.find(row.cells[key]) or row.cells[key] or f"line {row.line}"
            if rows.setdefault(name, row) is not row:
                raise InputError(f"{path}: lines {rows[name].line} and {row.line} are both of {name}; remove one")
        owners = [k for word in ([subject] if subject else PATIENT) for k in table.columns(word) if k != key]
        return cls(path, table.header, rows, next(iter(owners), None))

    def column(self, name: str) -> int:
        found = [k for k, each in enumerate(self.header) if plain(each) == plain(name)]
        if len(found) != 1:
            raise InputError(f"{self.path}: must have one column {name!r}; it has {listed(self.header)}")
        return found[0]

    def cell(self, case: str, column: int) -> str | None:
        """``None`` if it is missing."""
        text = " ".join(unicodedata.normalize("NFKC", self.rows[case].cells[column]).split()).rstrip(".")
        return None if text.casefold() in _MISSING else text

    def variable(
        self, name: str, cases: Sequence[str], order: Sequence[str] = (), is_categorical: bool = False
    ) -> Variable:
        """A number, unless it has only two values; or groups, in the given ``order`` or the alphabet's."""
        column = self.column(name)
        cells = [self.cell(case, column) or "" for case in cases]
        numbers = None if is_categorical else self._numbers(column, cases, cells)
        if numbers and len(set(numbers)) > 2:
            return Variable(self.header[column], torch.tensor(numbers, dtype=torch.float64))
        keys = [f"{each:g}" for each in numbers] if numbers else [cell.casefold() for cell in cells]
        spelled, first = dict(zip(keys[::-1], cells[::-1], strict=True)), [each.casefold() for each in order]
        ranks = dict(zip(keys, numbers or keys, strict=True))
        levels = sorted(spelled, key=lambda key: ([*first, key].index(key), ranks[key]))
        return Variable(self.header[column], torch.tensor(list(map(levels.index, keys))), [spelled[k] for k in levels])

    def _numbers(self, column: int, cases: Sequence[str], cells: Sequence[str]) -> list[float] | None:
        """``None`` for a column of words."""
        cells = [cell.replace("−", "-") for cell in cells]
        words = [k for k, cell in enumerate(cells) if not _NUMBER.fullmatch(cell)]
        counted = [cell for cell in cells if re.match(r"[-+<>~$€£]?\s?\d", cell)]
        if words and (
            2 * len(counted) <= len(cells) or (len(words) == len(cells) and 2 * len(set(cells)) <= len(cells))
        ):
            return None
        commas = [k for k, cell in enumerate(cells) if "," in cell]
        is_ambiguous = commas and all(_MAYBE_THOUSANDS.fullmatch(cells[k]) for k in commas)
        if odd := words or (commas if is_ambiguous else []):
            where = f"{self.path}, line {self.rows[cases[odd[0]]].line}: {self.header[column]} is {cells[odd[0]]!r}"
            fix = "write it as a plain number, or name the column under --categorical"
            raise InputError(f"{where}, {'among numbers' if words else 'where a comma may mean either'}; {fix}")
        return [float(cell.replace(",", ".")) for cell in cells]
