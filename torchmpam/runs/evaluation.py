"""Scoring a folder of predictions against reference labels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch

from torchmpam.errors import InputError
from torchmpam.geometry.resampling import resample_mask
from torchmpam.geometry.transforms import homogeneous, transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.io.files import for_all, naming
from torchmpam.io.grids import check_shape
from torchmpam.io.labels import Label
from torchmpam.io.masks import Masks
from torchmpam.io.tables import write_table
from torchmpam.metrics import ABSENT, MISSED, TOLERANCE, Scores, convention, score
from torchmpam.progress import ForEach, silently


@dataclass(frozen=True)
class Pairs:
    """The cases to score: each has a reference, and may have a prediction."""

    predictions: Masks
    references: Masks

    @property
    def missing(self) -> list[str]:
        return [name for name in self.references.files if name not in self.predictions.files]


def pair_cases(
    predictions: Path, references: Path, labels: Sequence[str] = (), orientation: str | None = None
) -> Pairs:
    """Match files by case name. A folder of predictions answers for every reference.

    ``labels`` choose the organ in the references, and in predictions that hold more than 0 and 1.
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
    return Pairs(predicted, true)


def evaluate(pairs: Pairs, tolerance: float = TOLERANCE, for_each: ForEach = silently) -> dict[str, Scores]:
    """Score each pair on its reference's grid. A missing prediction scores as an empty one."""
    organ, names, has_organ = pairs.references.organ, list(pairs.references.files), []

    def of_case(name: str) -> Scores:
        reference = pairs.references.read(name)
        has_organ.append(bool(reference.mask.data.any()))
        if name not in pairs.predictions.files:
            return MISSED if has_organ[-1] else ABSENT
        prediction = pairs.predictions.read(name, reference.mask).mask
        with naming(pairs.predictions.files[name]):
            reference = _holding(reference, prediction)
        return score(resample_mask(prediction, reference.mask), reference.mask, tolerance, reference.ignored)

    scores = dict(zip(names, for_all(of_case, names, for_each, "Scoring"), strict=True))
    if organ.labels and not any(has_organ) and not set(organ.values()) <= organ.declared_values:
        raise InputError(f"{pairs.references.files[names[0]]}: does not contain the chosen label; check --label")
    return scores


def _holding(reference: Label, prediction: Volume) -> Label:
    """The reference on a grid that holds all of the prediction: editors crop a label to what is drawn."""
    grid = reference.mask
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


def write_scores(path: Path, scores: dict[str, Scores], tolerance: float) -> None:
    """A CSV with a row for each case, and a last one for the mean."""
    rows = [*scores.items(), ("mean", mean_scores(scores.values()))]
    header = ("case", *Scores._fields, "convention")
    write_table(path, [header, *((name, *each, convention(tolerance)) for name, each in rows)])
