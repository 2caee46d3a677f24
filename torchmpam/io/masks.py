"""A folder of labels or predictions, by case name."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import predictions
from torchmpam.io.anatomy import LabelMap, read_structures
from torchmpam.io.datasets import declared_in
from torchmpam.io.files import reading
from torchmpam.io.folders import find_masks
from torchmpam.io.labels import Label, Role, check_names, read_label, segments_in
from torchmpam.io.organ import Organ
from torchmpam.io.volumes import Source


def organ_in(path: Source, labels: Sequence[str]) -> Organ:
    """With the names from the ``dataset.json`` beside a label's folder."""
    return Organ(labels, declared_in(Path(path).absolute().parent.parent).names)


@dataclass(frozen=True)
class Masks:
    """Files that serve one purpose.

    Args:
        files: By case name.
        role: What they are.
        organ: Which of their labels are meant.
        orientation: For headers that have none.
    """

    files: Mapping[str, Source]
    role: Role
    organ: Organ
    orientation: str | None = None

    @classmethod
    def find(cls, path: Path, role: Role, labels: Sequence[str], orientation: str | None = None) -> Masks:
        """One file, or those in a folder."""
        files = find_masks([path], predictions.SUFFIXES if role != "reference" else ())
        return cls(files, role, organ_in(next(iter(files.values())), labels), orientation)

    def check(self) -> None:
        """Refuse labels that no file has a name for."""
        problems = []
        for path in self.files.values():
            try:
                return check_names(path, self.organ)
            except InputError as error:
                problems.append(error)
        raise problems[0]

    def read(self, name: str, grid: Volume | None = None) -> Label:
        """A case's label, on its own grid if it has one; ``grid`` is that of its scan or its reference."""
        return read_label(self.files[name], self.organ, grid, self.orientation, self.role, lambda: self.are_of_several)

    def read_all(self, name: str, structures: Sequence[Organ], grid: Volume | None = None) -> LabelMap:
        """As :meth:`read`, for any number of structures. If there is one, it is :attr:`organ`."""
        if len(structures) > 1:
            return read_structures(self.files[name], structures, grid, self.orientation, self.role)
        mask, ignored = self.read(name, grid)
        return LabelMap(mask.to(torch.uint8), ignored)

    @cached_property
    def are_of_several(self) -> bool:
        """A method that gives other labels in any case means label 1 by its 1s in all."""
        for path in self.files.values():
            with suppress(InputError), reading(path, "a prediction"):
                if (
                    len(segments_in(path)) > 1
                    or predictions.read_prediction(path, self.organ, None, self.orientation).has_several
                ):
                    return True
        return False
