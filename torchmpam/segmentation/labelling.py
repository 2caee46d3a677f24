"""One label map from several surfaces, with no overlap, and no gap between those that touch."""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import Volume, label_type
from torchmpam.geometry.voxelising import surface_to_mask

_THICK = 2.0  # Along an axis whose voxels are this many times the shortest's, a gap is too wide to close.


def class_map(
    surfaces: Sequence[Surface | None], scan: Volume, touching: Tensor | None = None, odds: Sequence[Volume | None] = ()
) -> Volume:
    """Each voxel's structure, numbered from 1.

    Args:
        surfaces: ``None`` for a structure that was not found.
        scan: The grid.
        touching: ``(S, S)`` the pairs between which a gap of a voxel or two is closed.
        odds: Of two structures that claim a voxel, the one with the higher odds there gets it; with none, the later.
    """
    found = {number: surface for number, surface in enumerate(surfaces, 1) if surface}
    device = next((surface.vertices.device for surface in found.values()), scan.data.device)
    classes = scan.with_data(torch.zeros_like(scan.channels[0], dtype=label_type(len(surfaces)), device=device))
    fields = {number: field for number, field in enumerate(odds, 1) if field}
    for number, surface in found.items():
        box = classes.around(surface.vertices, 0.0)
        inside = surface_to_mask(surface, box).data
        shared = (inside & (box.data > 0)).nonzero()
        points = transform_points(box.affine.to(device), shared.double()).to(surface.vertices)
        holders = box.data[shared.unbind(1)]
        for holder in holders.unique().tolist() if fields else ():
            own = points[holders == holder]
            inside[shared[holders == holder].unbind(1)] = fields[number].sample(own) > fields[holder].sample(own)
        box.data.masked_fill_(inside, number)
    if touching is not None and touching.any() and found:
        box = classes.around(torch.cat([surface.vertices for surface in found.values()]), 0.0).in_memory_order()
        box.data.copy_(_closed(box, torch.nn.functional.pad(touching, (1, 0, 1, 0))))
    return classes


def meetings(classes: Volume, gap: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Wherever two structures have ``gap`` voxels of background between them along an axis that is not thick.

    Yields:
        For each axis: the ``(N, 3)`` voxels before the gaps, the ``(3,)`` step, and the ``(N,)`` classes on each side.
    """
    is_taken = classes.data.bool()
    for axis, size in enumerate(classes.shape):
        if size > gap + 1 and classes.spacing[axis] < _THICK * classes.spacing.min():
            first, *between, last = (is_taken.narrow(axis, start, size - gap - 1) for start in range(gap + 2))
            voxels = reduce(Tensor.bitwise_and_, (~each for each in between), first & last).nonzero()
            step = (torch.arange(3, device=voxels.device) == axis).long()
            before, after = (classes.data[at.unbind(1)].long() for at in (voxels, voxels + (gap + 1) * step))
            differ = before != after
            yield voxels[differ], step, before[differ], after[differ]


def _closed(classes: Volume, touching: Tensor) -> Tensor:
    """A gap goes to the later structure, so that the result does not depend on the axes' order or direction."""
    closed = classes.data.clone()
    for gap in (1, 2):
        for voxels, step, before, after in meetings(classes, gap):
            is_tied = touching[before, after]
            sides = [before.maximum(after)] if gap == 1 else [before, after]
            for distance, side in enumerate(sides, 1):
                index = (voxels[is_tied] + distance * step).unbind(1)
                closed[index] = closed[index].maximum(side[is_tied].to(closed.dtype))
    return closed
