"""Each structure's three tests: of its volume, of its shape as a whole, and of each place on its surface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import fit_transform, transform_points
from torchmpam.progress import ForEach, silently
from torchmpam.study.design import Design, Effects, Model
from torchmpam.study.permutation import Family, permuted, shuffles

_ROUNDS = 4


@dataclass(frozen=True)
class Measured:
    """One structure in a design's N cases."""

    name: str
    volumes: Tensor
    """``(N,)`` ml; NaN where there is none to use."""
    has_surface: Tensor
    """``(N,)``"""
    surfaces: Callable[[], Surface]
    """Gives those as one batch. Only one structure's are in memory at a time."""


class Test(NamedTuple):
    """A row of ``tests.csv``."""

    structure: str
    measure: str
    """``volume``; ``shape``, whose effect is the root mean square over the surface; or ``vertex``, at its peak."""
    effect: float
    p: float
    p_corrected: float
    """Over all the vertices, measures and structures."""
    low: float | None
    high: float | None
    """The effect's 95 % interval, which is not corrected."""
    unit: str
    contrast: str
    cases: int
    statistic: float
    """F."""


class StructureMap(NamedTuple):
    """``(V,)`` values on the mean surface. An effect is in mm, and positive outward."""

    structure: str
    surface: Surface
    effects: Effects
    statistic: Tensor
    p_corrected: Tensor


def aligned(surfaces: Surface, remove_size: bool) -> Surface:
    """``(N, V, 3)`` surfaces without their poses, at their mean place and orientation.

    Vertices count for less where they are far from the mean, or a bump on one side would also show on the other.
    """
    centres = surfaces.vertices.mean(1, keepdim=True)
    shapes, weights = surfaces.vertices - centres, None
    if remove_size:
        shapes = shapes * ((radii := surfaces.radius()).mean() / radii)[:, None, None]
    moved = transform_points(fit_transform(shapes, shapes[0], "rigid"), shapes)
    for _ in range(_ROUNDS):
        moved = transform_points(fit_transform(shapes, mean := moved.mean(0), "rigid", weights), shapes)
        misses = (moved - mean).square().sum(-1)
        weights = 1 / (1 + misses / (4 * misses.median(1, keepdim=True).values + 1e-12))
    upright = fit_transform(moved.mean(0), shapes.mean(0), "rigid")
    return surfaces.with_vertices(transform_points(upright, moved) + centres.mean(0))


def displacements(surfaces: Surface) -> tuple[Surface, Tensor]:
    """The mean of aligned surfaces, and ``(N, V)`` how far each lies outside it along its normals."""
    mean = surfaces.with_vertices(surfaces.vertices.mean(0))
    return mean, ((surfaces.vertices - mean.vertices) * mean.normals()).sum(-1)


def compare_structures(
    design: Design,
    structures: Sequence[Measured],
    permutations: int = 5000,
    seed: int = 0,
    remove_size: bool = False,
    for_each: ForEach = silently,
) -> tuple[list[Test], list[StructureMap]]:
    """Three tests and a map for each structure. The chance of any false finding among them all is the corrected p."""
    keys = shuffles(permutations, len(design.subjects), seed)
    tests, nulls, maps = list[Test](), list[Tensor](), list[StructureMap]()

    def add(name: str, measure: str, model: Model, effects: Effects, null: Tensor, peak: int | None = 0) -> None:
        effect = float(effects.sizes.square().mean().sqrt() if peak is None else effects.sizes[peak])
        low, high = (None if peak is None else effect + sign * float(effects.margins[peak]) for sign in (-1, 1))
        unit, cases = "ml" if measure == "volume" else "mm", len(model.by.values)
        tests.append(Test(name, measure, effect, 1, 1, low, high, unit, effects.contrast, cases, float(null[0])))
        nulls.append(null)

    def measure(structure: Measured) -> None:
        model = design.model(known := structure.volumes.isfinite())
        residuals = model.residuals(structure.volumes[known, None])
        add(structure.name, "volume", model, model.effects(residuals), permuted(model, residuals, keys).highest)
        model = design.model(structure.has_surface)
        mean, heights = displacements(aligned(structure.surfaces(), remove_size))
        statistics = permuted(model, residuals := model.residuals(heights), keys)
        effects, peak = model.effects(residuals, pooled=True), int(statistics.observed.argmax())
        add(structure.name, "shape", model, effects, statistics.pooled, None)
        add(structure.name, "vertex", model, model.effects(residuals[:, peak, None]), statistics.highest)
        maps.append(StructureMap(structure.name, mean, effects, statistics.observed, statistics.observed))

    for_each(measure, structures, "Permuting")
    family = Family(torch.stack(nulls))
    tests = [
        test._replace(p=float(family.p(n, null[:1])), p_corrected=float(family.corrected(n, null[:1])))
        for n, (test, null) in enumerate(zip(tests, nulls, strict=True))
    ]
    return tests, [
        each._replace(p_corrected=family.corrected(3 * n + 2, each.statistic)) for n, each in enumerate(maps)
    ]
