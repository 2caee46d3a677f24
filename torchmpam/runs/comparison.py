"""Tables and plots that compare configs on the same cases."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchmpam.io.files import replacing
from torchmpam.io.tables import write_table
from torchmpam.metrics import TOLERANCE, Scores, convention
from torchmpam.runs.evaluation import MEAN, mean_scores

OUTPUTS = ("cases.csv", "summary.csv", "differences.csv", "boxplots.png")


class Outcome(NamedTuple):
    """One structure of one held-out case, under one config."""

    config: str
    fold: int
    case: str
    status: str
    confidence: float
    scores: Scores
    structure: str = ""


def structures_of(outcomes: Sequence[Outcome]) -> list[str]:
    """Their names and then :data:`MEAN`; or none, if there is only one."""
    names = list(dict.fromkeys(outcome.structure for outcome in outcomes))
    return [*names, MEAN] if len(names) > 1 else []


def score_tables(outcomes: Sequence[Outcome], structure: str = MEAN) -> dict[str, np.ndarray]:
    """Each config's ``(cases, metrics)`` scores, with the cases in one order: a structure's, or each case's mean."""
    scores: dict[str, dict[str, list[Scores]]] = {outcome.config: {} for outcome in outcomes}
    for each in sorted(outcomes, key=lambda outcome: outcome.case):
        if structure in (MEAN, each.structure):
            scores[each.config].setdefault(each.case, []).append(each.scores)
    return {name: np.array([mean_scores(own) for own in cases.values()]) for name, cases in scores.items()}


@np.errstate(invalid="ignore")  # A lost structure is infinitely far, and then the spread is undefined.
def mean_and_deviation(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """A row of "mean ± SD" for each config; or, of several structures, for each of those too, and for their mean."""
    rows, structures = [], structures_of(outcomes)
    for structure in structures or [MEAN]:
        for name, table in score_tables(outcomes, structure).items():
            columns = np.ma.masked_array(table, np.isnan(table)).T
            spreads = (f"{float(column.mean()):.3f} ± {np.std(column.compressed(), ddof=1):.3f}" for column in columns)
            rows.append([name, *[structure] * bool(structures), *spreads])
    return rows


@np.errstate(invalid="ignore")
def paired_difference(first: np.ndarray, second: np.ndarray) -> tuple[float, float, float]:
    """The mean of ``second - first``, and its 95 % confidence interval by Student's t."""
    from scipy import stats

    differences = second - first
    reach = stats.t.ppf(0.975, len(differences) - 1) * differences.std(ddof=1) / len(differences) ** 0.5
    return float(differences.mean()), float(differences.mean() - reach), float(differences.mean() + reach)


def write_comparison(folder: Path, outcomes: Sequence[Outcome], start: str) -> None:
    """Write :data:`OUTPUTS`. Differences are from the first config."""
    cases, summary, differences, plots = (folder / name for name in OUTPUTS)
    notes, tables = (start, convention(TOLERANCE)), score_tables(outcomes)
    columns, named = (*Scores._fields, "start", "convention"), ["structure"] * bool(structures_of(outcomes))
    lines = [(*each[:3], *[each.structure] * len(named), *each[3:5], *each.scores, *notes) for each in outcomes]
    write_table(cases, [(*Outcome._fields[:3], *named, *Outcome._fields[3:5], *columns), *lines])
    write_table(summary, [("config", *named, *columns), *((*row, *notes) for row in mean_and_deviation(outcomes))])
    baseline, *others = tables
    rows = [
        (name, baseline, metric, *paired_difference(tables[baseline][:, index], tables[name][:, index]))
        for name in others
        for index, metric in enumerate(Scores._fields)
    ]
    write_table(differences, [("config", "minus", "metric", "mean", "low_95", "high_95"), *rows])
    _plot(plots, tables, start)


def _plot(path: Path, tables: dict[str, np.ndarray], start: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 1.6 + 0.5 * len(tables)), layout="constrained")
    titles = {"dice": "Dice", "assd": "ASSD (mm)", "hd95": "HD95 (mm)", "srvd": "SRVD (%)"}
    lost = [int(np.isinf(table).any(1).sum()) for table in tables.values()]
    names = [f"{name} ({count} lost)" if count else name for name, count in zip(tables, lost, strict=True)]
    for axes, (metric, title) in zip(figure.subplots(1, len(titles), sharey=True), titles.items(), strict=True):
        columns = [table[:, Scores._fields.index(metric)] for table in tables.values()]
        axes.boxplot([column[np.isfinite(column)] for column in columns], orientation="horizontal", widths=0.6)
        axes.set_yticks(range(1, len(names) + 1), names, parse_math=False)
        axes.set_xlabel(title)
    figure.suptitle(f"Held-out cases, {start}")
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=120)
