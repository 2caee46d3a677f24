"""A study's outputs: its tables, its meshes, and a page with maps, plots and the method."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

from torchmpam.io.surfaces import write_surface_values
from torchmpam.io.tables import write_table
from torchmpam.runs import pictures
from torchmpam.runs.atlases import slug
from torchmpam.runs.report import write_page
from torchmpam.study import Measured, StructureMap, Test, Variable

if TYPE_CHECKING:
    from torchmpam.runs.study import Study

OUTPUTS = _TESTS, _CASES, _PAGE = "tests.csv", "cases.csv", "compare.html"

_LEVEL = 0.05
_GREY, _FADED = 0.87, 0.25  # Where nothing is shown, a vertex keeps this share of its colour.
_VIEWS = (pictures.FRONT, pictures.BACK, pictures.LEFT, pictures.ABOVE, pictures.BELOW)


def write_study(folder: Path, study: Study) -> None:
    write_table(folder / _TESTS, [Test._fields, *study.tests], quoted=True)
    write_table(folder / _CASES, [["group", "case", "structure", "why", "done"], *sorted(study.notes)], quoted=True)
    sections = []
    for measured, each in zip(study.measured, study.maps, strict=True):
        sizes, margins = each.effects.sizes, each.effects.margins
        values = {"effect": sizes, "p_corrected": each.p_corrected, "low": sizes - margins, "high": sizes + margins}
        write_surface_values(
            each.surface, values | {"F": each.statistic}, folder / f"meshes/{slug(each.structure)}.vtk"
        )
        limit = max(float(sizes.abs().max()), 1e-6)
        sections.append(
            {
                "map": each,
                "limit": limit,
                "shown": float((each.p_corrected < _LEVEL).double().mean()),
                "pictures": _painted(each, limit),
                "plot": _volume_plot(study.design.by, measured),
            }
        )
    write_page(folder / _PAGE, "compare.html", study=study, sections=sections, level=_LEVEL)


def _painted(each: StructureMap, limit: float) -> list[pictures.Picture]:
    colours = torch.from_numpy(colormaps["coolwarm"]((each.effects.sizes / limit / 2 + 0.5).numpy())[:, :3])
    colours = colours.where(each.p_corrected[:, None] < _LEVEL, _GREY + _FADED * (colours - _GREY))
    return [pictures.surface_picture([(each.surface, colours)], view) for view in _VIEWS]


def _volume_plot(by: Variable, measured: Measured) -> str:
    figure = Figure(figsize=(3.6, 3.6), dpi=120, layout="constrained")
    axes, known = figure.subplots(), measured.volumes.isfinite()
    places, volumes = by.values[known].double().numpy(), measured.volumes[known].numpy()
    if by.levels:
        groups = range(len(by.levels))
        axes.boxplot([volumes[places == group] for group in groups], positions=groups, widths=0.6, showfliers=False)
        axes.set_xticks(groups, by.levels, parse_math=False)
        places = places + np.random.default_rng(0).uniform(-0.2, 0.2, len(places))
    axes.scatter(places, volumes, s=12, alpha=0.7)
    axes.set_xlabel(by.name, parse_math=False)
    axes.set_ylabel("Volume (ml)")
    figure.savefig(content := io.BytesIO(), format="png")
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
