"""The priors as a loss on a voxel network's logits, which needs no label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError, listed
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.transforms import homogeneous
from torchmpam.geometry.volume import Volume
from torchmpam.io.anatomy import predicted_classes
from torchmpam.io.organ import find_name
from torchmpam.nn.common import Hounsfield, PriorLayer, as_scans, as_volumes, held
from torchmpam.segmentation.critique import CritiqueConfig, critique
from torchmpam.segmentation.fitting import Stage

_SMOOTHING = 0.02  # Of the Dice term, in a structure's volumes.


class ShapePriorLoss(PriorLayer):
    """Cross-entropy plus Dice loss against the nearest thing to the prediction that the anatomy could be.

    Islands go, holes are filled, a structure in another's place is renamed, and unsure boundaries move to the fitted
    shapes. What may be right stays. A patch may hold any part of the anatomy, and may be flipped or turned, whether
    or not its affine has followed. One in which nothing is predicted costs nothing.

    Args:
        atlas: The loss has its own frozen copy.
        channel: For several structures, channel k is the data set's label k, unless this gives each one's by name.
            For one, there is a sigmoid's channel or a softmax's two, unless this says which of several is its.
        stages: How each surface is fitted at each call, in place of the config's.
        hounsfield: For CT that was scaled: the HU that 0 and 1 stand for.
        config: How a prediction is judged.
    """

    def __init__(
        self,
        atlas: Atlas,
        channel: int | Mapping[str, int] | None = None,
        stages: Sequence[Stage] | None = None,
        hounsfield: Hounsfield = None,
        config: CritiqueConfig | None = None,
    ) -> None:
        super().__init__()
        self.atlas, self.channel, self.hounsfield, config = (
            held(atlas, False),
            channel,
            hounsfield,
            config or CritiqueConfig(),
        )
        self.config = replace(config, stages=tuple(stages or config.stages))

    @full_precision()
    def forward(
        self, logits: Tensor | Sequence[Tensor], affines: Tensor | None = None, images: Tensor | None = None
    ) -> Tensor:
        """The mean loss of ``(B, C, D, H, W)`` logits.

        Args:
            logits: For deep supervision, a list from the finest on, or ``(B, L, C, D, H, W)``. All share the finest's
                target, and each counts half as much as the one before.
            affines: ``(B, 4, 4)`` from the images' voxels, or else the logits', to RAS mm; a ``MetaTensor``'s own by
                default.
            images: The patches, which cover what the logits do. The fit then follows the appearance prior too, and so
                corrects the boundary, and not only the shape.
        """
        finest, *coarser = (
            (logits.unbind(1) if logits.ndim == 6 else [logits]) if isinstance(logits, Tensor) else logits
        )
        grids, scans = self._grids(finest, affines, images)
        heads, losses = [self._log_probabilities(each) for each in (finest, *coarser)], list[Tensor]()
        weights = F.normalize(0.5 ** torch.arange(len(heads)), p=1, dim=0).tolist()
        for index, (grid, scan) in enumerate(zip(grids, scans, strict=True)):
            own = heads[0][index].detach()
            classes = grid.with_data(own.max(0).indices)
            if ((classes.data > 0) & (classes.data <= len(self.atlas.structures))).any():
                target = self._target(classes, own, scan).data
                losses += [
                    weight * self._loss(head[index], target, grid.voxel_volume)
                    for head, weight in zip(heads, weights, strict=True)
                ]
        # DDP waits for a gradient of every parameter.
        return torch.stack(losses or [0 * head[:, 0].exp().sum() for head in heads]).sum() / len(grids)

    @full_precision()
    def targets(self, labels: Sequence[Volume], images: Sequence[Volume] | None = None) -> list[Volume]:
        """What the priors make of sure predictions: label maps of the data set's values, or one structure's masks."""
        values, targets = [*self.atlas.values.values()], []
        scans = as_scans(images, None, self.atlas.context, self.hounsfield) if images else [None] * len(labels)
        for given, scan in zip(labels, scans, strict=True):
            classes = self._target(predicted_classes(given, values).to(torch.long), None, scan).data
            targets.append(given.with_data(classes.new_tensor([0, *values])[classes].to(given.data)))
        return targets

    def _target(self, classes: Volume, logits: Tensor | None, scan: Volume | None) -> Volume:
        """Classes beyond the atlas's stay as they are, unless a structure takes their place."""
        device, count = self.atlas.arrangement.poses.device, len(self.atlas.structures)
        known = classes.with_data(classes.data.where(classes.data <= count, 0).to(device, torch.int32))
        if not known.data.any():
            return classes
        odds, scan = None if logits is None else logits.to(device), scan and scan.to(device)
        target = critique(self.atlas.segmenter, known, odds, scan, self.config).data.to(classes.data)
        return classes.with_data(classes.data.where((classes.data > count) & (target == 0), target))

    def _grids(
        self, logits: Tensor, affines: Tensor | None, images: Tensor | None
    ) -> tuple[list[Volume], Sequence[Volume | None]]:
        if images is None:
            return as_volumes(logits, affines), [None] * len(logits)
        if affines is None and not hasattr(images, "meta"):
            affines = torch.stack([each.affine for each in as_volumes(logits)])
        scans = as_scans(images, affines, self.atlas.context, self.hounsfield)
        factors = [whole / part for whole, part in zip(images.shape[2:], logits.shape[2:], strict=False)]
        if len(scans) != len(logits) or logits.ndim != 5 or not all(each.is_integer() for each in factors):
            raise InputError(
                f"the images must be on the logits' grid of {tuple(logits.shape)}, got {tuple(images.shape)}"
            )
        steps = torch.tensor(factors, dtype=torch.float64)
        coarser = homogeneous(steps.diag(), (steps - 1) / 2)
        return as_volumes(logits, torch.stack([scan.affine @ coarser for scan in scans])), scans

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        """``(B, 1 + S + others, D, H, W)``: of the background, of the structures in their order, and of any others."""
        logits = logits.as_subclass(Tensor).to(torch.promote_types(logits.dtype, torch.float32))
        _check_logits(logits.detach())
        logits = F.pad(logits, (0, 0, 0, 0, 0, 0, 1, 0)) if (count := logits.shape[1]) == 1 else logits
        own = self._channels(count)
        order = [channel for channel in range(logits.shape[1]) if channel not in own]
        order[1:1] = own
        return (logits if order == sorted(order) else logits[:, order]).log_softmax(1)

    def _channels(self, count: int) -> list[int]:
        names, channel = self.atlas.names, self.channel
        if isinstance(channel, Mapping):
            by_name = {find_name(name, names): each for name, each in channel.items()}
            if lacking := [name for name in names if name not in by_name]:
                raise InputError(f"`channel` must give one for each structure; add {listed(lacking)}")
            own = [by_name[name] for name in names]
        elif len(names) > 1:
            if channel is not None:
                raise InputError("the atlas has several structures, so `channel` must be a dict of each one's by name")
            own = list(self.atlas.values.values())
        elif channel is None and count > 2:
            raise InputError(f"the logits have {count} channels, and the atlas one structure; say which with channel=")
        else:
            own = [-1 if channel is None else channel]
        if not all(-count <= each < count for each in own) or count <= len(own) > 1:
            raise InputError(
                f"the logits have {count} channel(s), but the background's and {own} are needed; "
                "if the network numbers its classes otherwise, give them by name with channel="
            )
        return [each % count for each in own] if count > 1 else [1]

    def _loss(self, log_probabilities: Tensor, target: Tensor, voxel: float) -> Tensor:
        if log_probabilities.shape[1:] != target.shape:
            voxel *= target.numel() / log_probabilities[0].numel()
            target = F.interpolate(target[None, None].float(), log_probabilities.shape[1:], mode="nearest-exact").long()
        logs, target, count = log_probabilities.flatten(1), target.flatten(), len(self.atlas.structures)
        right = logs.gather(0, target[None])[0]
        shared, wanted = (
            logs.new_zeros(len(logs)).index_add(0, target, each) for each in (right.exp(), torch.ones_like(right))
        )
        radii = logs.new_tensor([each.shape_prior.radius for each in self.atlas.structures])
        smoothing = _SMOOTHING * 4 / 3 * torch.pi * radii**3 / voxel
        sizes = (logs.exp().sum(1) + wanted)[1 : 1 + count]
        return 1 - right.mean() - ((2 * shared[1 : 1 + count] + smoothing) / (sizes + smoothing)).mean()


def _check_logits(logits: Tensor) -> None:
    some = logits[..., ::3, ::3, ::3]
    low, high = map(float, some.aminmax())
    if low >= 0 and high <= 1 and 0 <= float(logits.min()) <= float(logits.max()) <= 1:
        sums_to_one = logits.shape[1] > 1 and bool(((some.sum(1) - 1).abs() < 0.02).all())
        if sums_to_one or (low < 0.1 and high > low):
            raise InputError("these seem to be probabilities; give the logits, from before the softmax or sigmoid")
