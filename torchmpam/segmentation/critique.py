"""What the priors have against a network's prediction of a patch. This is a quick fit, without the context network."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.priors.appearance.outline import Outline, mask_endings
from torchmpam.priors.appearance.prior import View
from torchmpam.priors.terms import BoundTerm
from torchmpam.segmentation.fitting import Stage, run_stages
from torchmpam.segmentation.placement import PlacementConfig
from torchmpam.segmentation.predictions import agreement, outline_near, overlay
from torchmpam.segmentation.segmenter import Segmenter
from torchmpam.settings import Settings

_WITNESSES = 150
_MOST_PIECES = 12  # Of a class that are judged one by one. An untrained network makes thousands.
_SLIVER = 1e-3  # mm; within so much less than a box's corners lies that very box.
_LEAST_SEEN = 0.05  # The share of a structure that must be in the patch for it to be fitted.


@dataclass(frozen=True)
class CritiqueConfig(Settings):
    """How a prediction is judged.

    Args:
        placement: The fit of the whole anatomy to it.
        stages: That of each surface.
        beside: Its outline's weight beside the appearance prior's, where there are images,
        alone: and where there are none.
        nudge: The log odds that a fit adds inside itself, and takes away outside. A surer prediction stands.
        agreement: The Dice with its prediction that a fit needs to count as that structure.
        speck: A piece with less than this share of its structure's usual volume is a speck. Without such a fit it goes,
            unless the patch's edge cuts it.
        reach: It also goes if it is this far from the fit, in its root mean square radii; and any piece at twice that.
        seen: A fit overrules even a sure prediction if it has this share of the training labels' support,
        refuted: and the prediction's outline less than this share of the fit's.
    """

    placement: PlacementConfig = field(default_factory=lambda: PlacementConfig(weight=15, steps=8, rate=0.5, sizes=()))
    stages: tuple[Stage, ...] = (Stage(0, 2, 3.0, 1.5, vertices=120), Stage(2, 1, 2.5, vertices=300))
    beside: float = 0.3
    alone: float = 0.3
    nudge: float = 3.0
    agreement: float = 0.5
    reach: float = 0.7
    speck: float = 0.03
    seen: float = 0.8
    refuted: float = 0.45

    may_be_zero = ("nudge", "speck", "refuted")


class _Fit(NamedTuple):
    surface: Surface
    inside: Volume
    """On the part of the patch around it."""
    agrees: bool
    overrules: bool


@torch.no_grad()
def critique(
    segmenter: Segmenter, classes: Volume, odds: Tensor | None, image: Volume | None, config: CritiqueConfig
) -> Volume:
    """The nearest thing to a prediction that the anatomy could be. What may be right is left as it is.

    Args:
        segmenter: The priors.
        classes: Each voxel's predicted structure, numbered from 1; some voxel has one.
        odds: ``(1 + S, X, Y, Z)`` the logits of the background and those structures, if the prediction is not sure.
        image: On the same grid.
        config: The settings.
    """
    structures = segmenter.structures
    starts, affine = overlay(structures, segmenter.arrangement, classes, config.placement, may_be_turned=True)
    given, target = Volume(classes.data, affine), Volume(classes.data.clone(), affine)
    image = image and Volume(image.data, affine)
    pieces = _pieces(given)
    fits = [_fitted(segmenter, n, each, given, n + 1 in pieces, image, config) for n, each in enumerate(starts)]
    for number, fit in enumerate(fits, 1):
        if fit.agrees or fit.overrules:
            _redraw(target, number, fit, odds, config)
    sizes = {number: sum(map(len, largest)) for number, (largest, _) in pieces.items()}
    is_placed = 3 * sum(size for number, size in sizes.items() if fits[number - 1].agrees) > sum(sizes.values())
    for number, (largest, dust) in pieces.items():
        usual = 4 / 3 * torch.pi * structures[number - 1].shape_prior.radius ** 3
        meanings = [_meant(given, voxels, number, fits, usual, is_placed, config) for voxels in largest]
        for voxels, meant in zip([*largest, dust], [*meanings, 0], strict=True):
            if meant != number:
                target.data[voxels[target.data[voxels.unbind(1)] == number].unbind(1)] = meant
    return classes.with_data(target.data)


def _fitted(
    segmenter: Segmenter,
    index: int,
    surface: Surface,
    classes: Volume,
    is_predicted: bool,
    image: Volume | None,
    config: CritiqueConfig,
) -> _Fit:
    structure, overrules = segmenter.structures[index], False
    shape, prior = structure.shape_prior, structure.appearance_prior
    if is_fitted := is_predicted and classes.contains(surface.vertices).float().mean() > _LEAST_SEEN:
        outline = outline_near(structure, classes, index + 1, surface, config.beside if image else config.alone)
        view = prior.bind(prior.scan(image), surface) if image else None
        terms: list[BoundTerm] = [outline, *([view] if view else [])]
        *_, surface = run_stages(surface, config.stages, shape, prior.sampling, terms, segmenter.config)
        if view:
            own, theirs = _supports(surface, view, outline)
            overrules = own > config.seen * structure.summary.boundary and theirs < config.refuted * own
    inside, dice = agreement(surface, classes, index + 1)
    return _Fit(surface, inside, bool(is_fitted and dice > config.agreement), overrules)


def _supports(surface: Surface, view: View, outline: Outline) -> list[float]:
    """The appearance prior's for a surface, and for the outline that its rays meet."""
    evidence = view.evidence(surface, len(view.levels) // 2, _WITNESSES)
    reach = view.prior.sampling.config.rays.reach
    endings = mask_endings(outline.mask, evidence.origins, evidence.normals, evidence.step, reach)
    offsets = torch.arange(-reach - 1, reach + 2).to(endings)
    everywhere = evidence.probabilities @ (-(evidence.offsets[:, None] - offsets).square() / 2).exp()
    supports = torch.stack([evidence.support(1.0), (everywhere * endings).sum(-1)])
    return ((supports * evidence.visible).sum(-1) / evidence.visible.sum().clamp_min(_WITNESSES / 3)).tolist()


def _redraw(target: Volume, number: int, fit: _Fit, odds: Tensor | None, config: CritiqueConfig) -> None:
    """Move a structure's boundary towards its fit, and fill its holes."""
    from scipy import ndimage

    box = target.around(fit.inside.corners, -_SLIVER)
    inside, own = fit.inside.data, box.data == number
    if fit.overrules:
        wanted = inside
    elif odds is not None:
        logits = target.with_data(odds).around(fit.inside.corners, -_SLIVER).data
        disputed = (inside ^ own).nonzero().unbind(1)
        others = (
            logits.movedim(0, -1)[disputed].index_fill(1, own.new_tensor(number, dtype=torch.long), -torch.inf).amax(1)
        )
        wanted = own.index_put(
            disputed, logits[number][disputed] - others + config.nudge * (2 * inside[disputed] - 1) > 0
        )
    else:
        wanted = own
    gaps, within = ndimage.label(~wanted.numpy(force=True))[0], inside.numpy(force=True)
    outer = np.concatenate([gaps[~within], *(np.take(gaps, (0, -1), axis).ravel() for axis in range(3))])
    holes = torch.from_numpy(np.bincount(outer, minlength=gaps.max() + 1)[gaps] == 0).to(own.device)
    box.data.masked_fill_(own & ~wanted, 0).masked_fill_(wanted | (holes & (box.data == 0)), number)


def _pieces(classes: Volume) -> dict[int, tuple[list[Tensor], Tensor]]:
    """For each class, the ``(N, 3)`` voxels of each of its largest connected pieces, and of all the rest."""
    from scipy import ndimage

    labels, pieces = classes.data.numpy(force=True), {}
    for number, box in enumerate(ndimage.find_objects(labels), 1):
        if box:
            parts = torch.from_numpy(ndimage.label(labels[box] == number, np.ones((3, 3, 3)))[0])
            voxels = parts.nonzero()
            owners, order = parts[voxels.unbind(1)].sort()
            voxels = (voxels[order] + torch.tensor([each.start for each in box])).to(classes.data.device)
            ranked = sorted(voxels.split(owners.bincount()[1:].tolist()), key=len, reverse=True)
            pieces[number] = ranked[:_MOST_PIECES], torch.cat([voxels[:0], *ranked[_MOST_PIECES:]])
    return pieces


def _meant(
    classes: Volume,
    voxels: Tensor,
    number: int,
    fits: Sequence[_Fit],
    usual: float,
    is_placed: bool,
    config: CritiqueConfig,
) -> int:
    """The class that a piece should have: its own, that of the structure in whose place it lies, or the background."""
    fit, some = fits[number - 1], voxels[:: 1 + len(voxels) // 300]
    points, vertices = (
        transform_points(classes.affine.to(fit.surface.vertices), some.to(fit.surface.vertices)),
        fit.surface.vertices,
    )

    def share_in(fit: _Fit) -> float:
        return float(fit.inside.to(points.dtype).sample(points, "nearest", "zeros").mean())

    is_cut = ((voxels == 0) | (voxels == voxels.new_tensor(classes.shape) - 1)).any()
    is_speck = len(voxels) * classes.voxel_volume < config.speck * usual
    if is_speck and not (fit.agrees or is_cut):
        return 0
    if not (fit.agrees or is_placed) or share_in(fit) > 0.2:
        return number
    for other, rival in enumerate(fits, 1):
        if not (fit.agrees or rival.agrees) and share_in(rival) > 0.5:
            return other
    gap = (points - vertices[nearest(points, vertices)]).norm(dim=1).min()
    return 0 if gap > config.reach * (1 if fit.agrees and is_speck else 2) * vertices.var(0).sum().sqrt() else number
