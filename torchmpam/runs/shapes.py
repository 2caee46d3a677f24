"""A shape model from masks or meshes alone, with its correspondences, coefficients and curves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.completion import completed
from torchmpam.geometry.meshing import mask_to_surface, resolved_vertices
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.surface import Surface, unbatched
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import world_grid
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.io import read_surface, surfaces, write_surface
from torchmpam.io.checks import check_label
from torchmpam.io.files import for_all, naming, replacing
from torchmpam.io.folders import find_masks
from torchmpam.io.labels import read_label
from torchmpam.io.masks import organ_in
from torchmpam.io.tables import read_table, write_table
from torchmpam.io.volumes import Source, stored_in
from torchmpam.priors import ShapeConfig, ShapeModel
from torchmpam.priors.shape.quality import Curves, shape_curves
from torchmpam.progress import ForEach, silently
from torchmpam.registration import ReferenceConfig
from torchmpam.runs import adoption, default_device
from torchmpam.runs.folder import Entry, OutputFolder

_ENTRY = "shapes"
_OUTPUTS = ("model.ssm", "points.csv", "coefficients.csv", "curves.csv", "curves.png")
_MESH_CELL = 0.02  # A mesh is cleaned by way of a mask with voxels of this many organ radii.


@dataclass(frozen=True)
class ShapesJob:
    """Shapes to learn from, and where the results go."""

    shapes: Sequence[Path]
    """Masks, closed meshes, or folders of those."""
    out: Path
    labels: Sequence[str] = ()
    mirror: str | None = None
    """A pattern such as ``*_R``: the cases whose names match are flipped from left to right."""
    orientation: str | None = None
    overwrite: bool = False
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    shape: ShapeConfig = field(default_factory=ShapeConfig)


@full_precision()
def learn_shape_model(job: ShapesJob, for_each: ForEach = silently) -> ShapeModel:
    """Learn the model, and write it with its tables and each case's corresponding mesh."""
    paths = find_masks(job.shapes)
    flipped = {name: bool(job.mirror and fnmatchcase(name.casefold(), job.mirror.casefold())) for name in paths}
    if job.mirror and not any(flipped.values()):
        raise InputError(
            f"no case name matches {job.mirror!r}; give a pattern such as '*_R', without the file's suffix"
        )
    folder, files = OutputFolder(job.out, partial(_adopted, job.out)), [*_OUTPUTS, *map(_mesh_file, paths)]
    folder.check({_ENTRY: files}, job.overwrite, [file for path in paths.values() for file in stored_in(path)])

    def prepare(name: str) -> Surface:
        surface = _read_shape(paths[name], job).to(default_device())
        return surface.mirrored() if flipped[name] else surface

    shapes = for_all(prepare, list(paths), for_each, "Meshing")
    model, registered = ShapeModel.from_surfaces(shapes, job.reference, job.shape, for_each)
    with folder.replacing(Entry(_ENTRY), job.overwrite) as stage:
        _write(stage, model, registered, flipped)
    return model


def _mesh_file(name: str) -> str:
    return f"meshes/{name}.ply"


def _adopted(out: Path, name: str) -> Entry | None:
    """Version 0.5.0 wrote the meshes first, and then the other files in their order."""
    outputs = [out / file for file in _OUTPUTS]
    if not (outputs[0].exists() and outputs[2].exists()):
        return None
    meshes = [out / _mesh_file(row.cells[0]) for row in read_table(outputs[2], ["case"]).rows]
    last = outputs[-1] if outputs[-1].exists() else outputs[2]
    return adoption.adopted(
        name, out, adoption.no_newer_than([last], outputs) + adoption.no_newer_than(outputs[:1], meshes)
    )


def _write(out: Path, model: ShapeModel, registered: Surface, flipped: Mapping[str, bool]) -> None:
    model_path, points, coefficients, curves, plot = (out / name for name in _OUTPUTS)
    poses, weights = model.encode(registered)
    aligned, own = transform_points(poses.inverse(), registered.vertices), {}
    for name, surface in zip(flipped, unbatched(registered), strict=True):
        own[name] = surface.mirrored() if flipped[name] else surface
        write_surface(own[name], out / _mesh_file(name))
    model.save(model_path)
    write_table(points, _point_rows(own, aligned))
    modes = [f"mode_{n}" for n in range(1, len(model.modes) + 1)]
    columns = zip(
        flipped.items(), (registered.volume() / 1000).tolist(), weights[:, : len(modes)].tolist(), strict=True
    )
    write_table(
        coefficients, [("case", "mirrored", "volume_ml", *modes), *((*case, ml, *w) for case, ml, w in columns)]
    )
    if len(flipped) > 2 and modes:
        _write_curves(shape_curves(aligned, len(modes), torch.Generator().manual_seed(0)), curves, plot)


def _read_shape(path: Source, job: ShapesJob) -> Surface:
    with naming(path):
        if Path(path).suffix.lower() in surfaces.SUFFIXES:
            surface = read_surface(path)
            if not surface.topology.is_watertight or not surface.radius() > float(surface.area()) ** 0.5 / 30:
                raise InputError("is no closed mesh of a solid; close its holes, or give a mask")
            mask = surface_to_mask(surface, world_grid(surface.vertices, _MESH_CELL * float(surface.radius())))
        else:
            mask, ignored = read_label(path, organ_in(path, job.labels), None, job.orientation)
            mask = completed(mask, ignored) if ignored else mask
        check_label(mask, path.name)
        return mask_to_surface(mask, resolved_vertices(mask, job.reference.vertices))


def _point_rows(own: Mapping[str, Surface], aligned: Tensor) -> Iterator[Sequence[object]]:
    yield "case", "point", "r", "a", "s", "aligned_r", "aligned_a", "aligned_s"
    for (name, surface), points in zip(own.items(), aligned, strict=True):
        rows = torch.cat([surface.vertices, points], 1).double().round(decimals=3).tolist()
        yield from ((name, index, *row) for index, row in enumerate(rows))


def _write_curves(curves: Curves, table: Path, plot: Path) -> None:
    from matplotlib.figure import Figure

    values, modes = [curve.tolist() for curve in curves], range(1, len(curves.compactness) + 1)
    write_table(
        table, [("modes", "compactness", "generalisation_mm", "specificity_mm"), *zip(modes, *values, strict=True)]
    )
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    titles = "Compactness (share of variance)", "Generalisation (mm)", "Specificity (mm)"
    for axes, curve, title in zip(figure.subplots(1, 3), values, titles, strict=True):
        axes.plot(modes, curve, marker=".")
        axes.set(title=title, xlabel="Modes")
    with replacing(plot) as scratch:
        figure.savefig(scratch, dpi=120)
