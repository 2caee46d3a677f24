"""Which part of a label file a user means."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torchmpam.errors import InputError


@dataclass(frozen=True)
class Organ:
    """Which part of a label file is meant.

    Args:
        labels: Names or values, whose union it is. With none, it is all that is neither zero nor ignored.
        names: The values that each name stands for, as a data set declares them.
    """

    labels: Sequence[str | int] = ()
    names: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def ignored(self) -> list[int]:
        """The values of nnU-Net's ``ignore`` label, which marks what was not drawn."""
        return [value for name, values in self.names.items() if is_ignore(name) for value in values]

    @property
    def declared(self) -> dict[str, tuple[int, ...]]:
        """The data set's organs."""
        return {name: values for name, values in self.names.items() if 0 not in values and not is_ignore(name)}

    @property
    def declared_values(self) -> set[int]:
        return {value for values in self.declared.values() for value in values}

    def values(self) -> list[int]:
        """The values meant in a plain label map."""
        values: list[int] = []
        for label in self.labels:
            number = as_number(label)
            values += self.names[find_name(label, self.names)] if number is None else [number]
        for value in {0, *self.ignored}.intersection(values):
            meaning = "marks what is to be ignored" if value else "is the background"
            raise InputError(f"label {value} {meaning}; choose an organ with --label")
        return values

    def identity(self) -> tuple[str, int]:
        """A name for the organ, and its number in a label map of several."""
        by_value = {values: name for name, values in self.names.items()}
        names = [
            str(label) if (number := as_number(label)) is None else by_value.get((number,), f"label {number}")
            for label in self.labels
        ]
        known = set(map(plain, self.names))
        has_values = bool(self.labels) and all(as_number(each) or plain(str(each)) in known for each in self.labels)
        return " + ".join(names) or "organ", min(self.values()) if has_values else 1

    def is_named(self, name: str) -> bool:
        return plain(self.identity()[0]) == plain(name)


def is_ignore(name: str) -> bool:
    return plain(name) == "ignore"


def as_number(label: str | int) -> int | None:
    return int(float(label)) if re.fullmatch(r"\d+(\.0*)?", str(label).strip()) else None


def find_name(label: str | int, names: Iterable[str]) -> str:
    """The name that a user means, whatever its letter case and its spaces, hyphens or underscores."""
    known = {plain(name): name for name in names}
    if (found := known.get(plain(str(label)))) is None:
        fix = f"choose from {', '.join(known.values())}" if known else "no names are declared, so give its number"
        raise InputError(f"there is no label {label!r}; {fix}")
    return found


def plain(name: str) -> str:
    """Without what people vary in a name: its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name)).casefold()
