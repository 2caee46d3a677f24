"""How a layer holds a prior, and how it reads a network's tensors."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io.grids import FLIP_LPS
from torchmpam.priors import ShapeModel, Structure


class PriorLayer(nn.Module):
    """Follows its network to any device and to float64, but not to half precision, in which no prior works."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_digits(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.dtype in (torch.float16, torch.bfloat16) else moved

        return super()._apply(keeping_digits, recurse)


def held[Prior: nn.Module](prior: Prior, trainable: bool) -> Prior:
    """The prior itself, thawed, or else a frozen copy, which optimisers and DDP pass over."""
    return (prior if trainable else deepcopy(prior)).requires_grad_(trainable)


def shape_of(prior: Atlas | Structure | ShapeModel) -> ShapeModel:
    return prior if isinstance(prior, ShapeModel) else prior.shape_prior


def as_volumes(batch: Tensor | Sequence[Volume], affines: Tensor | None = None) -> list[Volume]:
    """Each item of ``(B, C, D, H, W)`` with its affine to RAS mm, which a ``MetaTensor`` carries itself."""
    if not isinstance(batch, Tensor):
        return list(batch)
    if batch.ndim != 5:
        raise InputError(f"a batch must be (B, C, D, H, W), got shape {tuple(batch.shape)}")
    meta: dict[str, Any] = getattr(batch, "meta", {})
    if affines is None and "affine" not in meta:
        raise InputError("a plain tensor does not say where its voxels are; give its affines, or a MONAI MetaTensor")
    matrices = torch.as_tensor(meta["affine"] if affines is None else affines).to("cpu", torch.float64)
    if matrices.shape not in ((4, 4), (1, 4, 4), (len(batch), 4, 4)):
        raise InputError(f"affines must be (4, 4) or ({len(batch)}, 4, 4), got shape {tuple(matrices.shape)}")
    if affines is None and "LPS" in str(meta.get("space")):
        matrices = torch.from_numpy(FLIP_LPS) @ matrices
    return list(map(Volume, batch.as_subclass(Tensor), matrices.expand(len(batch), 4, 4), strict=True))
