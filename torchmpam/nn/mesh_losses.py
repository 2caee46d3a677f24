"""Losses for networks that predict meshes: a ``Surface``, a PyTorch3D ``Meshes`` or a list, of any topologies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.surface import AnyMesh, unbatched
from torchmpam.geometry.volume import Volume
from torchmpam.nn.common import PriorLayer, as_volumes, held, shape_of
from torchmpam.priors import ShapeModel, Structure


class ShapeLoss(PriorLayer):
    """The mean of :meth:`ShapeModel.energy`, for each independent point: about 1 for a mesh as odd as the noise.

    Args:
        prior: An atlas of one structure, a structure, or a shape model alone.
        trainable: Whether gradients reach the model itself. If not, the loss has its own frozen copy.
    """

    def __init__(self, prior: Atlas | Structure | ShapeModel, trainable: bool = False) -> None:
        super().__init__()
        self.shape = held(shape_of(prior), trainable)

    def forward(self, meshes: AnyMesh) -> Tensor:
        return self.shape.energy(meshes).mean() / self.shape.config.independent_points


class AppearanceLoss(PriorLayer):
    """The mean over the vertices of -log of the chance that the organ's boundary is close.

    Args:
        atlas: Whose appearance prior judges.
        trainable: Whether gradients reach the prior itself. If not, the loss has its own frozen copy.
    """

    def __init__(self, atlas: Atlas | Structure, trainable: bool = False) -> None:
        super().__init__()
        self.appearance = held(atlas.appearance_prior, trainable)

    def forward(self, meshes: AnyMesh, images: Tensor | Sequence[Volume], affines: Tensor | None = None) -> Tensor:
        """B meshes in ``(B, C, D, H, W)`` images with their affines, or in B volumes, in the atlas's own units."""
        surfaces, volumes = unbatched(meshes), as_volumes(images, affines)
        if len(surfaces) != len(volumes):
            raise InputError(f"each mesh needs an image, got {len(surfaces)} meshes and {len(volumes)} images")
        energies = torch.stack(list(map(self.appearance.energy, surfaces, volumes, strict=True)))
        return energies.mean() / self.appearance.sampling.config.weight
