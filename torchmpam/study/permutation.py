"""Permutation tests of a linear model (Freedman and Lane 1983), and their correction (Westfall and Young 1993)."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.study.design import Model

_TILE = 2**20  # Permuted projections at a time.
_TIE = 1 - 1e-5  # Rearrangements that are the same but for rounding must count as ties.


class Statistics(NamedTuple):
    """F ratios of M measures under P rearrangements, of which the first is none."""

    observed: Tensor
    """``(M,)``"""
    highest: Tensor
    """``(P,)`` over the measures."""
    pooled: Tensor
    """``(P,)`` Goodall's: the ratio of the squares summed over them."""


def shuffles(count: int, units: int, seed: int) -> Tensor:
    """``(count + 1, units)`` keys to sort by. Any subset of the units is rearranged evenly, and as the whole is."""
    keys = torch.rand(count, units, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return torch.cat([torch.arange(units)[None] / units, keys])


def permuted(model: Model, residuals: Tensor, keys: Tensor) -> Statistics:
    """Rearrange ``(U, M)`` residuals of the covariates within the model's blocks, and fit the whole model to each.

    The model's few columns are rearranged in their place, which makes all the fits one matrix product.
    """
    orders = (keys[:, model.identities] + model.blocks).argsort(1)
    sources = torch.empty_like(orders).scatter_(1, orders[:1].expand_as(orders), orders)
    columns, tested = torch.cat([model.tested, model.nuisance], 1).mT.float(), model.tested.shape[1]
    residuals = residuals if residuals.shape[1] == 1 else residuals.float()
    total, parts = residuals.square().sum(0), []
    for rows in sources.split(max(1, _TILE // (len(columns) * max(residuals.shape)))):
        squares = (columns[:, rows].to(residuals) @ residuals).square_()
        explained, left = squares[:tested].sum(0), (total - squares.sum(0)).clamp_min(1e-7 * total + 1e-30)
        ratios = explained / left
        parts.append((ratios[0], ratios.amax(1), explained.sum(1) / left.sum(1)))
    observed, highest, pooled = zip(*parts, strict=True)
    return Statistics(
        *(each.double() * model.freedom / tested for each in (observed[0], torch.cat(highest), torch.cat(pooled)))
    )


class Family:
    """Tests that are corrected together, from ``(T, P)`` statistics of each under the same rearrangements.

    Each test has an equal share of the chance of any false finding, whatever its statistic's distribution.
    """

    def __init__(self, statistics: Tensor) -> None:
        self.nulls = statistics.sort().values
        self.extremes = torch.stack([self._rank(*each) for each in enumerate(statistics)]).amax(0).sort().values

    def p(self, test: int, values: Tensor) -> Tensor:
        """The share of rearrangements in which a test's statistic reaches each of some values."""
        return 1 - torch.searchsorted(self.nulls[test], _TIE * values).double() / len(self.extremes)

    def corrected(self, test: int, values: Tensor) -> Tensor:
        """The share in which any test's is as extreme."""
        below = torch.searchsorted(self.extremes, self._rank(test, values, _TIE)).double()
        return self.p(test, values).maximum(1 - below / len(self.extremes))

    def _rank(self, test: int, values: Tensor, slack: float = 1.0) -> Tensor:
        """Each test has a highest rank, so with many tests ranks alone would tie. Their sizes then decide."""
        null = self.nulls[test]
        size = (slack * values - null.median()) / (null[int(0.95 * (len(null) - 1))] - null.median() + 1e-30)
        return torch.searchsorted(null, _TIE * values) + size.atan() / torch.pi
