"""New patients for a network's training, from the shapes that an atlas allows."""

import hashlib
from collections.abc import Hashable, Mapping
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.atlas import Atlas
from torchmpam.geometry.pairwise import kernel_sum
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.transforms import fit_transform, transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.io.anatomy import predicted_classes
from torchmpam.nn.common import as_volumes, shapes_of
from torchmpam.priors import ShapeModel
from torchmpam.segmentation.fitting import Stage, run_stages
from torchmpam.segmentation.predictions import outline_near, overlay

_STAGES = (Stage(0, 3, 3.0, 1.5, vertices=200), Stage(1, 1, 1.5, vertices=300))
_LANDMARKS = 80  # Of each structure.
_WIDTHS = (0.8, 0.5, 0.5)  # Of the warp's kernels, in the median structure's radii.
_REMEMBERED = 1000


class RandAtlasWarpd:
    """Warps a scan and its labels so that the anatomy takes a shape drawn from the atlas, at its own place and size.

    It is a dictionary transform in MONAI's style, of ``(C, D, H, W)`` tensors, and draws from torch's generator. It
    fits the atlas to each label map once, so put it before the other random transforms.

    Args:
        atlas: The transform has its own copy, on the CPU.
        image: The key of the scan.
        label: That of its map of the data set's values, or of one structure's mask.
        affine: That of the ``(4, 4)`` map from voxels to RAS mm, unless the label is a ``MetaTensor``.
        prob: How often it acts.
        spread: The shapes' standard deviation, as a share of the atlas's.
    """

    def __init__(
        self,
        atlas: Atlas,
        image: Hashable = "image",
        label: Hashable = "label",
        affine: Hashable = "affine",
        prob: float = 1.0,
        spread: float = 1.0,
    ) -> None:
        self.atlas, self.keys, self.prob, self.spread = deepcopy(atlas).cpu(), (image, label, affine), prob, spread
        self._landmarks: dict[bytes, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    @full_precision()
    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        (image, label, affine), result = self.keys, dict(data)
        (labels,) = as_volumes(data[label][None].cpu(), data.get(affine))
        if torch.rand(()) >= self.prob or not labels.data.any():
            return result
        own, upright = self._fitted(labels)
        grid, drawn, radius = (
            Volume(labels.data[0], upright),
            self._drawn(),
            float(self.atlas.arrangement.sizes.median()),
        )
        drawn = transform_points(fit_transform(drawn, own), drawn)
        reach = torch.cat([drawn, own]), 3 * _WIDTHS[0] * radius
        sources = _warp(grid.around(*reach), drawn, own, radius)
        for key, mode in ((image, "bilinear"), (label, "nearest")):
            given, result[key] = data[key].as_subclass(Tensor), data[key].clone()
            warped = grid.with_data(given.cpu()).sample(sources, mode).movedim(-1, 0)
            box = grid.with_data(result[key].as_subclass(Tensor)).around(*reach)
            box.data.copy_(warped if given.is_floating_point() else warped.round())
        return result

    def _fitted(self, labels: Volume) -> tuple[Tensor, Tensor]:
        """The ``(N, 3)`` landmarks on a label map, and the affine in which it is upright."""
        key = hashlib.blake2b(labels.data.contiguous().numpy().tobytes() + labels.affine.numpy().tobytes()).digest()
        if key not in self._landmarks:
            atlas, points = self.atlas, []
            classes = predicted_classes(labels.with_data(labels.data[0]), [*atlas.values.values()])
            starts, upright = overlay(atlas.structures, atlas.arrangement, classes, atlas.config.placement, True)
            for number, (structure, start) in enumerate(zip(atlas.structures, starts, strict=True), 1):
                outline = outline_near(structure, Volume(classes.data, upright), number, start)
                *_, fit = run_stages(start, _STAGES, structure.shape_prior, outline.sampling, [outline], atlas.config)
                points.append(fit.vertices[:_LANDMARKS])
            if len(self._landmarks) >= _REMEMBERED:
                self._landmarks.clear()
            self._landmarks[key] = torch.cat(points), upright
        return self._landmarks[key]

    def _drawn(self) -> Tensor:
        arrangement = self.atlas.arrangement
        shapes = [
            each(self.spread * torch.randn(each.n_coefficients).index_fill(0, _shifts(each), 0))
            for each in shapes_of(self.atlas)
        ]
        maps = arrangement(self.spread * torch.randn(arrangement.n_coefficients), torch.eye(4))
        return torch.cat([each.vertices[:_LANDMARKS] for each in arrangement.surfaces(shapes, maps)])


def _shifts(shape: ShapeModel) -> Tensor:
    """A shape model's coefficients that only move it."""
    return len(shape.modes) + torch.arange(9, 12)


def _warp(grid: Volume, targets: Tensor, sources: Tensor, radius: float) -> Tensor:
    """``(X, Y, Z, 3)`` where each voxel comes from, in a smooth map that takes the targets close to the sources.

    Neighbours that would move through each other move as their mean does, so nothing tears or folds.
    """
    nodes = (torch.tensor(grid.shape) * grid.spacing / (radius * _WIDTHS[-1])).ceil().clamp(2, 20).long().tolist()
    lattice = transform_points(
        grid.affine.float(),
        torch.cartesian_prod(*map(torch.linspace, (0, 0, 0), [n - 1 for n in grid.shape], nodes, strict=True)),
    )
    points = torch.cat([targets, lattice])
    for width in (each * radius for each in _WIDTHS):
        misses = F.pad(sources - points[: len(targets)], (0, 1), value=1.0)
        sums = kernel_sum(points, points[: len(targets)], misses, width)
        points = points + 0.8 * sums[:, :3] / (sums[:, 3:] + 0.1 * sums[: len(targets), 3].median())
    moves = (points[len(targets) :] - lattice).mT.unflatten(1, nodes)
    return grid.points() + F.interpolate(moves[None], grid.shape, mode="trilinear", align_corners=True)[0].movedim(
        0, -1
    )
