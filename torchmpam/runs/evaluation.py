"""Scoring a folder of predictions against reference labels."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from torchmpam.errors import InputError
from torchmpam.io import Organ, read_mask
from torchmpam.io.datasets import declared_in
from torchmpam.io.files import naming
from torchmpam.io.folders import find_cases
from torchmpam.io.tables import write_table
from torchmpam.metrics import MISSED, TOLERANCE, Scores, convention, score
from torchmpam.progress import ForEach, silently


def pair_cases(predictions: Path, references: Path) -> dict[str, tuple[Path | None, Path]]:
    """Each case's prediction, if it has one, and reference. A folder of predictions answers for every reference."""
    predicted = {name: files[0] for name, files in find_cases([predictions], meshes=True).items()}
    true = {name: files[0] for name, files in find_cases([references]).items()}
    if predictions.is_file() and references.is_file():
        return dict.fromkeys(predicted, (predictions, references))
    if unknown := [name for name in predicted if name not in true]:
        raise InputError(
            f"{predicted[unknown[0]]}: has no reference of the same name in {references}; add or rename it"
        )
    return {name: (predicted.get(name), true[name]) for name in (true if predictions.is_dir() else predicted)}


def evaluate(
    pairs: dict[str, tuple[Path | None, Path]],
    labels: Sequence[str] = (),
    tolerance: float = TOLERANCE,
    orientation: str | None = None,
    for_each: ForEach = silently,
) -> dict[str, Scores]:
    """Score each pair on its reference's grid. A missing prediction scores as an empty one.

    ``labels`` choose the organ in the references, and in any prediction that has several non-zero values.
    """

    def of_pair(pair: tuple[Path | None, Path]) -> Scores:
        prediction, path = pair
        organ = Organ(labels, declared_in(path.absolute().parent.parent).names)
        reference = read_mask(path, organ, orientation=orientation)
        if not reference.data.any():
            raise InputError(f"{path}: does not contain the chosen label; check --label")
        if prediction is None:
            return MISSED
        with naming(prediction):
            return score(read_mask(prediction, organ, reference, orientation, "prediction"), reference, tolerance)

    return dict(zip(pairs, for_each(of_pair, list(pairs.values()), "Scoring"), strict=True))


def mean_scores(scores: Iterable[Scores]) -> Scores:
    """Failures count: one empty prediction makes the mean distances infinite."""
    return Scores(*map(fmean, zip(*scores, strict=True)))


def write_scores(path: Path, scores: dict[str, Scores], tolerance: float) -> None:
    """A CSV with a row for each case, and a last one for the mean."""
    rows = [*scores.items(), ("mean", mean_scores(scores.values()))]
    header = ("case", *Scores._fields, "convention")
    write_table(path, [header, *((name, *each, convention(tolerance)) for name, each in rows)])
