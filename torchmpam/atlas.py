"""The atlas: everything that is learned about an anatomy, and the one call that uses it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from torchmpam.errors import InputError, listed
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.resampling import resample_mask
from torchmpam.geometry.surface import AnyMesh, Surface
from torchmpam.geometry.volume import Volume
from torchmpam.io.anatomy import predicted_classes
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.migrations import FORMAT_VERSION, current_atlas
from torchmpam.io.organ import find_name
from torchmpam.io.tensors import read_tensors, write_tensors
from torchmpam.priors import (
    AppearancePrior,
    Arrangement,
    ArrangementConfig,
    ContextModel,
    EnergyTerm,
    Scan,
    ShapeConfig,
    ShapeModel,
    Structure,
)
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.priors.context import Reading
from torchmpam.priors.structure import StructureSummary
from torchmpam.segmentation.fitting import SegmentationConfig
from torchmpam.segmentation.hints import Hints, Points, Start, starting_surface
from torchmpam.segmentation.refinement import RefinementConfig, refine, with_detail
from torchmpam.segmentation.result import Segmentation
from torchmpam.segmentation.segmenter import Fit, Segmenter


@dataclass
class Summary:
    """What an atlas records of its training. Nothing here identifies a scan."""

    cases: int = 0
    left_out: list[str] = field(default_factory=list)
    """The labels that no surface could carry."""
    unlabelled: int = 0
    """How many unlabelled scans it has learned from."""
    validation: dict[str, float] = field(default_factory=dict)
    """Each structure's mean Dice on cases that were kept back."""


@dataclass(frozen=True)
class _StructureDescription:
    shape: ShapeConfig
    appearance: Sampling
    summary: StructureSummary


@dataclass(frozen=True)
class _Description:
    """All of an atlas that is not a tensor."""

    version: int
    structures: list[_StructureDescription]
    context: Reading
    arrangement: ArrangementConfig
    segmentation: SegmentationConfig
    summary: Summary


