"""CSV files, as spreadsheets save and open them."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchmpam.errors import InputError
from torchmpam.io.files import AnyPath, reading, replacing


def read_table(path: Path, required: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with its line number, by lower-case column name.

    The header is the first line that has a column starting with each required word, by commas, semicolons or tabs.
    """
    with reading(path, "a UTF-8 CSV file"):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        for start, line in enumerate(lines):
            for delimiter in ",;\t":
                header = [cell.strip().casefold() for cell in next(csv.reader([line], delimiter=delimiter), [])]
                if not all(any(cell.startswith(word) for cell in header) for word in required):
                    continue
                if len(set(header) - {""}) < len([cell for cell in header if cell]):
                    raise InputError(f"line {start + 1} names a column twice; rename or remove one")
                rows = enumerate(csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True), start + 2)
                cleaned = [(number, [cell.strip() for cell in row] + [""] * len(header)) for number, row in rows]
                return [(number, dict(zip(header, row, strict=False))) for number, row in cleaned if any(row)]
        raise InputError(f"has no header with the columns {' and '.join(required)}; add one")


def write_table(path: AnyPath, rows: Iterable[Sequence[object]]) -> None:
    """Write rows, whole or not at all. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(as_text, row) for row in rows)
