"""The atlas: everything that is learned about an organ, and the one call that uses it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from torchmpam.errors import InputError
from torchmpam.geometry.meshing import mask_to_surface
from torchmpam.geometry.surface import AnyMesh, Surface, batched_like, single
from torchmpam.geometry.volume import Volume
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.tensors import read_tensors, write_tensors
from torchmpam.priors import (
    MPAM,
    AppearancePrior,
    ContextConfig,
    ContextModel,
    EdgePrior,
    EnergyTerm,
    NearestMode,
    ShapeConfig,
    ShapeModel,
)
from torchmpam.priors.appearance.modes import ProfileModes
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.registration.reference import align_surface
from torchmpam.segmentation.confidence import Signs, Status
from torchmpam.segmentation.fitting import SegmentationConfig
from torchmpam.segmentation.segmenter import Segmenter

FORMAT_VERSION = 1

# An organ is truncated if more than this share of its vertices is outside the scan.
_TRUNCATED = 0.02
_APPEARANCE_PRIORS = {"tuned": MPAM, "mpam": NearestMode, "pcap": NearestMode, "edges": EdgePrior}


@dataclass(frozen=True)
class Segmentation:
    """What an atlas found in a scan."""

    surface: Any
    """Closed, and in correspondence with every other from this atlas. It is a ``Meshes`` if the start was one, and
    ``None`` if the organ was not found."""
    mask: Volume
    """Boolean, on the scan's grid."""
    confidence: float
    """From 0 to 1."""
    status: Status
    truncated: bool = False
    """Whether the organ reaches out of the scan, where the shape prior alone completes the surface."""
    uncertainty: Tensor | None = None
    """``(V,)`` how far the boundary may be from each vertex, in mm."""

    @classmethod
    def nothing(cls, scan: Volume, confidence: float) -> Segmentation:
        """The result for a scan in which the organ was not found."""
        return cls(None, scan.with_data(torch.zeros_like(scan.channels[0], dtype=torch.bool)), confidence, "not_found")

    @property
    def volume_ml(self) -> float:
        """The mask's volume."""
        return self.mask.millilitres()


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
    signs: Signs = field(default_factory=lambda: Signs(1.0, 1.0))
    """The training scans' own, against which confidence is measured."""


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

    @torch.no_grad()
    def segment(
        self, volume: Volume, start: AnyMesh | Volume | None = None, terms: Sequence[EnergyTerm] = ()
    ) -> Segmentation:
        """Find the organ in a scan, on the atlas's device.

        Args:
            volume: The scan, in its own units.
            start: Skips the search for the organ: a mesh of any topology to begin from, or a rough mask, to which the
                mean shape is aligned. With a start, the status is never ``not_found``.
            terms: Energy terms to minimise beside the priors'.
        """
        if not isinstance(volume, Volume):
            raise InputError(f"a scan must be a Volume, as from read_volume, got {type(volume).__name__}")
        scan = self.appearance_prior.scan(volume)
        volume = scan.volume
        scan.check_finite()
        if start is None and scan.lacks_hounsfield_units():
            return Segmentation.nothing(volume, confidence=0.0)
        with torch.autocast(volume.data.device.type, enabled=False):
            segmenter = Segmenter(
                scan, self.shape_prior, self.appearance_prior, self.context, terms, self.config, self.summary.signs
            )
            surface, signs, uncertainty = segmenter.fit(None if start is None else self._starting_surface(start))
        signs = signs.over(self.summary.signs)
        confidence, status = signs.confidence, signs.status
        if status == "not_found" and start is None:
            return Segmentation.nothing(volume, confidence)
        mask = surface_to_mask(surface, volume)
        truncated = bool((~volume.contains(surface.vertices)).float().mean() > _TRUNCATED)
        mesh = surface if start is None or isinstance(start, Volume) else batched_like([surface], start)
        return Segmentation(mesh, mask, confidence, "ok" if status == "ok" else "doubtful", truncated, uncertainty)

    def _starting_surface(self, start: AnyMesh | Volume) -> Surface:
        reference = self.shape_prior.reference
        if isinstance(start, Volume):
            return align_surface(reference, mask_to_surface(start, 1000).to(reference.vertices))
        surface = single(start).to(reference.vertices)
        if not (surface.vertices.isfinite().all() and surface.radius() > self.shape_prior.radius / 10):
            raise InputError(f"a start must be a mesh of the organ's size in mm, got a volume of {surface.volume():g}")
        return single(self.shape_prior.project(surface))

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
        if description["version"] > FORMAT_VERSION:
            raise InputError(f"has format {description['version']}, newer than {FORMAT_VERSION}; upgrade torchmpam")
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError("has values that are not finite; train it again")
        stored = msgspec.convert(description, _Description)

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
