"""Unlabelled scans as training cases: what the atlas finds in them, and can trust, is their label."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io.anatomy import LabelMap
from torchmpam.segmentation.labelling import class_map
from torchmpam.segmentation.trust import trusted_labels
from torchmpam.training.cases import CaseMaker, ContextCase
from torchmpam.training.config import UnlabelledConfig
from torchmpam.training.drawn import Drawn

_UPRIGHT = 0.8  # The cosine of the largest turn that a case keeps.


class Sighting(NamedTuple):
    """What was found in a scan. With the scan, it gives the same case again, so it is all that a checkpoint keeps."""

    name: str
    vertices: Tensor
    """``(V, 3)`` of each structure in turn; NaN for one that was not found."""
    trusted: list[bool]


def sighting(atlas: Atlas, name: str, read: Callable[[], Volume], config: UnlabelledConfig) -> Sighting | str:
    """Or else why the scan can teach nothing."""
    try:
        result = atlas.segment(read())
    except InputError as error:
        return str(error)
    findings = list(result.structures.values())
    found = [each for each in findings if each.volume_ml]
    if 2 * len(found) <= len(findings) or max(each.confidence for each in found) < max(
        config.least_best, config.least_confidence
    ):
        return result.reason or "the anatomy is not clearly in it"
    vertices = [
        each.surface.vertices if each.volume_ml else structure.shape_prior.mean * torch.nan
        for each, structure in zip(findings, atlas.structures, strict=True)
    ]
    trusted = [bool(each.volume_ml) and each.confidence >= config.least_confidence for each in findings]
    return Sighting(name, torch.cat(vertices).cpu(), trusted)


def as_case(seen: Sighting, scan: Volume, maker: CaseMaker) -> ContextCase:
    """The fitted surfaces are in correspondence already, so nothing is meshed or registered."""
    classes = class_map(maker.surfaces(seen.vertices), scan, maker.arrangement.touching.cpu())
    kept, undrawn = trusted_labels(classes, seen.trusted)
    back = maker.pose(seen.vertices, "rigid")[:3, :3].mT
    turn = torch.eye(3) if (back.trace() - 1) / 2 > _UPRIGHT else back
    sizes = torch.tensor([len(each.vertices) for each in maker.references])
    vertices = (seen.vertices @ turn.mT).where(torch.tensor(seen.trusted).repeat_interleave(sizes)[:, None], torch.nan)
    return maker.context_case(Drawn(scan, LabelMap(kept), undrawn).turned(turn), vertices)


def scans_of_round(names: Sequence[str], number: int, config: UnlabelledConfig, seed: int) -> list[str]:
    """The rounds, from 0, go through the scans in a seeded order."""
    order = torch.randperm(len(names), generator=torch.Generator().manual_seed(seed)).tolist()
    return [names[order[(number * config.scans + k) % len(names)]] for k in range(min(config.scans, len(names)))]
