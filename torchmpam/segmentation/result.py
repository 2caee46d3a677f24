"""What an atlas found in a scan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchmpam.geometry.surface import batched_like, joined, single
from torchmpam.geometry.volume import Volume, label_type
from torchmpam.io.organ import find_name
from torchmpam.segmentation.labelling import class_map
from torchmpam.segmentation.segmenter import Fit
from torchmpam.segmentation.verdict import Status

# A structure is truncated if more than this share of its vertices is outside the scan.
_TRUNCATED = 0.02
_BEST_FIRST = ("ok", "doubtful", "not_found")


@dataclass(frozen=True)
class Finding:
    """What was found of one structure."""

    labels: Volume = field(repr=False)
    """The whole anatomy's."""
    value: int
    """Its number in them."""
    fit: Fit | None = field(repr=False)
    """``None`` if it was not looked for."""
    status: Status
    like: Any = field(default=None, repr=False)
    """A mesh whose type the surface takes."""

    @property
    def surface(self) -> Any:
        """Closed, and in correspondence with this structure's in every other scan; ``None`` if it was not found."""
        if not (fit := self._found):
            return None
        return fit.surface if self.like is None else batched_like([fit.surface], self.like)

    @property
    def mask(self) -> Volume:
        """Boolean, on the scan's grid."""
        return self.labels.with_data((self.labels.data == self.value) & (self.status != "not_found"))

    @property
    def confidence(self) -> float:
        """From 0 to 1."""
        return self.fit.verdict.confidence if self.fit else 0.0

    @property
    def truncated(self) -> bool:
        """Whether it reaches out of the scan, where the shape prior alone completes the surface."""
        fit = self._found
        return bool(fit and (~self.labels.contains(fit.surface.vertices)).float().mean() > _TRUNCATED)

    @property
    def uncertainty(self) -> Tensor | None:
        """``(V,)`` how far the boundary may be from each vertex, in mm."""
        return fit.uncertainty if (fit := self._found) else None

    @property
    def volume_ml(self) -> float:
        """The mask's volume."""
        return self.mask.millilitres()

    @property
    def _found(self) -> Fit | None:
        return None if self.status == "not_found" else self.fit


@dataclass(frozen=True)
class Segmentation:
    """What was found of each structure, by its name. Its own properties are of all structures together."""

    labels: Volume
    """On the scan's grid: 0 and 1 for one structure, and the data set's values for several."""
    structures: Mapping[str, Finding]
    reason: str | None = None
    """Why the anatomy was not looked for, if it was not."""

    @classmethod
    def of(
        cls,
        scan: Volume,
        values: Mapping[str, int],
        fits: Sequence[Fit | None],
        statuses: Sequence[Status],
        touching: Tensor | None = None,
        reason: str | None = None,
        amend: Callable[[Volume], Volume] = lambda classes: classes,
    ) -> Segmentation:
        """From a label value, a fit and a status for each structure. ``amend`` may change their :func:`class_map`."""
        found = [None if status == "not_found" else fit for fit, status in zip(fits, statuses, strict=True)]
        surfaces, odds = [fit and fit.surface for fit in found], [fit and fit.odds for fit in found]
        labels, table = amend(class_map(surfaces, scan, touching, odds)), [0, *values.values()]
        if table != list(range(len(table))):
            lookup = torch.tensor(table, dtype=label_type(max(table)), device=labels.data.device)
            labels = labels.with_data(lookup[labels.data.int()])
        parts = zip(values.items(), fits, statuses, strict=True)
        return cls(labels, {name: Finding(labels, value, fit, how) for (name, value), fit, how in parts}, reason)

    def relabelled(self, labels: Volume) -> Segmentation:
        """The same findings, with other voxels."""
        return replace(
            self, labels=labels, structures={n: replace(each, labels=labels) for n, each in self.structures.items()}
        )

    def __getitem__(self, name: str) -> Finding:
        return self.structures[find_name(name, self.structures)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.structures)

    @cached_property
    def mask(self) -> Volume:
        """Boolean, on the scan's grid."""
        return self.labels.with_data(self.labels.data > 0)

    @cached_property
    def surface(self) -> Any:
        """One mesh with the structures that were found as its pieces; ``None`` if there is none.

        That of one structure is a ``Meshes`` if its start was one.
        """
        surfaces = [each.surface for each in self.structures.values() if each.status != "not_found"]
        return joined(list(map(single, surfaces))) if len(surfaces) > 1 else next(iter(surfaces), None)

    @property
    def uncertainty(self) -> Tensor | None:
        """``(V,)`` how far the boundary may be from each vertex of :attr:`surface`, in mm."""
        parts = [own for each in self.structures.values() if (own := each.uncertainty) is not None]
        return torch.cat(parts) if parts else None

    @property
    def status(self) -> Status:
        """The worst structure's."""
        return max((each.status for each in self.structures.values()), key=_BEST_FIRST.index)

    @property
    def confidence(self) -> float:
        """The least structure's."""
        return min(each.confidence for each in self.structures.values())

    @property
    def truncated(self) -> bool:
        return any(each.truncated for each in self.structures.values())

    @property
    def volume_ml(self) -> float:
        return self.labels.millilitres()
