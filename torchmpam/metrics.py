"""Overlap and surface distances between two masks, by the conventions of SLIVER07 (Heimann et al. 2009)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import Volume

TOLERANCE = 2.0
"""Surface Dice's default, in mm."""


class Scores(NamedTuple):
    """An empty prediction has no overlap and is infinitely far away."""

    dice: float
    surface_dice: float
    """The share of both borders' voxels that are within the tolerance of the other border."""
    voe: float
    """Volumetric overlap error, %."""
    srvd: float
    """Signed relative volume difference, %; positive if the prediction is too large."""
    assd: float
    """Average symmetric surface distance, mm."""
    rmsd: float
    """Root mean square surface distance, mm."""
    hd95: float
    """95th percentile of the surface distances, mm."""
    msd: float
    """Maximum surface distance, mm."""


MISSED = Scores(0.0, 0.0, 100.0, -100.0, math.inf, math.inf, math.inf, math.inf)
"""The scores of an empty prediction."""
INVENTED = MISSED._replace(srvd=math.inf)
"""Those of a prediction for an empty reference."""
ABSENT = Scores(*[math.nan] * len(MISSED))
"""Those where both are empty. No metric is defined then, and a mean leaves the case out."""


def score(prediction: Volume, reference: Volume, tolerance: float = TOLERANCE, ignored: Volume | None = None) -> Scores:
    """Compare two masks on one grid, whose non-zero voxels are the organ.

    Args:
        prediction: The result.
        reference: The truth.
        tolerance: Surface Dice's, in mm.
        ignored: Voxels that count for neither mask, and make no border.
    """
    from scipy.spatial import KDTree

    if not prediction.same_grid(reference):
        raise InputError(f"the masks must share a grid, got shapes {prediction.shape} and {reference.shape}")
    predicted, true = prediction.data.bool(), reference.data.to(prediction.data.device, torch.bool)
    unknown = None if ignored is None else ignored.data.to(predicted.device, torch.bool)
    if unknown is not None:
        predicted, true = predicted & ~unknown, true & ~unknown
    predicted_count, true_count, both = (int(mask.count_nonzero()) for mask in (predicted, true, predicted & true))
    if not true_count:
        return INVENTED if predicted_count else ABSENT
    if not predicted_count:
        return MISSED
    borders = [border_points(reference.with_data(mask), unknown).numpy(force=True) for mask in (predicted, true)]
    trees = [KDTree(border, balanced_tree=False, compact_nodes=False) for border in borders]
    threads = torch.get_num_threads()
    distances = np.concatenate([trees[1 - k].query(borders[k], workers=threads)[0] for k in (0, 1)])
    if not len(distances):  # All that lies around both is ignored.
        distances = np.array([0.0 if both == predicted_count == true_count else math.inf])
    return Scores(
        dice=2 * both / (predicted_count + true_count),
        surface_dice=float((distances <= tolerance + 1e-6).mean()),
        voe=100 * (1 - both / (predicted_count + true_count - both)),
        srvd=100 * (predicted_count - true_count) / true_count,
        assd=float(distances.mean()),
        rmsd=float(np.sqrt(np.square(distances).mean())),
        hd95=float(np.percentile(distances, 95)),
        msd=float(distances.max()),
    )


def dice(prediction: Volume, reference: Volume, ignored: Volume | None = None) -> float:
    """That of :func:`score` alone, which is much quicker."""
    predicted, true = prediction.data.bool(), reference.data.to(prediction.data.device, torch.bool)
    if ignored is not None:
        predicted, true = (each & ~ignored.data.to(each) for each in (predicted, true))
    total = int(predicted.count_nonzero() + true.count_nonzero())
    return 2 * int((predicted & true).count_nonzero()) / total if total else math.nan


def convention(tolerance: float) -> str:
    """What every table of scores says of how they were measured."""
    distances = "distances in mm between border voxels (18 neighbours), both directions pooled"
    return f"SLIVER07: {distances}; surface Dice at {tolerance:g} mm; VOE and SRVD in %"


def border_points(mask: Volume, ignored: Tensor | None = None) -> Tensor:
    """``(N, 3)`` world positions of the voxels of a boolean mask that have background among their 18 neighbours."""
    box = mask.trimmed()
    padded = box.padded(1).data
    if ignored is not None:
        start = transform_points(mask.affine.inverse(), box.affine[None, :3, 3])[0].round().long()
        padded = (
            padded
            | mask.with_data(ignored).padded(1).crop(start.tolist(), (start + torch.tensor(padded.shape)).tolist()).data
        )

    def erode(voxels: Tensor, axis: int, by_neighbours: bool) -> Tensor:
        before, here, after = (voxels.narrow(axis, start, voxels.shape[axis] - 2) for start in range(3))
        return before & here & after if by_neighbours else here

    # The 18 neighbours are the union of the three 3 x 3 squares through a voxel.
    inner = box.data
    for skipped in range(3):
        square = padded
        for axis in range(3):
            square = erode(square, axis, axis != skipped)
        inner = inner & square
    return transform_points(box.affine.to(inner.device), (box.data & ~inner).nonzero().double())
