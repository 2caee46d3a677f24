"""Layers that make meshes, and one that turns them back into voxels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.surface import AnyMesh, Surface, batched_like, stacked, unbatched
from torchmpam.geometry.transforms import homogeneous, rotation_matrix
from torchmpam.geometry.volume import Volume
from torchmpam.geometry.voxelising import soft_mask
from torchmpam.nn.common import PriorLayer, as_volumes, held, shape_of
from torchmpam.priors import EnergyTerm, ShapeModel, Structure
from torchmpam.segmentation.fitting import Stage


class ShapeDecoder(PriorLayer):
    """From a pose and coefficients to a mesh. All zeros give the mean shape, and all inputs are of the order of 1.

    Args:
        prior: An atlas of one structure, a structure, or a shape model alone.
        trainable: Whether gradients reach the model itself. If not, the layer has its own frozen copy.
    """

    def __init__(self, prior: Atlas | Structure | ShapeModel, trainable: bool = False) -> None:
        super().__init__()
        self.shape = held(shape_of(prior), trainable)

    @property
    def n_coefficients(self) -> int:
        return self.shape.n_coefficients

    @full_precision()
    def forward(self, pose: Tensor, coefficients: Tensor, origin: Tensor | None = None) -> Surface:
        """Decode a batch.

        Args:
            pose: ``(..., 7)`` a shift in organ radii, a rotation vector in radians, and the log of a scale.
            coefficients: ``(..., P)`` standard normal, learned modes first; up to :attr:`n_coefficients` of them.
            origin: ``(..., 3)`` where the organ is with no shift, in RAS mm, such as each image's centre.
        """
        if pose.shape[-1] != 7:
            raise InputError(f"a pose must be (..., 7), got shape {tuple(pose.shape)}")
        shift, turn, growth = pose.as_subclass(Tensor).to(self.shape.mean.dtype).split(3, -1)
        centre = shift * self.shape.radius + (0 if origin is None else origin.to(shift))
        matrix = homogeneous(rotation_matrix(turn) * growth[..., None].exp(), centre)
        return self.shape(coefficients.as_subclass(Tensor), matrix)


class SegmentationLayer(PriorLayer):
    """The minimiser, unrolled: gradients flow from the final vertices to the images, the start and the priors.

    The backward pass looks along the rays again instead of keeping what they saw. Unlike :meth:`Atlas.segment`, the
    layer leaves any self-intersection in place, and gives no verdict.

    Args:
        atlas: Trained on such images or feature maps as the layer will get.
        stages: The atlas's own by default; fewer are faster.
        trainable: Whether gradients reach the atlas's two priors. If not, the layer has its own frozen copy.
        terms: Further energy terms.
    """

    def __init__(
        self,
        atlas: Atlas,
        stages: Sequence[Stage] | None = None,
        trainable: bool = False,
        terms: Sequence[EnergyTerm] = (),
    ) -> None:
        super().__init__()
        self.atlas, self.stages = held(atlas, trainable), stages or atlas.config.stages
        self.atlas.only  # noqa: B018
        self.atlas.context.requires_grad_(False)
        self.terms, self.held_terms = tuple(terms), nn.ModuleList(terms)

    @full_precision()
    def forward(
        self, images: Tensor | Sequence[Volume], affines: Tensor | None = None, start: AnyMesh | None = None
    ) -> AnyMesh:
        """A surface for each of ``(B, C, D, H, W)`` images with their affines, or of B volumes.

        ``start`` has a mesh for each, and gives the result its type. Without it the organ is first sought, which passes
        no gradient.
        """
        volumes = as_volumes(images, affines)
        starts = (
            [{}] * len(volumes) if start is None else [{0: self.atlas.starting_surface(s)} for s in unbatched(start)]
        )
        if len(starts) != len(volumes):
            raise InputError(f"each image needs a start, got {len(volumes)} images and {len(starts)} meshes")
        segmenter = self.atlas.segmenter
        begun = [
            [each.adding(self.terms) for each in segmenter.begin(*pair)] for pair in zip(volumes, starts, strict=True)
        ]
        surfaces = [attempt.surface for (attempt,) in segmenter.advance(begun, self.stages)]
        return stacked(surfaces) if start is None or isinstance(start, Surface) else batched_like(surfaces, start)


class SoftVoxeliser(nn.Module):
    """From closed meshes to ``(B, 1, D, H, W)`` occupancies, for a Dice loss or as an input channel.

    Args:
        width: How far each side of the surface the occupancy is between 0 and 1, in mm; by default the largest spacing.
    """

    def __init__(self, width: float | None = None) -> None:
        super().__init__()
        self.width = width

    def forward(self, meshes: AnyMesh, like: Tensor, affines: Tensor | None = None) -> Tensor:
        """Each mesh on the grid of its item of the ``(B, C, D, H, W)`` batch ``like``."""
        surfaces, grids = unbatched(meshes), as_volumes(like, affines)
        if len(surfaces) != len(grids):
            raise InputError(f"each mesh needs a grid, got {len(surfaces)} meshes and {len(grids)} grids")
        return torch.stack([soft_mask(*pair, self.width).channels for pair in zip(surfaces, grids, strict=True)])
