"""Layers that make meshes, and one that turns them back into voxels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.surface import AnyMesh, Surface, batched_like, stacked, unbatched
from torchmpam.geometry.transforms import homogeneous, rotation_matrix
from torchmpam.geometry.volume import Volume
from torchmpam.geometry.voxelising import soft_mask
from torchmpam.nn.common import (
    Hounsfield,
    PriorLayer,
    as_scans,
    as_volumes,
    by_scan,
    check_order,
    each_of,
    held,
    one_or_list,
    shapes_of,
)
from torchmpam.priors import EnergyTerm, ShapeModel, Structure
from torchmpam.segmentation.fitting import Stage
from torchmpam.segmentation.hints import starting_surface


class ShapeDecoder(PriorLayer):
    """From a pose and coefficients to a mesh. All zeros give the mean shape, and all inputs are of the order of 1.

    For an anatomy, the result is a list with a batch for each structure, which :func:`to_meshes` joins.

    Args:
        prior: An atlas, a structure, or a shape model alone.
        trainable: Whether gradients reach the model itself. If not, the layer has its own frozen copy.
    """

    def __init__(self, prior: Atlas | Structure | ShapeModel, trainable: bool = False) -> None:
        super().__init__()
        self.shape = held(one_or_list(shapes := shapes_of(prior)), trainable)
        self.arrangement = held(prior.arrangement, trainable) if isinstance(prior, Atlas) and len(shapes) > 1 else None

    @property
    def n_coefficients(self) -> int:
        return sum(self._sizes)

    @property
    def _sizes(self) -> list[int]:
        return [
            self.arrangement.n_coefficients if self.arrangement else 0,
            *(each.n_coefficients for each in each_of(self.shape)),
        ]

    @full_precision()
    def forward(self, pose: Tensor, coefficients: Tensor, origin: Tensor | None = None) -> Any:
        """Decode a batch.

        Args:
            pose: ``(..., 7)`` a shift in the anatomy's radii, a rotation vector in radians, and the log of a scale.
            coefficients: ``(..., P)`` standard normal, learned modes first; up to :attr:`n_coefficients` of them.
                An anatomy's begin with the arrangement's, and then each structure's follow.
            origin: ``(..., 3)`` where the anatomy is with no shift, in RAS mm, such as each image's centre.
        """
        if pose.shape[-1] != 7:
            raise InputError(f"a pose must be (..., 7), got shape {tuple(pose.shape)}")
        if coefficients.shape[-1] > self.n_coefficients:
            raise InputError(f"there are at most {self.n_coefficients} coefficients, got {coefficients.shape[-1]}")
        shapes: list[ShapeModel] = each_of(self.shape)
        pose, coefficients = (each.as_subclass(Tensor).to(shapes[0].mean) for each in (pose, coefficients))
        shift, turn, growth = pose.split(3, -1)
        centre = shift * (self.arrangement or shapes[0]).radius + (0 if origin is None else origin.to(shift))
        matrix = homogeneous(rotation_matrix(turn) * growth[..., None].exp(), centre)
        if not self.arrangement:
            return shapes[0](coefficients, matrix)
        whole, *own = nn.functional.pad(coefficients, (0, self.n_coefficients - coefficients.shape[-1])).split(
            self._sizes, -1
        )
        return self.arrangement.surfaces(
            [shape(each) for shape, each in zip(shapes, own, strict=True)], self.arrangement(whole, matrix)
        )


class SegmentationLayer(PriorLayer):
    """The minimiser, unrolled: gradients flow from the final vertices to the images, the start and the priors.

    The backward pass looks along the rays again instead of keeping what they saw. Unlike :meth:`Atlas.segment`, the
    layer leaves any self-intersection in place, and gives no verdict.

    Args:
        atlas: Trained on such images or feature maps as the layer will get.
        stages: The atlas's own by default; fewer are faster.
        trainable: Whether gradients reach the structures' priors. If not, the layer has its own frozen copy.
        terms: Further energy terms.
        hounsfield: For CT that was scaled: the HU that 0 and 1 stand for.
    """

    def __init__(
        self,
        atlas: Atlas,
        stages: Sequence[Stage] | None = None,
        trainable: bool = False,
        terms: Sequence[EnergyTerm] = (),
        hounsfield: Hounsfield = None,
    ) -> None:
        super().__init__()
        self.atlas, self.stages = held(atlas, trainable), stages or atlas.config.stages
        self.hounsfield = hounsfield
        self.atlas.context.requires_grad_(False)
        self.terms, self.held_terms = tuple(terms), nn.ModuleList(terms)

    @full_precision()
    def forward(
        self, images: Tensor | Sequence[Volume], affines: Tensor | None = None, start: AnyMesh | None = None
    ) -> AnyMesh:
        """Surfaces for ``(B, C, D, H, W)`` images with their affines, or for B volumes.

        The result is a batch, or for an anatomy a list of each structure's. ``start`` has a mesh for each surface, and
        gives the result its type. Without it the anatomy is first sought, which passes no gradient.
        """
        volumes, shapes = as_scans(images, affines, self.atlas.context, self.hounsfield), shapes_of(self.atlas)
        given = [()] * len(volumes) if start is None else by_scan(start, len(shapes))
        if len(given) != len(volumes):
            raise InputError(f"each image needs a start, got {len(volumes)} images and {len(given)} meshes")
        check_order(list(filter(None, given)), [each.reference for each in shapes])
        segmenter, starts = (
            self.atlas.segmenter,
            [dict(enumerate(map(starting_surface, shapes, own, strict=False))) for own in given],
        )
        begun = [
            [each.adding(self.terms) for each in segmenter.begin(*pair)] for pair in zip(volumes, starts, strict=True)
        ]
        found = [[each.surface for each in attempts] for attempts in segmenter.advance(begun, self.stages)]
        if start is None or isinstance(start, Surface) or (isinstance(start, list) and len(start) == len(shapes) > 1):
            batches = [stacked(own) for own in zip(*found, strict=True)]
            return batches if len(batches) > 1 else batches[0]
        return batched_like([surface for anatomy in found for surface in anatomy], start)


class SoftVoxeliser(nn.Module):
    """From closed meshes to ``(B, S, D, H, W)`` occupancies of S structures, for a Dice loss or as input channels.

    Args:
        width: How far each side of the surface the occupancy is between 0 and 1, in mm; by default the largest spacing.
    """

    def __init__(self, width: float | None = None) -> None:
        super().__init__()
        self.width = width

    def forward(self, meshes: AnyMesh, like: Tensor, affines: Tensor | None = None) -> Tensor:
        """Each mesh on the grid of its item of the ``(B, C, D, H, W)`` batch ``like``."""
        grids, count = as_volumes(like, affines), len(unbatched(meshes))
        if count % len(grids) or not count:
            raise InputError(f"each mesh needs a grid, got {count} meshes and {len(grids)} grids")
        anatomies = by_scan(meshes, count // len(grids))
        return torch.stack(
            [soft_mask(list(own), grid, self.width).channels for own, grid in zip(anatomies, grids, strict=True)]
        )
