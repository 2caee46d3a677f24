"""Sums and searches over all pairs of two point sets, a tile of rows at a time."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmpam.geometry.precision import recomputed

# Pairs in one tile: what fits a CPU's cache, or fills a GPU.
_CPU_TILE, _GPU_TILE = 2**19, 2**26
# Terms below exp(-40) change no sum, and smaller ones breed denormal floats, which are very slow on a CPU.
_LOG_FLOOR = -40.0


class SoftMatches(NamedTuple):
    """What an E-step leaves of the correspondence probabilities γ_ij of observation i and model point j."""

    counts: Tensor
    """``(..., M)`` n_j = Σ_i γ_ij."""
    sums: Tensor
    """``(..., M, 3)`` z_j = Σ_i γ_ij s_i."""
    log_likelihood: Tensor
    """``(...,)`` Σ_i log Σ_j exp(-|s_i - m_j|² / 2σ²)."""

    @property
    def targets(self) -> Tensor:
        """``(..., M, 3)`` z / n: where each model point is drawn to."""
        return self.sums / self.counts[..., None]


def _tiles[Reduced](
    x: Tensor, y: Tensor, sigma: float | Tensor, reduce: Callable[[Tensor, slice], Reduced]
) -> Iterator[Reduced]:
    """Yield ``reduce(-|x[rows] - y|² / 2σ², rows)`` over the rows. The backward pass recomputes each tile."""
    centre = y.detach().mean(-2, keepdim=True)
    x, y = (x - centre) / sigma, (y - centre) / sigma
    x = torch.cat([x, -x.square().sum(-1, keepdim=True) / 2, torch.ones_like(x[..., :1])], -1)
    y = torch.cat([y, torch.ones_like(y[..., :1]), -y.square().sum(-1, keepdim=True) / 2], -1).mT

    def tile(rows: slice) -> Reduced:
        return reduce(x[..., rows, :] @ y, rows)

    pairs_a_row = math.prod(np.broadcast_shapes(x.shape[:-2], y.shape[:-2])) * y.shape[-1]
    step = max(1, (_CPU_TILE if x.is_cpu else _GPU_TILE) // pairs_a_row)
    for start in range(0, max(1, x.shape[-2]), step):
        rows = slice(start, start + step)
        yield recomputed(tile, rows) if x.requires_grad or y.requires_grad else tile(rows)


def kernel_sum(x: Tensor, y: Tensor, values: Tensor, sigma: float | Tensor) -> Tensor:
    """Σ_j exp(-|x_i - y_j|² / 2σ²) values_j: ``(..., N, D)``, ``(..., M, D)``, ``(..., M, C)`` to ``(..., N, C)``."""
    return torch.cat(list(_tiles(x, y, sigma, lambda logits, _: logits.clamp_min(_LOG_FLOOR).exp() @ values)), -2)


def soft_matches(observed: Tensor, model: Tensor, sigma: float | Tensor) -> SoftMatches:
    """Share each of ``(..., N, 3)`` observed points among ``(..., M, 3)`` model points; no count is exactly zero."""
    padded = torch.cat([observed, torch.ones_like(observed[..., :1])], -1)

    def reduce(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        peak = logits.detach().amax(-1, keepdim=True)
        kernel = (logits - peak).clamp_min(_LOG_FLOOR).exp()
        total = kernel.sum(-1, keepdim=True)
        return (padded[..., rows, :] / total).mT @ kernel, (total.log() + peak).sum((-1, -2))

    tiles = _tiles(observed, model, sigma, reduce)
    moments, log_likelihood = next(tiles)
    for more_moments, more_likelihood in tiles:
        moments, log_likelihood = moments + more_moments, log_likelihood + more_likelihood
    return SoftMatches(moments[..., 3, :], moments[..., :3, :].mT, log_likelihood)


def soft_neighbours(x: Tensor, y: Tensor, sigma: float | Tensor) -> Tensor:
    """``(..., N, D)`` Σ_j γ_ij y_j: the most probable place among ``(..., M, D)`` y of each of ``(..., N, D)`` x."""

    def reduce(logits: Tensor, _: slice) -> Tensor:
        return (logits - logits.detach().amax(-1, keepdim=True)).clamp_min(_LOG_FLOOR).softmax(-1) @ y

    return torch.cat(list(_tiles(x, y, sigma, reduce)), -2)


def nearest(x: Tensor, y: Tensor) -> Tensor:
    """``(..., N)`` index of the point of ``(..., M, D)`` y that is closest to each of ``(..., N, D)`` x."""
    return torch.cat(list(_tiles(x.detach(), y.detach(), 1.0, lambda logits, _: logits.max(-1).indices)), -1)


def spread_order(points: Tensor, count: int) -> Tensor:
    """Indices of ``count`` of ``(N, D)`` points, each the farthest from those before: any prefix is an even sample."""
    rows = points.detach().mT.contiguous()
    distance = torch.full_like(rows[0], torch.inf)
    order = [(rows - rows.mean(1, keepdim=True)).square().sum(0).argmax(0, keepdim=True)]
    for _ in range(min(count, len(points)) - 1):
        distance.clamp_max_((rows - rows.index_select(1, order[-1])).square_().sum(0)).index_fill_(0, order[-1], -1)
        order.append(distance.argmax(0, keepdim=True))
    return torch.cat(order)
