"""CSV files, as spreadsheets save and open them."""

import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchmpam.errors import InputError
from torchmpam.io.files import AnyPath, reading, replacing


def read_table(path: Path, required: Sequence[str]) -> list[tuple[int, dict[str, list[str]]]]:
    """Each row that is not empty, with its line number: its cells in the columns of each required kind.

    The header is the first line with a column named for each required word, alone or before a number, "path" or "file".
    Its separator may be a comma, a semicolon or a tab.
    """
    with reading(path, "a UTF-8 CSV file"):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        for start, delimiter in itertools.product(range(len(lines)), ",;\t"):
            rows = csv.reader(itertools.islice(lines, start, None), delimiter=delimiter, skipinitialspace=True)
            kinds = [re.sub(r"s?[\s_-]*(\d+|path|file)?$", "", cell.strip().casefold(), count=1) for cell in next(rows)]
            if set(required) <= set(kinds):
                table = [(start + rows.line_num, [cell.strip() for cell in row] + [""] * len(kinds)) for row in rows]
                return [
                    (line, {word: [row[k] for k, kind in enumerate(kinds) if kind == word] for word in required})
                    for line, row in table
                    if any(row)
                ]
        raise InputError(f"has no header with the columns {' and '.join(required)}; add one")


def write_table(path: AnyPath, rows: Iterable[Sequence[object]]) -> None:
    """Write rows, whole or not at all. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(as_text, row) for row in rows)
