"""What an atlas learned, as a table and as a page."""

import colorsys
from pathlib import Path
from typing import Any

import torch

from torchmpam.atlas import Atlas
from torchmpam.priors import MPAM, ShapeModel, Structure
from torchmpam.runs import pictures
from torchmpam.runs.report import write_page

_SHAPE_MODES, _APPEARANCE_MODES = 4, 9


def summarise(atlas: Atlas) -> list[dict[str, str]]:
    """The training summary, in words: a table for the anatomy if it has several structures, and one for each."""
    tables = list(map(_summary, atlas.structures))
    if len(tables) == 1 and not atlas.summary.left_out:
        return tables
    pairs = [f"{atlas.names[a]} and {atlas.names[b]}" for a, b in atlas.arrangement.touching.triu().nonzero().tolist()]
    anatomy = {"Structures": str(len(tables)), "Training scans": str(atlas.summary.cases)}
    return [
        anatomy | {"Touching": "; ".join(pairs) or "none", "Left out": ", ".join(atlas.summary.left_out) or "none"},
        *tables,
    ]


def _summary(structure: Structure) -> dict[str, str]:
    summary, shape, appearance = structure.summary, structure.shape_prior, structure.appearance_prior
    normalisation = appearance.sampling.normalisation
    windows = ", ".join(
        f"{low:.4g} to {high:.4g}" for low, high in zip(normalisation.low, normalisation.high, strict=True)
    )
    return {
        "Structure": f"{summary.name} (label {summary.value})",
        "Training scans": str(summary.cases),
        "Intensities": f"{windows} {'SD of each scan' if normalisation.by_scan else 'HU'}",
        "Mean shape": f"{len(shape.mean)} vertices, {shape.reference.volume() / 1000:.4g} ml",
        "Registration to the labels": f"Dice {summary.registration_dice:.3f}",
        "Shape modes": f"{len(shape.modes)} learned, {shape.n_coefficients - len(shape.modes)} affine and smooth",
        "Boosted clustering": f"{summary.clusters} modes, which kept {summary.profiles_kept:.0%} of the profiles",
        "Appearance prior": f"MPAM with {len(appearance.scales[0].means)} tuned modes a scale"
        if isinstance(appearance, MPAM)
        else appearance.sampling.config.kind,
        "Scales": ", ".join(f"{step:.2g}" for step in appearance.sampling.steps) + " mm a sample",
    }


@torch.no_grad()
def write_inspection(atlas: Atlas, path: Path) -> None:
    """The summaries, each structure's appearance modes with their profiles, and its shape modes at ± 2 SD."""
    tables, structures = summarise(atlas), []
    for table, structure in zip(tables[-len(atlas.structures) :], atlas.structures, strict=True):
        prior, shape = structure.appearance_prior, structure.shape_prior
        rays = prior.sampling.config.rays
        structures.append({
            "summary": table,
            "boundary": 100 * rays.inward / max(1, rays.length - 1),
            "scales": [_scale(prior, index) for index in range(len(prior.scales))] if isinstance(prior, MPAM) else [],
            "shape_modes": [_shape_mode(shape, index) for index in range(min(_SHAPE_MODES, len(shape.modes)))],
        })  # fmt: skip
    write_page(path, "atlas.html", anatomy=tables[0] if len(tables) > len(structures) else None, structures=structures)


def _scale(appearance: MPAM, index: int) -> dict[str, Any]:
    means, length = appearance.scales[index].means.cpu(), appearance.sampling.config.rays.length
    likeliest = appearance.scales[index].log_weights(appearance.harmonics)[:, 0].argmax(1).cpu()
    shares = likeliest.bincount(minlength=len(means)) / len(likeliest)
    colours, modes = torch.full((len(means), 3), 0.6), []
    for rank, mode in enumerate(shares.argsort(descending=True)[:_APPEARANCE_MODES].tolist()):
        colours[mode] = torch.tensor(colorsys.hsv_to_rgb(rank * 4 / _APPEARANCE_MODES % 1, 0.65, 1.0))
        profile = enumerate(means[mode, :length].clamp(-2, 2).tolist())  # The middle ray's first channel.
        points = " ".join(f"{100 * place / max(1, length - 1):.1f},{30 - 14 * value:.1f}" for place, value in profile)
        colour = "#" + bytes((255 * colours[mode]).long().tolist()).hex()
        modes.append({"index": mode, "share": float(shares[mode]), "points": points, "colour": colour})
    painted = [(appearance.reference, colours[likeliest])]
    views = pictures.FRONT, pictures.BACK, pictures.BELOW
    return {
        "step": appearance.sampling.steps[index],
        "modes": [mode for mode in modes if mode["share"]],
        "pictures": [pictures.surface_picture(painted, view) for view in views],
    }


def _shape_mode(shape: ShapeModel, index: int) -> dict[str, Any]:
    moves, width = shape.modes[index].norm(dim=1), 1.4 * float((shape.mean.amax(0) - shape.mean.amin(0)).max())
    drawn = []
    for deviations, caption in ((-2, "−2 SD"), (0, "Mean"), (2, "+2 SD")):
        surface = shape(shape.mean.new_tensor([0] * index + [deviations]))
        colours = pictures.heat(moves / moves.max() * abs(deviations) / 2)
        drawn.append((caption, pictures.surface_picture([(surface, colours)], pictures.FRONT, width)))
    return {"share": float(shape.spreads[index] ** 2 / shape.spreads.square().sum()), "pictures": drawn}
