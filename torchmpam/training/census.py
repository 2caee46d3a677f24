"""What the labels alone say of an anatomy: which structures a surface can carry, which touch, and how patients lie."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import torch
from torch import Tensor

from torchmpam.geometry.transforms import quarter_turns, rotation_matrix, transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.io import checks
from torchmpam.io.anatomy import LabelMap
from torchmpam.segmentation.labelling import meetings

logger = logging.getLogger(__name__)

_LEAST_MEETINGS = 10  # Voxel faces in a case.
_LANDMARKS = 3  # So many structures show which way a patient lies.
# A case is turned if that is by more than this many degrees, and leaves less than this share of its misfit.
_LEAST_TURN, _MISFIT_LEFT = 25, 0.6


@dataclass(frozen=True)
class Census:
    """One case's S labels."""

    sizes: list[list[int]]
    """The voxels in each piece of each."""
    centres: Tensor
    """``(S, 3)``; NaN for one that is missing."""
    spreads: Tensor
    """``(S, 3, 3)`` the roots of their covariances."""
    meetings: Tensor
    """``(2, S, S)`` how often two meet with no gap, and with a gap of a voxel or two."""

    @classmethod
    def of(cls, labels: LabelMap, count: int) -> Census:
        classes = labels.classes.to("cpu")
        classes = classes.trimmed() if classes.data.any() else classes
        sizes, centres, spreads = [], torch.full((count, 3), torch.nan), torch.zeros(count, 3, 3)
        for index in range(count):
            mask = LabelMap(classes).of(index).mask
            sizes.append(checks.piece_sizes(mask))
            if sum(sizes[-1]) > 1:
                box = mask.trimmed()
                points = transform_points(box.affine, box.data.nonzero().double())
                variances, axes = torch.linalg.eigh(points.mT.cov())
                centres[index], spreads[index] = points.mean(0), axes * variances.clamp_min(0).sqrt() @ axes.mT
        return cls(sizes, centres, spreads, _meetings(classes, count))


def pieces_of(sizes: Sequence[Sequence[int]]) -> int | None:
    """How many pieces a structure has, given its pieces' sizes in each case; ``None`` if no surface can carry it."""
    sizes = [own for own in sizes if own]
    counts = [checks.large_pieces(own) for own in sizes]
    usual = median_low(counts or [0])
    pieces = usual if 1 < usual <= checks.MOST_PIECES and 2 * counts.count(usual) > len(counts) else 1
    return pieces if 2 * sum(not checks.fault(own, pieces) for own in sizes) >= max(1, len(sizes)) else None


def touching(censuses: Sequence[Census]) -> Tensor:
    """``(S, S)`` the pairs that, where they come close, mostly leave no gap."""
    closed, gaping = torch.stack([census.meetings for census in censuses]).mean(0)
    return (closed > gaping) & (closed > _LEAST_MEETINGS)


def uprighting_turns(censuses: Sequence[Census]) -> Tensor:
    """``(K, 3, 3)`` that make each case lie as most do. For most that is the identity."""
    centres, spreads = (torch.stack([getattr(each, name) for each in censuses]) for name in ("centres", "spreads"))
    twists = torch.eye(3)[:, None] * torch.arange(0.0, 90, 10).deg2rad()[:, None]
    turns = (quarter_turns()[:, None] @ rotation_matrix(twists.view(-1, 3))).flatten(0, 1)
    angles = ((turns.diagonal(dim1=1, dim2=2).sum(1) - 1) / 2).clamp(-1, 1).acos().rad2deg()

    def misfits(case: int, other: int, turns: Tensor) -> Tensor:
        """Of the shared structures' centres and spreads, each at the scale of its own case."""
        shared = (centres[case] + centres[other]).isfinite().all(1)
        if shared.sum() < _LANDMARKS:
            return torch.ones(len(turns))
        moments = []
        for index, turn in ((case, turns[:, None]), (other, turns[:1, None])):
            offsets = (centres[index, shared] - centres[index, shared].mean(0))[..., None]
            moment = torch.cat([turn @ offsets, turn @ spreads[index, shared] @ turn.mT], -1).flatten(1)
            moments.append(torch.nn.functional.normalize(moment, dim=1))
        return (moments[0] - moments[1]).norm(dim=1)

    cases = range(len(censuses))
    typical = min(cases[:20], key=lambda case: sum(float(misfits(case, other, turns[:1])) for other in cases[:20]))
    chosen = []
    for case in cases:
        costs = misfits(case, typical, turns)
        best = int((costs * (1 + angles / 900)).argmin())
        chosen.append(best if angles[best] > _LEAST_TURN and costs[best] < _MISFIT_LEFT * costs[0] else 0)
    return turns[chosen]


def _meetings(classes: Volume, count: int) -> Tensor:
    counts = torch.zeros(2, count, count)
    for gap in range(3 if count > 1 else 0):
        for _, _, before, after in meetings(classes, gap):
            counts[min(gap, 1)].index_put_((before - 1, after - 1), torch.ones(()), accumulate=True)
    return counts + counts.mT
