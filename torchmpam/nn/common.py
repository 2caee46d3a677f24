"""How a layer holds a prior, and how it reads a network's tensors."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import batched
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.surface import AnyMesh, Surface, unbatched
from torchmpam.geometry.volume import Volume
from torchmpam.io.grids import FLIP_LPS
from torchmpam.priors import AppearancePrior, ContextModel, ShapeModel, Structure

_BELOW_ANY_CT = -5000

type Hounsfield = tuple[float, float] | None
"""The HU that an image's 0 and 1 stand for: a window's ends, or a mean and that plus a standard deviation."""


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


def one_or_list(priors: Sequence[nn.Module]) -> Any:
    """A layer holds one structure's prior as it is, and several as a list."""
    return priors[0] if len(priors) == 1 else nn.ModuleList(priors)


def each_of(priors: nn.Module) -> list[Any]:
    return list(priors) if isinstance(priors, nn.ModuleList) else [priors]


def shapes_of(prior: Atlas | Structure | ShapeModel) -> list[ShapeModel]:
    if isinstance(prior, Atlas):
        return [each.shape_prior for each in prior.structures]
    return [prior if isinstance(prior, ShapeModel) else prior.shape_prior]


def by_scan(meshes: AnyMesh, structures: int) -> list[tuple[Surface, ...]]:
    """Each scan's surfaces, from a list with a batch for each structure, or from all the scans' in turn."""
    if isinstance(meshes, list) and len(meshes) == structures > 1:
        batches = list(map(unbatched, meshes))
        if len(set(map(len, batches))) == 1:
            return list(zip(*batches, strict=True))
    if len(surfaces := unbatched(meshes)) % structures:
        raise InputError(f"each scan needs a mesh for each of the {structures} structures, got {len(surfaces)} in all")
    return list(batched(surfaces, structures, strict=True))


def check_order(anatomies: Sequence[Sequence[Surface]], references: Sequence[Surface]) -> None:
    """Refuse a mesh that has another structure's faces."""
    for surfaces in anatomies:
        for surface, own in zip(surfaces, references, strict=True):
            if not surface.corresponds_to(own) and any(map(surface.corresponds_to, references)):
                raise InputError("a mesh is in another structure's place; give each scan's in the order of atlas.names")


def as_scans(
    images: Tensor | Sequence[Volume], affines: Tensor | None, prior: ContextModel | AppearancePrior, units: Hounsfield
) -> list[Volume]:
    """As :func:`as_volumes`, in the units that a prior was trained in."""
    volumes = as_volumes(images, affines)
    if units:
        volumes = [each.with_data(units[0] + (units[1] - units[0]) * each.data.double()) for each in volumes]
        if any(each.data.min() < _BELOW_ANY_CT for each in volumes):
            raise InputError("`hounsfield` is for CT that was scaled, but these images seem to be in HU; leave it out")
        return volumes
    if any(prior.scan(each).is_standardised() for each in volumes):
        raise InputError(
            "the atlas is of CT, so it needs the images in HU; if they were scaled, say what 0 and 1 stand for, "
            "as in hounsfield=(-175, 250)"
        )
    return volumes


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


def to_meshes(surfaces: Surface | Sequence[Surface]) -> Any:
    """One PyTorch3D ``Meshes`` of mixed topologies, with each scan's structures in turn, from a batch for each."""
    from pytorch3d.structures import Meshes

    batches = [surfaces] if isinstance(surfaces, Surface) else list(surfaces)
    flat = [surface for anatomy in by_scan(batches, len(batches)) for surface in anatomy]
    return Meshes([each.vertices for each in flat], [each.faces for each in flat])
