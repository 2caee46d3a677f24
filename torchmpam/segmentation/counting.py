"""Counting a row of like structures, such as vertebrae.

The context network tells them apart by tilt and size, which differ as much between patients as between neighbours.
It is far surer of where the row ends. So their names count for little, and the odds of being in the row at all decide.
"""

import torch
from torch import Tensor

from torchmpam.geometry.transforms import scale_of, transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.priors import Arrangement

_SUREST = 8.0  # In log odds.
_CORE = 0.7  # The part of a body that is looked at, in its usual radii; at its fitted size, the smallest would win.


def pooled(logits: Tensor, rows: Tensor) -> Tensor:
    """``(..., S)`` each structure's logit becomes that of being anywhere in its row, given the ``(S, S)`` rows."""
    return (logits.clamp(-30, 30).exp() @ rows.to(logits.dtype)).log()


def row_odds(arrangement: Arrangement, logits: Volume, maps: Tensor) -> Tensor:
    """``(H,)`` the sum, over the bodies in rows, of their rows' mean log odds where ``(H, B, 4, 4)`` maps put them."""
    odds = pooled(logits.data.movedim(0, -1), arrangement.rows).clamp(-_SUREST, _SUREST).movedim(-1, 0)
    centres, turns = _centres(arrangement, maps), maps[..., :3, :3] / scale_of(maps)[..., None, None]
    points = centres[..., None, :] + _CORE * (arrangement.points[:, 0] - arrangement.centres[:, None]) @ turns.mT
    sampled = logits.with_data(odds[arrangement.owners]).sample_each(points.transpose(0, 1)).transpose(0, 1)
    sharers = ((centres[:, None] - centres[:, :, None]).norm(dim=-1) < arrangement.radii).sum(1)
    return ((sampled * logits.contains(points)).mean(-1) / sharers * arrangement.in_row[arrangement.owners]).sum(-1)


def leads(arrangement: Arrangement, maps: Tensor, costs: Tensor) -> Tensor:
    """``(S,)`` by how much the least of ``(H,)`` costs beats those whose maps count a structure otherwise."""
    centres, (least, best) = _centres(arrangement, maps), costs.min(0, keepdim=True)
    differs = ((centres - centres[best]).norm(dim=-1) > arrangement.radii) & arrangement.in_row[arrangement.owners]
    gaps = (costs - least)[:, None].where(differs, torch.inf).amin(0)
    return costs.new_full([len(arrangement.rows)], torch.inf).scatter_reduce(0, arrangement.owners, gaps, "amin")


def _centres(arrangement: Arrangement, maps: Tensor) -> Tensor:
    return transform_points(maps, arrangement.centres[:, None])[..., 0, :]
