"""The intensity normalisation that an atlas stores, and scans prepared with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.resampling import downsample
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume
from torchmpam.priors import units

_PROBES = 48  # A scan's own statistics come from a lattice of this many points along each axis.


@dataclass(frozen=True)
class Normalisation:
    """Clips intensities to a window for each channel, and maps the window to [-2, 2].

    The window holds the organ's intensities and a wide range on either side, but nothing that the training scans did
    not have. So an atlas from clipped CT sees a full-range scan just as it saw its own.

    Args:
        by_scan: Whether each scan is first standardised by its own foreground, as MR needs. CT keeps its units.
        low: The window's lower end, for each channel.
        high: Its upper end.
        never_ct: Whether no training scan had values like CT's, so that one which has is of another modality.
    """

    by_scan: bool
    low: tuple[float, ...]
    high: tuple[float, ...]
    never_ct: bool = False

    @classmethod
    def of_case(cls, volume: Volume, surface: Surface, by_scan: bool) -> Normalisation:
        """The window for one labelled scan."""
        values = _probe(volume)
        organ = volume.with_data(volume.channels).sample(interior_points(surface), "nearest").nanmedian(0).values
        centre, spread = _foreground(values) if by_scan else (0.0, 1.0)
        # Soft tissue and fat lie within 250 HU of any soft organ.
        values, organ, reach = (values - centre) / spread, (organ - centre) / spread, 3.0 if by_scan else 250.0
        low = values.nanquantile(0.001, dim=0).maximum(organ - reach)
        high = values.nanquantile(0.999, dim=0).maximum(organ).minimum(organ + reach)
        if not (high > low).any() or (high - low).isnan().any():
            raise InputError("the image is constant, or has no finite values in the organ")
        high = high.where(high > low, low + reach)  # A network's features may have a dead channel.
        return cls(
            by_scan, tuple(low.tolist()), tuple(high.tolist()), by_scan and not units.looks_like_ct(values_of(volume))
        )

    @classmethod
    def pooled(cls, windows: Sequence[Normalisation]) -> Normalisation:
        """The window that holds those of several cases."""
        lows, highs = torch.tensor([(window.low, window.high) for window in windows]).unbind(1)
        never_ct = all(window.never_ct for window in windows)
        return cls(windows[0].by_scan, tuple(lows.amin(0).tolist()), tuple(highs.amax(0).tolist()), never_ct)


class Scan:
    """A volume as the priors see it: normalised, at whichever resolutions they ask for."""

    def __init__(self, volume: Volume, normalisation: Normalisation, dtype: torch.dtype = torch.float32) -> None:
        if len(volume.channels) != len(normalisation.low):
            raise InputError(f"the atlas needs {len(normalisation.low)} channel(s), got {len(volume.channels)}")
        self.volume, self.normalisation, self.dtype = volume, normalisation, dtype

    def check_finite(self) -> None:
        """Scattered voxels that are not finite are filled in, but a scan of nothing else is refused."""
        if not any(plane.isfinite().any() for plane in self.volume.data.unbind(-1)):
            raise InputError("the scan has no finite voxel; export it again")

    def check_units(self) -> None:
        """Refuse CT that is not in HU, if the atlas's scans were."""
        if self._expects_hounsfield and (how := units.other_units(values_of(self.volume))):
            raise InputError(f"the scan is not in HU, as the atlas needs: it seems to be {how}; give the original")

    def other_modality(self) -> str | None:
        """Why this seems to be CT where MR is expected, or the reverse: only CT has fat and air far below zero."""
        if self.normalisation.never_ct and units.has_hounsfield_fat(values_of(self.volume)):
            return "the scan is CT, and the atlas is not"
        if self._expects_hounsfield and not (values_of(self.volume) < 0).any():
            return "the atlas is of CT, but the scan has no negative value: it is MR, or is not in HU"
        return None

    def is_standardised(self) -> bool:
        """Whether CT is expected, but the values are as small as a network's inputs are made."""
        return not self.normalisation.by_scan and units.is_standardised(values_of(self.volume))

    @property
    def _expects_hounsfield(self) -> bool:
        return not self.normalisation.by_scan and self.normalisation.low[0] < units.FAT

    def pyramid(self, spacings: Sequence[float], around: Tensor | None = None, margin: float = 0.0) -> list[Volume]:
        """``(C, X, Y, Z)`` levels at rising spacings in mm, of the whole scan or of a margin around some points."""
        volume = self.volume if around is None else self.volume.around(around, margin)
        levels = [downsample(volume.with_data(volume.channels), spacings[0], self._normalise)]
        for spacing in spacings[1:]:
            levels.append(downsample(levels[-1], spacing, torch.as_tensor))
        return levels

    @cached_property
    def _window(self) -> Tensor:
        """``(2, C, 1, 1, 1)`` in the scan's own units."""
        window = torch.tensor([self.normalisation.low, self.normalisation.high], device=self.volume.data.device)
        if self.normalisation.by_scan:
            centre, spread = _foreground(_probe(self.volume))
            window = centre + spread * window
        return window.to(self.dtype)[..., None, None, None]

    def _normalise(self, voxels: Tensor) -> Tensor:
        low, high = self._window
        values = voxels.to(self.dtype, copy=True).sub_((low + high) / 2).mul_(4 / (high - low)).clamp_(-2, 2)
        return values.nan_to_num_(0.0) if voxels.is_floating_point() else values


def interior_points(surface: Surface, count: int = 400) -> Tensor:
    """About ``count`` points a little way under each surface, where the organ's own intensity is read."""
    every = max(1, surface.vertices.shape[-2] // count)
    return (surface.vertices - surface.normals() * surface.radius()[..., None, None] / 5)[..., ::every, :]


def values_of(volume: Volume) -> Tensor:
    """``(N,)`` a sample of the first channel's values."""
    return _probe(volume)[:, 0].detach()


def _probe(volume: Volume) -> Tensor:
    """``(N, C)`` values on a lattice that is the same for any order and direction of the axes; NaN if not finite."""
    values = volume.channels
    lines = []
    for size in volume.shape:
        half = torch.linspace(0, (size - 1) // 2, min(_PROBES, size + 1) // 2, device=values.device).long()
        lines.append(torch.cat([half, size - 1 - half]))
    values = values[:, lines[0][:, None, None], lines[1][:, None], lines[2]].flatten(1).mT
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    return values.where(values.isfinite(), torch.nan)


def _foreground(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of ``(N, C)`` values, without the air and the brightest spots."""
    darkest, brightest = values.nanquantile(values.new_tensor([0.001, 0.995]), dim=0)
    is_tissue = values >= darkest.lerp(brightest, 0.1)
    weights, values = is_tissue.to(values.dtype) / is_tissue.sum(0), values.nan_to_num(0.0).minimum(brightest)
    centre = (weights * values).sum(0)
    return centre, (weights.sqrt() * (values - centre)).norm(dim=0).maximum(1e-6 * centre.abs() + 1e-30)
