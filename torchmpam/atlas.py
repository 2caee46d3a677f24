"""The atlas: everything that is learned about an organ, and the one call that uses it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from torchmpam.errors import InputError
from torchmpam.geometry.meshing import mask_to_surface
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.resampling import resample_mask
from torchmpam.geometry.surface import AnyMesh, Surface, batched_like, single
from torchmpam.geometry.volume import Volume
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.labels import predicted_mask
from torchmpam.io.tensors import FORMAT_VERSION, check_stored, read_tensors, write_tensors
from torchmpam.priors import (
    MPAM,
    AppearancePrior,
    BoundaryPoints,
    ContextConfig,
    ContextModel,
    EdgePrior,
    EnergyTerm,
    NearestMode,
    Scan,
    ShapeConfig,
    ShapeModel,
)
from torchmpam.priors.appearance.modes import ProfileModes
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.registration.reference import align_surface
from torchmpam.segmentation.fitting import SegmentationConfig
from torchmpam.segmentation.refinement import RefinementConfig, refine, with_detail
from torchmpam.segmentation.result import Segmentation
from torchmpam.segmentation.segmenter import Segmenter, Subject
from torchmpam.segmentation.signs import RAW_CONTEXT_SHARE, Signs

_APPEARANCE_PRIORS = {"tuned": MPAM, "mpam": NearestMode, "pcap": NearestMode, "edges": EdgePrior}


@dataclass
class Summary:
    """What an atlas records of its training. Nothing here identifies a scan."""

    organ: str = "organ"
    value: int = 1
    """The organ's number in a label map of several."""
    cases: int = 0
    clusters: int = 0
    """How many modes boosted clustering found in all cases, before merging."""
    profiles_kept: float = 0.0
    registration_dice: float = 0.0
    """The mean overlap of the registered reference with the training labels."""
    signs: Signs = field(default_factory=lambda: Signs(1.0, 1.0, 1.0))
    """Those expected of a new scan, against which confidence is measured."""


@dataclass(frozen=True)
class _Description:
    """All of an atlas that is not a tensor."""

    version: int
    shape: ShapeConfig
    appearance: Sampling
    context: ContextConfig
    spacings: tuple[float, ...]
    segmentation: SegmentationConfig
    summary: Summary


