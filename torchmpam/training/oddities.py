"""Pointing out training labels that are probably mistakes, by how they differ from the other cases'."""

import logging
from collections.abc import Iterator, Sequence
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.errors import listed
from torchmpam.training.cases import StructureCase, TuningCase

logger = logging.getLogger(__name__)

# How many times larger, smaller, longer or flatter than the median a case may be.
_ODD_VOLUME, _ODD_PROPORTION = 2.5, 1.7
_MIRROR_LEAD = 0.3  # By how much better a label's surroundings may match the other cases' in a mirror.
_LEAST_CONTRAST = 0.75  # The share of the usual agreement between a case's edges and the other cases'.
_EDGE_LEAD = 1.1  # Of a right label over a shifted copy. In abdominal CT it is 1.2 to 1.4.
_VERTICES, _PATCH = 300, 11
_SHIFTS = 2 * torch.cat([torch.zeros(1, 3), torch.eye(3), -torch.eye(3)])  # In samples.


def point_out_odd_cases(
    cases: Sequence[TuningCase], names: Sequence[str], structures: Sequence[str], turns: Tensor
) -> None:
    """Warn of labels that are swapped left for right, lie off their image, or have an odd size or shape."""
    mirrored: dict[int, list[str]] = {}
    agreements = torch.full((len(cases), len(structures)), torch.nan)
    edges = torch.zeros(len(cases), len(_SHIFTS))
    for index, structure in enumerate(structures):
        having = [k for k, case in enumerate(cases) if index in case.structures]
        own = [cases[k].structures[index] for k in having]
        # Of many structures, some always have an odd size: stomachs and gallbladders fill and empty.
        for k, oddity in _odd_shapes(own) if len(structures) == 1 else ():
            logger.warning("%s: %s; check it", names[having[k]], oddity)
        if len(having) > 2:
            patches = torch.stack([_surroundings(cases[k], index) for k in having])
            leads = _agreements(patches.flip(1), patches) - _agreements(patches, patches)
            for k in (leads > _MIRROR_LEAD).nonzero()[:, 0].tolist():
                mirrored.setdefault(having[k], []).append(structure)
            contrasts = torch.stack(list(map(_contrasts, own)))
            agreements[having, index] = _agreements(contrasts[:, 0], contrasts[:, 0])
            edges[having] += (contrasts[..., 2, :] - contrasts[..., 1, :]).abs().mean((2, 3)).cpu()
    agreement = agreements.nanmean(1)
    # Fat or another contrast phase also lowers the agreement, but the label then still lies on the strongest edges.
    is_on_edges = edges[:, 0] > _EDGE_LEAD * edges[:, 1:].amax(1)
    is_off = (agreement < _LEAST_CONTRAST * agreement.nanmedian()) & ~is_on_edges
    for k, name in enumerate(names):
        if k in mirrored:
            logger.warning("%s: seems to be swapped left for right (%s); check it", name, listed(mirrored[k]))
        elif not torch.allclose(turns[k], torch.eye(3)):
            logger.warning("%s: lies another way than the others, and is turned; or its labels are swapped", name)
        elif is_off[k]:
            logger.warning("%s: the label seems to be shifted or flipped from its image; check it", name)


def _odd_shapes(cases: Sequence[StructureCase]) -> Iterator[tuple[int, str]]:
    volumes = [float(case.surface.volume()) / 1000 for case in cases]
    axes = torch.stack([torch.linalg.eigvalsh(case.surface.vertices.mT.cov()).log() / 2 for case in cases])
    axes = axes - axes.mean(1, keepdim=True)
    proportions = (axes - axes.median(0).values).abs().amax(1).exp().tolist()
    for k, (volume, proportion) in enumerate(zip(volumes, proportions, strict=True)):
        if not 1 / _ODD_VOLUME < volume / median(volumes) < _ODD_VOLUME:
            yield k, f"the label has {volume:.4g} ml, against a median of {median(volumes):.4g}"
        elif proportion > _ODD_PROPORTION:
            yield k, "the label's proportions are far from the other cases'"


def _surroundings(case: TuningCase, index: int) -> Tensor:
    """``(X, Y, Z, C)`` coarse intensities, less their mean, to three radii from a structure's centre."""
    own, pyramid = case.structures[index], case.context.pyramid
    line = torch.linspace(-3, 3, _PATCH, device=own.normals.device) * own.radius
    level = max(0, sum(float(grid.spacing.min()) < 0.5 * float(own.radius) for grid in pyramid.grids) - 1)
    places = pyramid.places(own.surface.vertices.mean(0) + torch.cartesian_prod(line, line, line))
    values = pyramid.read(pyramid.indices(places[:, None, None].expand(-1, 1, level + 1, -1))[0, level])
    return (values - values.mean(0)).view(_PATCH, _PATCH, _PATCH, -1)


def _contrasts(case: StructureCase) -> Tensor:
    """``(7, N, 4, C)`` profiles across the label's edge, less their means: where it is, and shifted each way."""
    level, offsets = case.levels[len(case.levels) // 2], case.normals.new_tensor([-3, -1, 1, 3])
    steps = _SHIFTS.to(offsets)[:, None, None] + offsets[:, None] * case.normals[:_VERTICES, None]
    values = level.sample(case.surface.vertices[:_VERTICES, None] + float(level.spacing.min()) * steps)
    return values - values.mean(-2, keepdim=True)


def _agreements(tried: Tensor, usual: Tensor) -> Tensor:
    """``(K,)`` the cosine of each of K arrays with the mean of the other cases' usual ones."""
    tried, usual = (F.normalize(each.flatten(1), dim=1) for each in (tried, usual))
    return F.cosine_similarity(tried, usual.sum(0) - usual).cpu()
