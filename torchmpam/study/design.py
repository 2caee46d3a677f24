"""What is known of each case, and the linear model that follows from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.errors import InputError, listed

_NEGLIGIBLE = 1e-6  # Of a column that has been scaled to unit length.


@dataclass(frozen=True)
class Variable:
    """A column of a table."""

    name: str
    values: Tensor
    """``(N,)`` numbers, or the place of each case's group among the ``levels``."""
    levels: Sequence[str] = ()
    """The groups, from the baseline on; none for a number."""

    def columns(self) -> Tensor:
        """``(N, Q)`` in the model."""
        return (
            F.one_hot(self.values.long(), len(self.levels))[:, 1:] if self.levels else self.values[:, None]
        ).double()

    def of(self, cases: Tensor) -> Variable:
        if not self.levels:
            return replace(self, values=self.values[cases])
        present, values = self.values[cases].long().unique(return_inverse=True)
        return Variable(self.name, values, [self.levels[each] for each in present.tolist()])


class Effects(NamedTuple):
    """``(M,)`` of one contrast, in each of M measures."""

    contrast: str
    sizes: Tensor
    margins: Tensor
    """Half of the 95 % interval, by Student's t."""


@dataclass(frozen=True)
class Design:
    """N cases. Subjects with several are compared with themselves if ``by`` varies within them, and else averaged.

    Args:
        by: The variable that is tested.
        adjust: The covariates.
        subjects: ``(N,)`` a number for each case's subject.
    """

    by: Variable
    adjust: Sequence[Variable]
    subjects: Tensor

    @cached_property
    def is_paired(self) -> bool:
        pairs = torch.stack([self.subjects.double(), self.by.values.double()], 1)
        return len(pairs.unique(dim=0)) > len(self.subjects.unique())

    def model(self, cases: Tensor | None = None) -> Model:
        """Of all the cases, or of those that an ``(N,)`` mask marks. A design that can show nothing is refused."""
        cases = torch.ones_like(self.subjects, dtype=torch.bool) if cases is None else cases
        by, adjust = self.by.of(cases), [each.of(cases) for each in self.adjust]
        subjects, own = self.subjects[cases].unique(return_inverse=True)
        if len(by.values.unique()) < 2:
            raise InputError(f"{by.name} is the same in all the {len(own)} case(s) that can be used")
        sizes = Counter(group for _, group in set(zip(own.tolist(), by.values.tolist(), strict=True)))
        if lone := [name for group, name in enumerate(by.levels) if sizes[group] < 2]:
            raise InputError(f"{by.name} has only one subject in {listed(lone)}; choose the other groups with --only")
        nuisance = torch.cat([torch.ones(len(own), 1).double(), *(each.columns() for each in adjust)], 1)
        if self.is_paired:
            model = Model(by, None, own, cases.nonzero()[:, 0], nuisance)
        else:
            model = Model(by, own, torch.zeros_like(subjects), subjects, nuisance)
        if model.tested.shape[1] < by.columns().shape[1]:
            others = listed([each.name for each in adjust] + ["the subjects"] * self.is_paired)
            raise InputError(f"{by.name} is confounded with {others}: their effects cannot be told apart; drop one")
        if model.freedom < 1:
            raise InputError(f"{len(model.blocks)} case(s) are too few for {by.name} and the covariates; drop some")
        return model


@dataclass(frozen=True)
class Model:
    """A linear model of U units, which are cases or subjects' means, and which may swap places within their blocks.

    Args:
        by: Of each case.
        units: ``(N,)`` each case's unit, unless each is its own.
        blocks: ``(U,)`` each unit's.
        identities: ``(U,)`` numbers that each unit also has in a model of more cases.
        covariates: ``(N, K)``.
    """

    by: Variable
    units: Tensor | None
    blocks: Tensor
    identities: Tensor
    covariates: Tensor

    @cached_property
    def nuisance(self) -> Tensor:
        """``(U, K)`` orthonormal columns that span the covariates, apart from the blocks' means."""
        columns = self.covariates - self.covariates.mean(0)
        return _basis(self._centred(F.normalize(columns, dim=0, eps=_NEGLIGIBLE)))

    @cached_property
    def tested(self) -> Tensor:
        """``(U, Q)`` likewise for what the covariates leave of the tested variable."""
        columns = self.by.columns()
        return _basis(self.residuals(F.normalize(columns - columns.mean(0), dim=0)))

    @property
    def freedom(self) -> int:
        """The residual degrees of freedom."""
        return len(self.blocks) - len(self.blocks.unique()) - self.nuisance.shape[1] - self.tested.shape[1]

    def residuals(self, measures: Tensor) -> Tensor:
        """``(U, M)`` what the covariates and the blocks leave of ``(N, M)`` measures."""
        centred = self._centred(measures.double())
        return centred - self.nuisance @ (self.nuisance.mT @ centred)

    def effects(self, residuals: Tensor, pooled: bool = False) -> Effects:
        """The slope, or the difference between two groups; of several, the two that are furthest apart.

        That is in any one measure, or in their ``pooled`` squares.
        """
        from scipy.stats import t

        columns, levels = self.residuals(self.by.columns()), self.by.levels
        solver, margin = torch.linalg.pinv(columns), float(t.ppf(0.975, self.freedom))
        noise = ((residuals - columns @ (solver @ residuals)).square().sum(0) / self.freedom).sqrt()
        rows = F.pad(solver, (0, 0, 1, 0))
        contrasts = {f"{levels[b]} vs {levels[a]}": rows[b] - rows[a] for a, b in combinations(range(len(levels)), 2)}
        contrasts = contrasts or {f"per unit of {self.by.name}": solver[0]}
        name = max(contrasts, key=lambda name: float((contrasts[name] @ residuals).norm(2 if pooled else torch.inf)))
        return Effects(name, contrasts[name] @ residuals, margin * contrasts[name].norm() * noise)

    def _centred(self, values: Tensor) -> Tensor:
        values = values if self.units is None else _means(values, self.units)
        return values - _means(values, self.blocks)[self.blocks]


def _means(values: Tensor, groups: Tensor) -> Tensor:
    counts = groups.bincount()
    return values.new_zeros(len(counts), values.shape[1]).index_add(0, groups, values) / counts[:, None]


def _basis(columns: Tensor) -> Tensor:
    left, singular, _ = torch.linalg.svd(columns, full_matrices=False)
    return left[:, singular > _NEGLIGIBLE]
