"""CSV files, as spreadsheets save and open them."""

import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from torchmpam.errors import InputError, listed
from torchmpam.io.files import AnyPath, reading, replacing
from torchmpam.io.organ import plain

PATIENT = ("patient", "subject", "participant")
"""What a column that says whose scans they are is called."""

_FORMULAS = ("=", "+", "-", "@")
_TITLE_LINES = 200


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    header: list[str]
    rows: list[Row]
    """Those that are not empty, each with a cell for every column."""

    def columns(self, word: str) -> list[int]:
        """Those named for a word, as "Images", "image 2", "image_path" and "Subject ID" are."""
        names, pattern = (
            list(map(plain, self.header)),
            re.compile(rf"{re.escape(plain(word))}s?(\d+|path|file|id|name)?"),
        )
        return [k for k, name in enumerate(names) if pattern.fullmatch(name)]

    def cells(self, row: Row, word: str) -> list[str]:
        return [row.cells[k] for k in self.columns(word)]


def read_table(path: Path, required: Sequence[str]) -> Table:
    """The header is the first line with a column for each required word. Commas, semicolons or tabs separate cells."""
    with reading(path, "a UTF-8 CSV file"):
        lines, widest = path.read_text(encoding="utf-8-sig").splitlines(keepends=True), list[str]()
        for start, delimiter in itertools.product(range(min(len(lines), _TITLE_LINES)), ",;\t"):
            rows = csv.reader(itertools.islice(lines, start, None), delimiter=delimiter, skipinitialspace=True)
            table = Table([cell.strip() for cell in next(rows)], [])
            if all(map(table.columns, required)) and sum(map(bool, table.header)) > 1:
                for row in rows:
                    if any(cells := [_unguarded(cell.strip()) for cell in row]):
                        if any(cells[len(table.header) :]):
                            raise InputError(f"line {start + rows.line_num} has more cells than the header; mend it")
                        table.rows.append(Row(start + rows.line_num, cells + [""] * len(table.header)))
                return table
            widest = max(widest, [cell for cell in table.header if cell], key=len)
        raise InputError(f"has no header with the columns {' and '.join(required)}, but {listed(widest) or 'none'}")


def write_table(path: AnyPath, rows: Iterable[Sequence[object]], quoted: bool = False) -> None:
    """Write rows, whole or not at all. Text that a spreadsheet would run as a formula gets a leading apostrophe.

    If the table is ``quoted``, text is marked as text, and as UTF-8 if it is not ASCII, which spreadsheets need.
    """

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULAS) else cell

    rows = [list(map(as_text, row)) for row in rows]
    encoding = "utf-8-sig" if quoted and not all(str(row).isascii() for row in rows) else "utf-8"
    with replacing(path) as scratch, scratch.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, quoting=csv.QUOTE_STRINGS if quoted else csv.QUOTE_MINIMAL).writerows(rows)


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].lstrip().startswith(_FORMULAS) else cell