class Atlas(nn.Module):
    """One or many structures, the context network that knows them all, and how they lie together."""

    structures: list[Structure]

    def __init__(
        self,
        structures: Sequence[Structure],
        context: ContextModel,
        arrangement: Arrangement,
        config: SegmentationConfig | None = None,
        summary: Summary | None = None,
    ) -> None:
        super().__init__()
        self.structures = nn.ModuleList(structures)  # type: ignore[assignment]
        self.context, self.arrangement = context, arrangement
        self.config, self.summary = config or SegmentationConfig(), summary or Summary()

    def __getitem__(self, name: str) -> Structure:
        return self.structures[self.names.index(find_name(name, self.names))]

    @property
    def names(self) -> list[str]:
        """The structures'."""
        return [structure.summary.name for structure in self.structures]

    @property
    def values(self) -> dict[str, int]:
        """Each structure's number in a result's labels."""
        return {each.summary.name: each.summary.value if len(self.structures) > 1 else 1 for each in self.structures}

    @property
    def only(self) -> Structure:
        """The structure of an atlas that has one."""
        if len(self.structures) > 1:
            raise InputError(f"this needs one structure, but the atlas has {len(self.names)}: {listed(self.names)}")
        return self.structures[0]

    @property
    def shape_prior(self) -> ShapeModel:
        """That of the :attr:`only` structure."""
        return self.only.shape_prior

    @property
    def appearance_prior(self) -> AppearancePrior:
        """That of the :attr:`only` structure."""
        return self.only.appearance_prior

    @property
    def channels(self) -> int:
        """How many channels a scan must have."""
        return self.context.channels

    @property
    def segmenter(self) -> Segmenter:
        return Segmenter(self.structures, self.context, self.arrangement, self.config)

    def segment(
        self, volume: Volume, start: Start | None = None, terms: Sequence[EnergyTerm] = (), points: Points | None = None
    ) -> Segmentation:
        """Find the anatomy in a scan, on the atlas's device. A structure with a start or points is never ``not_found``.

        Args:
            volume: The scan, in its own units.
            start: Skips the search for a structure: a mesh of any topology to begin from, or a rough mask, to which
                the mean shape is aligned. For several structures: those by name, or a label map.
            terms: Energy terms that each surface minimises beside the priors'.
            points: ``(N, 3)`` places in RAS mm that the nearest surface must pass through, or those by name.
        """
        return self.segment_batch([volume], [start], terms, [points])[0]

    @torch.no_grad()
    @full_precision()
    def segment_batch(
        self,
        volumes: Sequence[Volume],
        starts: Sequence[Start | None] | None = None,
        terms: Sequence[EnergyTerm] = (),
        points: Sequence[Points | None] | None = None,
    ) -> list[Segmentation]:
        """:meth:`segment` for scans of any sizes at once, which keeps a GPU busy."""
        segmenter, blanks, scans = self.segmenter, [None] * len(volumes), list(map(self._scan, volumes))
        given = zip(scans, starts or blanks, points or blanks, strict=True)
        hints = [Hints.of(self.structures, scan.volume, start, own) for scan, start, own in given]
        reasons = [None if own else scan.other_modality() for scan, own in zip(scans, hints, strict=True)]
        begun = {n: hints[n].begin(segmenter, scans[n].volume, terms) for n, why in enumerate(reasons) if not why}
        ended = dict(zip(begun, segmenter.advance(list(begun.values()), self.config.stages), strict=True))
        results = []
        for n, (scan, own, reason) in enumerate(zip(scans, hints, reasons, strict=True)):
            fits: Sequence[Fit | None] = segmenter.judge_all(ended[n]) if n in ended else [None] * len(self.structures)
            result = Segmentation.of(
                scan.volume, self.values, fits, own.statuses(fits), self.arrangement.touching, reason
            )
            results.append(own.typed(result))
        return results

    @torch.no_grad()
    @full_precision()
    def refine(self, volume: Volume, prediction: Volume, config: RefinementConfig | None = None) -> Segmentation:
        """Correct another method's result: its islands, holes and leaks go, and what it missed is found.

        Args:
            volume: The scan, in its own units.
            prediction: On any grid: a label map of the data set's values, or probabilities or logits with a channel for
                each value; or one structure's mask or channel. If it is empty, the result is :meth:`segment`'s.
            config: When the prediction is believed.
        """
        scan, config = self._scan(volume).volume, config or RefinementConfig()
        if not isinstance(prediction, Volume):
            raise InputError(f"a prediction must be a Volume, got {type(prediction).__name__}")
        classes = resample_mask(predicted_classes(prediction, [*self.values.values()]), volume).to(scan.data.device)
        if not classes.data.any():
            return self.segment(volume)
        refined = refine(self.segmenter, scan, classes, config)
        fits, statuses, _ = zip(*refined, strict=True)
        detail = partial(with_detail, theirs=classes, refined=refined, config=config)
        return Segmentation.of(scan, self.values, fits, statuses, self.arrangement.touching, amend=detail)

    def starting_surface(self, start: AnyMesh | Volume) -> Surface:
        """The only shape model's surface for a rough mask, or for one mesh of any topology."""
        return starting_surface(self.shape_prior, start)

    def _scan(self, volume: Volume) -> Scan:
        if not isinstance(volume, Volume):
            raise InputError(f"a scan must be a Volume, as from read_volume, got {type(volume).__name__}")
        if self.arrangement.poses.is_mps:
            raise InputError("Apple's MPS has no float64, which voxelising needs; keep the atlas on the CPU")
        scan = self.context.scan(volume)
        scan.check_finite()
        scan.check_units()
        return scan

    def save(self, path: AnyPath) -> None:
        """Write one safetensors file, whole or not at all."""
        write_tensors(path, self.state_dict(), self.description())

    @classmethod
    def load(cls, path: AnyPath) -> Atlas:
        """Read an atlas, on the CPU. This runs no code from the file."""
        with reading(path, "an atlas"):
            return cls.restore(*read_tensors(path))

    def description(self) -> dict[str, Any]:
        """What :meth:`restore` needs beside the ``state_dict``, in JSON's types."""
        structures = [
            _StructureDescription(each.shape_prior.config, each.appearance_prior.sampling, each.summary)
            for each in self.structures
        ]
        parts = structures, self.context.reading, self.arrangement.config, self.config, self.summary
        return msgspec.to_builtins(_Description(FORMAT_VERSION, *parts))

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> Atlas:
        """Rebuild an atlas from its ``state_dict`` and its :meth:`description`."""
        tensors, description = current_atlas(tensors, dict(description))
        if "structures" not in description:
            raise InputError("is a shape model alone, which cannot segment; give an atlas from `torchmpam train`")
        stored = msgspec.convert(description, _Description)

        def own(module: str) -> dict[str, Tensor]:
            return {name[len(module) :]: each for name, each in tensors.items() if name.startswith(module)}

        structures = [
            Structure(
                ShapeModel(each.shape, **own(f"structures.{n}.shape_prior.")),
                AppearancePrior.of_kind(each.appearance.config.kind).restore(
                    each.appearance, own(f"structures.{n}.appearance_prior.")
                ),
                each.summary,
            )
            for n, each in enumerate(stored.structures)
        ]
        references = [structure.shape_prior.reference for structure in structures]
        arrangement = Arrangement(stored.arrangement, references, **own("arrangement."))
        context = ContextModel(stored.context, len(structures)).to(arrangement.poses.dtype)
        atlas = cls(structures, context, arrangement, stored.segmentation, stored.summary)
        atlas.load_state_dict(tensors)
        return atlas
