"""Tables and plots that compare configs on the same cases."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchmpam.io.files import replacing
from torchmpam.io.tables import write_table
from torchmpam.metrics import TOLERANCE, Scores, convention

OUTPUTS = ("cases.csv", "summary.csv", "differences.csv", "boxplots.png")


class Outcome(NamedTuple):
    """One held-out case under one config."""

    config: str
    fold: int
    case: str
    status: str
    confidence: float
    scores: Scores


def score_tables(outcomes: Sequence[Outcome]) -> dict[str, np.ndarray]:
    """Each config's ``(cases, metrics)`` scores, with the cases in one order."""
    ordered = sorted(outcomes, key=lambda outcome: outcome.case)
    configs = dict.fromkeys(outcome.config for outcome in outcomes)
    return {name: np.array([each.scores for each in ordered if each.config == name]) for name in configs}


@np.errstate(invalid="ignore")  # A lost organ is infinitely far, and then the spread is undefined.
def mean_and_deviation(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """A row of "mean ± SD" for each config."""
    return [
        [name, *(f"{column.mean():.3f} ± {column.std(ddof=1):.3f}" for column in table.T)]
        for name, table in score_tables(outcomes).items()
    ]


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
    columns = (*Scores._fields, "start", "convention")
    write_table(cases, [(*Outcome._fields[:-1], *columns), *((*each[:-1], *each.scores, *notes) for each in outcomes)])
    write_table(summary, [("config", *columns), *((*row, *notes) for row in mean_and_deviation(outcomes))])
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
