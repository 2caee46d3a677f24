"""Losses for networks that predict meshes, of any topologies: a ``Surface``, a PyTorch3D ``Meshes`` or a list.

An anatomy's are a list with a batch for each structure, or each scan's structures in turn.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.surface import AnyMesh
from torchmpam.geometry.volume import Volume
from torchmpam.nn.common import (
    Hounsfield,
    PriorLayer,
    as_scans,
    by_scan,
    check_order,
    each_of,
    held,
    one_or_list,
    shapes_of,
)
from torchmpam.priors import AppearancePrior, ShapeModel, Structure


class ShapeLoss(PriorLayer):
    """The mean of :meth:`ShapeModel.energy`, for each independent point: about 1 for a mesh as odd as the noise.

    Args:
        prior: An atlas, a structure, or a shape model alone.
        trainable: Whether gradients reach the models themselves. If not, the loss has its own frozen copy.
    """

    def __init__(self, prior: Atlas | Structure | ShapeModel, trainable: bool = False) -> None:
        super().__init__()
        self.shape = held(one_or_list(shapes_of(prior)), trainable)

    def forward(self, meshes: AnyMesh) -> Tensor:
        shapes: list[ShapeModel] = each_of(self.shape)
        check_order(anatomies := by_scan(meshes, len(shapes)), [each.reference for each in shapes])
        pairs = zip(shapes, zip(*anatomies, strict=True), strict=True)
        return torch.stack(
            [each.energy(list(own)).mean() / each.config.independent_points for each, own in pairs]
        ).mean()


class AppearanceLoss(PriorLayer):
    """The mean over the vertices of -log of the chance that the structure's boundary is close.

    Args:
        atlas: Whose appearance priors judge.
        trainable: Whether gradients reach the priors themselves. If not, the loss has its own frozen copy.
        hounsfield: For CT that was scaled: the HU that 0 and 1 stand for.
    """

    def __init__(self, atlas: Atlas | Structure, trainable: bool = False, hounsfield: Hounsfield = None) -> None:
        super().__init__()
        structures = atlas.structures if isinstance(atlas, Atlas) else [atlas]
        self.appearance = held(one_or_list([each.appearance_prior for each in structures]), trainable)
        self.hounsfield = hounsfield

    def forward(self, meshes: AnyMesh, images: Tensor | Sequence[Volume], affines: Tensor | None = None) -> Tensor:
        """Meshes in ``(B, C, D, H, W)`` images with their affines, or in B volumes."""
        priors: list[AppearancePrior] = each_of(self.appearance)
        anatomies, volumes = by_scan(meshes, len(priors)), as_scans(images, affines, priors[0], self.hounsfield)
        if len(anatomies) != len(volumes):
            raise InputError(f"each mesh needs an image, got {len(anatomies)} meshes and {len(volumes)} images")
        check_order(anatomies, [each.reference for each in priors])
        energies = [
            prior.energy(surface, volume) / prior.sampling.config.weight
            for surfaces, volume in zip(anatomies, volumes, strict=True)
            for prior, surface in zip(priors, surfaces, strict=True)
        ]
        return torch.stack(energies).mean()
