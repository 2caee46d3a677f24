"""The priors as a loss on a voxel network's logits, which needs no label."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.surface import Surface, unbatched
from torchmpam.geometry.volume import Volume, VolumeBatch, stacked_levels
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.nn.common import PriorLayer, as_volumes, held
from torchmpam.priors import ShapeModel
from torchmpam.priors.appearance.outline import Outline
from torchmpam.priors.appearance.prior import View
from torchmpam.priors.terms import BoundTerm
from torchmpam.segmentation.fitting import Stage, run_stages
from torchmpam.segmentation.localisation import overlapping_pose
from torchmpam.segmentation.verdict import boundary_sign

_STAGES = (
    Stage(0, 3, 3.0, 1.5, vertices=200),
    Stage(1, 2, 2.0, 1.5, vertices=400),
    Stage(2, 1, 1.5, moves="free", reach=5),
)
# The prediction's weight beside the appearance prior's, where there are images, and in its place, where there are none.
_BESIDE, _ALONE = 0.1, 0.3
_SIZES = 0.6, 1.6  # A fit outside this range of organ radii is no organ.
_SEEN = 0.7  # An image shows an organ if the boundary's sign has this share of the training scans'.
_SMOOTHING = 0.02  # Of the Dice term, in organ volumes.


class ShapePriorLoss(PriorLayer):
    """Cross-entropy plus Dice loss against the nearest thing that the organ could be.

    That is the shape model fitted to each predicted mask, or nothing at all if that is nearer. The organ may reach out
    of a patch on any side. A patch in which nothing is predicted costs nothing.

    Args:
        atlas: The loss has its own frozen copy.
        channel: The organ's, among several softmax channels; by default the last. One channel is a sigmoid's.
        stages: How the model is fitted at each call.
    """

    def __init__(self, atlas: Atlas, channel: int = -1, stages: Sequence[Stage] = _STAGES) -> None:
        super().__init__()
        self.atlas, self.channel, self.stages = held(atlas, False), channel, stages

    @full_precision()
    def forward(self, logits: Tensor, affines: Tensor | None = None, images: Tensor | None = None) -> Tensor:
        """The mean loss of ``(B, C, D, H, W)`` logits.

        Args:
            affines: ``(B, 4, 4)`` from voxels to RAS mm; those of ``MetaTensor`` logits by default.
            images: The patches on the same grids, in their scans' own units. The fit then follows the appearance prior
                too, and so corrects the boundary, and not only the shape.
        """
        odds = [volume.with_data(self._log_odds(volume.data)) for volume in as_volumes(logits, affines)]
        active = [index for index, volume in enumerate(odds) if (volume.data > 0).any()]
        if not active:
            return 0 * odds[0].data.sigmoid().sum()
        scans = None if images is None else as_volumes(images, torch.stack([volume.affine for volume in odds]))
        if scans and scans[0].shape != odds[0].shape:
            raise InputError(f"the images must be on the logits' grid of {odds[0].shape}, got {scans[0].shape}")
        masks = [odds[index].with_data(odds[index].data > 0) for index in active]
        targets = self.targets(masks, scans and [scans[index] for index in active])
        return torch.stack([self._loss(odds[n], each) for n, each in zip(active, targets, strict=True)]).sum() / len(
            odds
        )

    @torch.no_grad()
    @full_precision()
    def targets(self, masks: Sequence[Volume], images: Sequence[Volume] | None = None) -> list[Volume]:
        """What the priors make of predicted boolean masks, none of which is empty."""
        shape, sampling = self.atlas.shape_prior, self.atlas.appearance_prior.sampling
        masks = [mask.to(shape.mean.device) for mask in masks]
        start = shape.reference.transformed(torch.stack([overlapping_pose(shape.reference, mask) for mask in masks]))
        outlines = VolumeBatch([mask.to(shape.mean.dtype) for mask in masks])
        view = self._view(images, start) if images else None
        terms: list[BoundTerm] = [Outline(outlines, sampling, _BESIDE if view else _ALONE), *([view] if view else [])]
        *_, fits = run_stages(start, self.stages, shape, sampling, terms, self.atlas.config)
        seen = torch.zeros_like(fits.vertices[:, 0, 0]) if view is None else boundary_sign(fits, view, 200)
        return [
            _organ_or_nothing(fit, mask, shape, is_seen)
            for fit, mask, is_seen in zip(
                unbatched(fits), masks, (seen > _SEEN * self.atlas.only.summary.boundary).tolist(), strict=True
            )
        ]

    def _view(self, images: Sequence[Volume], start: Surface) -> View:
        prior = self.atlas.appearance_prior
        scans = [prior.scan(image) for image in images]
        if any(scan.is_standardised() for scan in scans):
            raise InputError("the atlas is of CT, so it needs the images in HU; give them as they were before scaling")
        return View(prior, stacked_levels(list(map(prior.sampling.pyramid, scans, unbatched(start), strict=True))))

    def _log_odds(self, logits: Tensor) -> Tensor:
        if not -len(logits) <= self.channel < len(logits):
            raise InputError(f"the organ's channel is {self.channel}, but the logits have {len(logits)}")
        logits, own = logits.to(torch.promote_types(logits.dtype, torch.float32)), self.channel % len(logits)
        return logits[own] - (torch.cat([logits[:own], logits[own + 1 :]]).logsumexp(0) if len(logits) > 1 else 0)

    def _loss(self, odds: Volume, organ: Volume) -> Tensor:
        smoothing = _SMOOTHING * 4 / 3 * torch.pi * self.atlas.shape_prior.radius**3 / odds.voxel_volume
        target, probabilities = organ.data.to(odds.data), odds.data.sigmoid()
        dice = (2 * (probabilities * target).sum() + smoothing) / ((probabilities + target).sum() + smoothing)
        return F.binary_cross_entropy_with_logits(odds.data, target) + 1 - dice


def _organ_or_nothing(fit: Surface, mask: Volume, shape: ShapeModel, is_seen: bool) -> Volume:
    organ = surface_to_mask(fit, mask)
    is_nearer = (organ.data ^ mask.data).count_nonzero() < mask.data.count_nonzero()
    size = fit.radius() / shape.radius
    return organ.with_data(organ.data & (is_nearer | is_seen) & (_SIZES[0] < size) & (size < _SIZES[1]))
