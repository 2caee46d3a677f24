"""A shape model from masks or meshes alone, with its correspondences, coefficients and curves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.meshing import mask_to_surface, resolved_vertices
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.surface import Surface, unbatched
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import world_grid
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.io import Organ, read_mask, read_surface, surfaces, write_surface
from torchmpam.io.checks import check_label
from torchmpam.io.datasets import declared_in
from torchmpam.io.files import check_outputs, for_all, naming, replacing
from torchmpam.io.folders import find_cases
from torchmpam.io.tables import write_table
from torchmpam.priors import ShapeConfig, ShapeModel
from torchmpam.priors.shape.quality import Curves, shape_curves
from torchmpam.progress import ForEach, silently
from torchmpam.registration import ReferenceConfig
from torchmpam.runs import default_device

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
    paths = {name: files[0] for name, files in find_cases(job.shapes, meshes=True).items()}
    flipped = {name: bool(job.mirror and fnmatchcase(name.casefold(), job.mirror.casefold())) for name in paths}
    if job.mirror and not any(flipped.values()):
        raise InputError(
            f"no case name matches {job.mirror!r}; give a pattern such as '*_R', without the file's suffix"
        )
    model_path, points, coefficients, curves, plot = outputs = [job.out / name for name in _OUTPUTS]
    meshes = {name: job.out / "meshes" / f"{name}.ply" for name in paths}
    check_outputs([*outputs, *meshes.values()], paths.values(), job.overwrite)

    def prepare(name: str) -> Surface:
        surface = _read_shape(paths[name], job).to(default_device())
        return surface.mirrored() if flipped[name] else surface

    shapes = for_all(prepare, list(paths), for_each, "Meshing")
    model, registered = ShapeModel.from_surfaces(shapes, job.reference, job.shape, for_each)
    poses, weights = model.encode(registered)
    aligned, own = transform_points(poses.inverse(), registered.vertices), {}
    for name, surface in zip(paths, unbatched(registered), strict=True):
        own[name] = surface.mirrored() if flipped[name] else surface
        write_surface(own[name], meshes[name])
    model.save(model_path)
    write_table(points, _point_rows(own, aligned))
    modes = [f"mode_{n}" for n in range(1, len(model.modes) + 1)]
    columns = zip(
        flipped.items(), (registered.volume() / 1000).tolist(), weights[:, : len(modes)].tolist(), strict=True
    )
    write_table(
        coefficients, [("case", "mirrored", "volume_ml", *modes), *((*case, ml, *w) for case, ml, w in columns)]
    )
    if len(shapes) > 2 and modes:
        _write_curves(shape_curves(aligned, len(modes), torch.Generator().manual_seed(0)), curves, plot)
    else:
        for stale in (curves, plot):
            stale.unlink(missing_ok=True)
    return model


def _read_shape(path: Path, job: ShapesJob) -> Surface:
    with naming(path):
        if path.suffix.lower() in surfaces.SUFFIXES:
            surface = read_surface(path)
            if not surface.topology.is_closed or not surface.radius() > float(surface.area()) ** 0.5 / 30:
                raise InputError("is no closed mesh of a solid; close its holes, or give a mask")
            mask = surface_to_mask(surface, world_grid(surface.vertices, _MESH_CELL * float(surface.radius())))
        else:
            organ = Organ(job.labels, declared_in(path.absolute().parent.parent).names)
            mask = read_mask(path, organ, orientation=job.orientation)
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
