"""Scoring a folder of predictions against reference labels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

from torchmpam.errors import InputError
from torchmpam.geometry.transforms import homogeneous, transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.io import Organ, dicom
from torchmpam.io.anatomy import LabelMap, identities, structures_in
from torchmpam.io.files import for_all, naming, reading
from torchmpam.io.grids import check_shape
from torchmpam.io.masks import Masks
from torchmpam.io.tables import write_table
from torchmpam.metrics import ABSENT, TOLERANCE, Scores, convention, score
from torchmpam.progress import ForEach, silently

MEAN = "mean"


class Row(NamedTuple):
    case: str
    structure: str
    scores: Scores


@dataclass(frozen=True)
class Pairs:
    """The cases to score: each has a reference, and may have a prediction."""

    predictions: Masks
    references: Masks
    structures: Sequence[Organ]

    @property
    def missing(self) -> list[str]:
        return [name for name in self.references.files if name not in self.predictions.files]


def pair_cases(
    predictions: Path,
    references: Path,
    labels: Sequence[str] = (),
    orientation: str | None = None,
    separate: bool = False,
) -> Pairs:
    """Match files by case name. A folder of predictions answers for every reference.

    ``labels`` choose one structure in the references, and in predictions that hold more than 0 and 1; or, if they are
    ``separate``, several. With none, each label of the references is one.
    """
    true = Masks.find(references, "reference", labels, orientation)
    predicted = replace(Masks.find(predictions, "prediction", labels, orientation), organ=true.organ)
    if predictions.is_file() and references.is_file():
        true = replace(true, files=dict(zip(predicted.files, true.files.values(), strict=True)))
    if unknown := [path for name, path in predicted.files.items() if name not in true.files]:
        raise InputError(f"{unknown[0]}: has no reference of the same name in {references}; add or rename it")
    if not predictions.is_dir():
        true = replace(true, files={name: true.files[name] for name in predicted.files})
    true.check()
    structures = structures_in(true.files.values(), true.organ, separate, orientation)
    if len(structures) > 1 and not separate and not predicted.are_of_several:
        raise InputError(
            f"{predictions}: holds one structure, but the references have {len(structures)}; name its labels with "
            "--label, or add --separate to score it as label 1"
        )
    organ = structures[0] if len(structures) == 1 else true.organ
    return Pairs(replace(predicted, organ=organ), replace(true, organ=organ), structures)


def evaluate(pairs: Pairs, tolerance: float = TOLERANCE, for_each: ForEach = silently) -> list[Row]:
    """Score each structure of each pair on its reference's grid. A missing prediction scores as an empty one."""
    structures, cases, seen = pairs.structures, list(pairs.references.files), set[int]()

    def of_case(case: str) -> list[Row]:
        reference = pairs.references.read_all(case, structures, _grid_for_contours(pairs, case))
        if case in pairs.predictions.files:
            prediction = pairs.predictions.read_all(case, structures, reference.classes)
            with naming(pairs.predictions.files[case]):
                reference = _holding(reference, prediction.classes)
            prediction = prediction.on(reference.classes)
        else:
            prediction = LabelMap(reference.classes.with_data(torch.zeros_like(reference.classes.data)))
        seen.update(reference.classes.data.flatten().bincount().nonzero()[:, 0].tolist())
        return [
            Row(case, name, score(prediction.of(index).mask, reference.of(index).mask, tolerance, reference.ignored))
            for index, (name, _) in enumerate(identities(structures))
        ]

    rows = [row for own in for_all(of_case, cases, for_each, "Scoring") for row in own]
    for number, each in enumerate(structures, 1):
        if each.labels and number not in seen and not set(each.values()) <= each.declared_values:
            raise InputError(f"{pairs.references.files[cases[0]]}: does not contain the chosen label; check --label")
    return rows


def _grid_for_contours(pairs: Pairs, case: str) -> Volume | None:
    """An RTSTRUCT has no grid of its own, so as a reference it takes its prediction's."""
    with reading(path := pairs.references.files[case], "a label"):
        is_contours = dicom.is_contours(Path(path)) and case in pairs.predictions.files
    return pairs.predictions.read_all(case, pairs.structures).classes if is_contours else None


def _holding(reference: LabelMap, prediction: Volume) -> LabelMap:
    """The reference on a grid that holds all of the prediction: editors crop a label to what is drawn."""
    grid = reference.classes
    if prediction.same_grid(grid) or not prediction.data.any():
        return reference
    to_voxels, size = grid.affine.inverse(), torch.tensor(grid.shape)
    first, last = transform_points(to_voxels, prediction.corners).aminmax(dim=0)
    if (last < 0).any() or (first > size).any():
        raise InputError("does not overlap its reference in world space; check that the two belong together")
    first, last = transform_points(to_voxels, prediction.trimmed().padded(1).corners).aminmax(dim=0)
    start = first.floor().clamp_max(0)
    shape = check_shape(((last.ceil() + 1).maximum(size) - start).tolist())
    affine = grid.affine @ homogeneous(torch.eye(3, dtype=torch.float64), start)
    return reference.on(Volume(grid.data.new_zeros(()).expand(shape), affine))


def scored(scores: Iterable[Scores]) -> list[Scores]:
    """Without the cases that rightly have no organ."""
    return [each for each in scores if not math.isnan(each.dice)]


def mean_scores(scores: Iterable[Scores]) -> Scores:
    """Failures count: one empty prediction makes the mean distances infinite."""
    return Scores(*map(fmean, zip(*(scored(scores) or [ABSENT]), strict=True)))


def mean_rows(rows: Sequence[Row]) -> list[Row]:
    """Each structure's mean over the cases, and then, if there are several, the mean of those."""
    names = dict.fromkeys(row.structure for row in rows)
    means = [Row(MEAN, name, mean_scores(row.scores for row in rows if row.structure == name)) for name in names]
    return [*means, Row(MEAN, MEAN, mean_scores(row.scores for row in means))] if len(means) > 1 else means


def write_scores(path: Path, rows: Sequence[Row], tolerance: float) -> None:
    """A CSV of the rows and their means. Only several structures have a column for their names."""
    width = 2 if len({row.structure for row in rows}) > 1 else 1
    lines = [(*row[:width], *row.scores, convention(tolerance)) for row in (*rows, *mean_rows(rows))]
    write_table(path, [(*Row._fields[:width], *Scores._fields, "convention"), *lines])
