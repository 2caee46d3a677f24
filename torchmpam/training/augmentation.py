"""The random changes by which a few training scans stand for many patients and scanners."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.volume import VolumeBatch
from torchmpam.settings import Settings
from torchmpam.training.draws import Draws

LESION_RADII = 0.15, 0.5  # In organ radii.
DARKEST_LESION = 1.5  # In quarters of the window below the organ: a cyst in an enhanced kidney.


@dataclass(frozen=True)
class AugmentationConfig(Settings):
    """Standard deviations of the random changes made in tuning. Intensities are in quarters of the window.

    Args:
        tilt: Of a ray's direction, in radians.
        slip: Of the place on the reference that a ray is taken to be from, as a share of the reference's spread.
            Without it, the MPAM learns each training scan's quirks by place. With K scans, it is √K times less.
        turn: Of the whole scan, for the context model, in radians about each axis.
        slide: Of a point's surroundings past it, for the context model, in each level's voxels.
        stretch: Of log length.
        gain: Of log contrast. With under four scans it is up to twice this: they may all be of one contrast phase.
        bias: Of the organ's own intensity as it is estimated, or for the context model of all intensities.
        bend: Of a smooth remapping of intensities, which stands for another sequence or scanner.
        washout: Not a deviation, but the share of CT samples whose bright tissues lose contrast, as if unenhanced.
        lesions: Nor this, but the share of rays that meet a pasted lesion.
        noise: Of each sample.
        tone: Of each structure's own intensity, for the context model.
        shading: Of the log of a smooth gain across a scan that is not CT, for the context model.
        severity: For the context model, each point's stretch, tone, shading, gain, bias and bend are from 0
            to this many times as large. Some points then teach fine detail, and others a very different patient.
        mixing: The share of its points that see another point's surroundings on one side.
        upset: The share that lie the wrong way round, from which it learns a patient's orientation.
    """

    tilt: float = 0.2
    slip: float = 0.4
    turn: float = 0.15
    slide: float = 0.3
    stretch: float = 0.12
    gain: float = 0.25
    bias: float = 0.04
    bend: float = 0.15
    washout: float = 0.25
    lesions: float = 0.12
    noise: float = 0.06
    tone: float = 0.25
    shading: float = 0.35
    severity: float = 2.5
    mixing: float = 0.7
    upset: float = 0.06

    may_be_zero = tuple(
        "tilt slip turn slide stretch gain bias bend washout lesions noise tone shading severity mixing upset".split()  # noqa: SIM905
    )

    def suited(self, cases: int, is_ct: bool) -> AugmentationConfig:
        """The changes for a training set."""
        root = cases**0.5
        by_modality = replace(self, shading=0.0) if is_ct else replace(self, washout=0.0)
        return replace(by_modality, slip=self.slip / root, gain=self.gain * max(1, 2 / root))

    def milder(self, factor: float) -> AugmentationConfig:
        return replace(self, severity=factor * self.severity, mixing=factor * self.mixing)


class Lesions(NamedTuple):
    """Dark balls to paste into an organ, each just under a vertex.

    Few training sets have a cyst or a tumour, and without one, its inner edge passes for the organ's.
    """

    centres: Tensor
    """``(B, N, 3)``"""
    radii: Tensor
    """``(B, N, 1)``"""
    values: Tensor
    """``(B, N, C)``"""

    @classmethod
    def under(cls, vertices: Tensor, normals: Tensor, organ: Tensor, sizes: Tensor, draws: Draws) -> Lesions:
        """Given ``(B, N, 3)`` vertices and normals, the ``(B, N, C)`` intensities there, and ``(B,)`` radii."""
        shape, (least, most) = vertices.shape[:2], LESION_RADII
        radii = sizes[:, None, None] * (least + (most - least) * draws.uniform(*shape, 1))
        offsets = 0.3 * draws.normal(*shape, 3) - draws.uniform(*shape, 1) * normals
        return cls(vertices + radii * offsets, radii, (organ - DARKEST_LESION * draws.uniform(*shape, 1)).clamp_min(-2))

    def pasted(self, values: Tensor, places: Tensor, masks: VolumeBatch, step: float) -> Tensor:
        """``(B, M, L, C)`` intensities at ``(B, M, L, 3)`` places ``step`` mm apart, with one in each of N rows."""
        if not (count := self.radii.shape[1]):
            return values
        depths = self.radii - (places[:, :count] - self.centres[:, :, None]).square().sum(-1).sqrt()
        cover = (2 / step * depths).sigmoid() * masks.sample(places[:, :count])
        return torch.cat([values[:, :count].lerp(self.values[:, :, None], cover[..., None]), values[:, count:]], 1)


def wash_out(values: Tensor, organs: Tensor, config: AugmentationConfig, draws: Draws) -> tuple[Tensor, Tensor]:
    """Flatten what is above a knee somewhat below each organ's intensity. Bone, at the window's top, stays bright."""
    chance, depth, strength = draws.uniform(3, *organs.shape)
    knee, strength = organs - 1.3 * depth, (0.4 + 0.45 * strength) * (chance < config.washout)
    values, organs = (
        each.addcmul((each - knee).relu_().mul_((2 - each).clamp_(0, 0.25)), -4 * strength) for each in (values, organs)
    )
    return values, organs


def vary_intensities(
    values: Tensor, config: AugmentationConfig, draws: Draws, severity: Tensor | float = 1.0
) -> Tensor:
    """Another gain, bias, tone curve and noise level for each item of an ``(N, ..., C)`` batch."""
    gain, bias, bend, phase, noise = draws.normal(5, len(values), *[1] * (values.ndim - 2), values.shape[-1])
    gain, bias, bend = severity * gain, severity * bias, severity * bend
    gain, bend, phase, noise = (config.gain * gain).exp(), config.bend * bend, 3 * phase, config.noise * 12**0.5 * noise
    bent = values.addcmul(bend, phase.add(values, alpha=2).sin_()).mul_(gain)
    return bent.addcmul_(noise, draws.uniform(*values.shape)).add_(
        config.bias * bias - gain * bend * phase.sin() - noise / 2
    )