class Atlas(nn.Module):
    """A shape prior, an appearance prior and a context model for one organ."""

    def __init__(
        self,
        shape_prior: ShapeModel,
        appearance_prior: AppearancePrior,
        context: ContextModel,
        config: SegmentationConfig | None = None,
        summary: Summary | None = None,
    ) -> None:
        super().__init__()
        self.shape_prior, self.appearance_prior, self.context = shape_prior, appearance_prior, context
        self.config, self.summary = config or SegmentationConfig(), summary or Summary()

    @property
    def channels(self) -> int:
        """How many channels a scan must have."""
        return len(self.appearance_prior.sampling.normalisation.low)

    @property
    def segmenter(self) -> Segmenter:
        return Segmenter(self.shape_prior, self.appearance_prior, self.context, self.config, self.summary.signs)

    def segment(
        self,
        volume: Volume,
        start: AnyMesh | Volume | None = None,
        terms: Sequence[EnergyTerm] = (),
        points: Tensor | None = None,
    ) -> Segmentation:
        """Find the organ in a scan, on the atlas's device.

        Args:
            volume: The scan, in its own units.
            start: Skips the search for the organ: a mesh of any topology to begin from, or a rough mask, to which the
                mean shape is aligned. With a start or points, the status is never ``not_found``.
            terms: Energy terms to minimise beside the priors'.
            points: ``(N, 3)`` places in RAS mm that the boundary must pass through.
        """
        return self.segment_batch([volume], [start], terms, [points])[0]

    @torch.no_grad()
    @full_precision()
    def segment_batch(
        self,
        volumes: Sequence[Volume],
        starts: Sequence[AnyMesh | Volume | None] | None = None,
        terms: Sequence[EnergyTerm] = (),
        points: Sequence[Tensor | None] | None = None,
    ) -> list[Segmentation]:
        """:meth:`segment` for scans of any sizes at once, which keeps a GPU busy."""
        segmenter, blanks = self.segmenter, [None] * len(volumes)
        scans, starts = [self._scan(volume) for volume in volumes], starts or blanks
        points, begun, sought = points or blanks, {}, {}
        for index, (scan, start, own) in enumerate(zip(scans, starts, points, strict=True)):
            if start is not None:
                begun[index] = self._subject(scan, terms, own), self.starting_surface(start)
            elif own is not None or not scan.other_modality():
                sought[index] = self._subject(scan, terms, own)
        attempts = segmenter.begin(*zip(*begun.values(), strict=True)) if begun else []
        attempts += segmenter.locate(list(sought.values()))
        fits = dict(zip([*begun, *sought], segmenter.finish(attempts) if attempts else [], strict=True))
        results = {
            index: Segmentation.of(fit, scans[index].volume, is_there=index in begun or points[index] is not None)
            for index, fit in fits.items()
        }
        return [
            _typed_like(
                results.get(index) or Segmentation.nothing(scan.volume, 0.0, scan.other_modality()), starts[index]
            )
            for index, scan in enumerate(scans)
        ]

    @torch.no_grad()
    @full_precision()
    def refine(self, volume: Volume, prediction: Volume, config: RefinementConfig | None = None) -> Segmentation:
        """Correct another method's result: its islands, holes and leaks go, and what the scan supports stays.

        Args:
            volume: The scan, in its own units.
            prediction: A mask, probabilities or logits, on any grid. If empty, the result is :meth:`segment`'s.
            config: When the prediction is believed.
        """
        scan, config = self._scan(volume), config or RefinementConfig()
        if not isinstance(prediction, Volume):
            raise InputError(f"a prediction must be a Volume, got {type(prediction).__name__}")
        mask = resample_mask(predicted_mask(prediction), volume).to(scan.volume.data.device)
        if not mask.data.any():
            return self.segment(volume)
        fit, belief = refine(self.segmenter, self.segmenter.subject(scan), mask, config)
        result = Segmentation.of(fit, scan.volume, is_there=True)
        return replace(result, mask=with_detail(result.mask, fit.surface, mask, belief, config))

    def starting_surface(self, start: AnyMesh | Volume) -> Surface:
        """The shape model's surface for a rough mask, or for one mesh of any topology."""
        reference = self.shape_prior.reference
        if isinstance(start, Volume):
            return align_surface(reference, mask_to_surface(start, 1000).to(reference.vertices))
        surface = single(start).to(reference.vertices)
        if not (surface.vertices.isfinite().all() and surface.radius() > self.shape_prior.radius / 10):
            raise InputError(f"a start must be a mesh of the organ's size in mm, got a volume of {surface.volume():g}")
        return single(self.shape_prior.project(surface))

    def _scan(self, volume: Volume) -> Scan:
        if not isinstance(volume, Volume):
            raise InputError(f"a scan must be a Volume, as from read_volume, got {type(volume).__name__}")
        scan = self.appearance_prior.scan(volume)
        scan.check_finite()
        scan.check_units()
        return scan

    def _subject(self, scan: Scan, terms: Sequence[EnergyTerm], points: Tensor | None) -> Subject:
        if points is None:
            return self.segmenter.subject(scan, terms)
        correction = BoundaryPoints(torch.as_tensor(points).to(self.shape_prior.mean))
        if outside := int((~scan.volume.contains(correction.points)).sum()):
            raise InputError(f"{outside} boundary point(s) lie outside the scan; check that they are of this scan")
        return self.segmenter.subject(scan, [*terms, correction], correction.points.mean(0))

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
        parts = self.shape_prior.config, self.appearance_prior.sampling, self.context.config, self.context.spacings
        return msgspec.to_builtins(_Description(FORMAT_VERSION, *parts, self.config, self.summary))

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> Atlas:
        """Rebuild an atlas from its ``state_dict`` and its :meth:`description`."""
        check_stored(tensors, description)
        if "appearance" not in description:
            raise InputError("is a shape model alone, which cannot segment; give an atlas from `torchmpam train`")
        stored = msgspec.convert(description, _Description)
        if stored.version < 2:
            stored = _from_format_1(stored)

        def own(module: str) -> dict[str, Any]:
            places = {name: name.rpartition(".") for name in tensors}
            return {leaf: tensors[name] for name, (parent, _, leaf) in places.items() if parent == module}

        sampling, parts = stored.appearance, own("appearance_prior")
        if sampling.config.kind == "tuned":
            parts["scales"] = [ProfileModes(**own(f"appearance_prior.scales.{n}")) for n in range(len(sampling.steps))]
        appearance = _APPEARANCE_PRIORS[sampling.config.kind](sampling, **parts)
        context = ContextModel(stored.context, stored.spacings, len(sampling.normalisation.low))
        shape = ShapeModel(stored.shape, **own("shape_prior"))
        atlas = cls(shape, appearance, context.to(shape.mean.dtype), stored.segmentation, stored.summary)
        atlas.load_state_dict(tensors)
        return atlas


def _from_format_1(stored: _Description) -> _Description:
    """Its context model reads raw intensities, so it agrees far less with new scans than its stored sign says."""
    signs = stored.summary.signs._replace(context=RAW_CONTEXT_SHARE * stored.summary.signs.context)
    return replace(
        stored, context=replace(stored.context, standardised=False), summary=replace(stored.summary, signs=signs)
    )


def _typed_like(result: Segmentation, start: AnyMesh | Volume | None) -> Segmentation:
    if start is None or isinstance(start, Volume):
        return result
    return replace(result, surface=batched_like([result.surface], start))
