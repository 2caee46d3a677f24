"""One network for a whole anatomy: from what surrounds a point, it tells the structure there, and where that is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchmpam.geometry.precision import recomputed
from torchmpam.geometry.pyramid import Pyramid
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.priors.intensity import Normalisation, Scan
from torchmpam.settings import Settings

NEAR = 2.0
"""Points within this many of the anatomy's radii of its centre learn to say where they are."""

# Added to the variance of a level's readings, so that the noise in even tissue is not taken for structure.
_FLAT = 0.1
_CPU_POINTS, _GPU_POINTS = 512, 2**15  # At a time: what fits a CPU's cache, or fills a GPU.


@dataclass(frozen=True)
class ContextConfig(Settings):
    """The context network.

    Args:
        cell: The resolution of its finest level, in radii of the median structure; never less than a voxel.
        levels: How many levels it reads, each twice as coarse and as wide as the last.
        probes: How many places it reads on each level.
        spread: Their standard deviation, in that level's voxels.
        hidden: The width of its hidden layers.
        standardised: Whether it sees each level's pattern apart from its brightness and contrast. Those differ
            between lean and fat patients far more than a few scans can show.
        likeness: Whether it also sees those two, and how like the point's own tissue each place is.
    """

    cell: float = 0.045
    levels: int = 6
    probes: int = 64
    spread: float = 1.8
    hidden: int = 256
    standardised: bool = True
    likeness: bool = True

    def spacings(self, radius: float, voxel: float) -> tuple[float, ...]:
        """The mm between voxels at each level, finest first."""
        return tuple(max(self.cell * radius, voxel) * 2**level for level in range(self.levels))


@dataclass(frozen=True)
class Reading:
    """How a context network reads a scan."""

    config: ContextConfig
    normalisation: Normalisation
    spacings: tuple[float, ...]
    """The mm between voxels at each level, finest first."""


class Whereabouts(NamedTuple):
    """What the network says of ``(...,)`` points."""

    position: Tensor
    """``(..., 3)`` in the anatomy's frame, in its radii."""
    log_error: Tensor
    """``(...,)`` log of the mean error that it expects in each coordinate."""
    near: Tensor
    """``(...,)`` log odds of being near the anatomy, with the probes turned as that is."""
    inside: Tensor
    """``(..., S)`` log odds of being inside each structure, against being in none."""


class ContextModel(nn.Module):
    """Reads a fixed constellation of places around a point.

    Args:
        reading: How it reads a scan.
        structures: How many it tells apart.
    """

    constellation: Tensor
    """``(L, P, 3)`` offsets in mm. The first on each level is the point itself."""

    def __init__(self, reading: Reading, structures: int = 1) -> None:
        super().__init__()
        self.reading, self.structures, config = reading, structures, reading.config
        uniform = torch.quasirandom.SobolEngine(3).draw(config.levels * config.probes + 1)[1:]
        normal = torch.special.ndtri(uniform).view(config.levels, config.probes, 3).index_fill(1, torch.tensor(0), 0)
        self.register_buffer("constellation", config.spread * normal * torch.tensor(reading.spacings)[:, None, None])
        features = 2 * config.probes + 2 if config.likeness else config.probes
        widths = [config.levels * features * self.channels, *[config.hidden] * 3]
        hidden = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.SiLU())]
        self.network = nn.Sequential(*hidden, nn.Linear(config.hidden, 5 + structures))

    @property
    def channels(self) -> int:
        return len(self.reading.normalisation.low)

    def scan(self, volume: Volume) -> Scan:
        """A volume as the network sees it, on its device."""
        return Scan(volume.to(self.constellation.device), self.reading.normalisation, self.constellation.dtype)

    def pyramid(self, scan: Scan) -> Pyramid:
        return Pyramid.of(scan.pyramid(self.reading.spacings))

    def forward(self, readings: Tensor) -> Whereabouts:
        """Interpret ``(N, L, P, C)`` intensities."""
        config, values = self.reading.config, readings.mT
        centred = values - (mean := values.mean(-1, keepdim=True))
        variance = centred.norm(dim=-1, keepdim=True).square() / config.probes + _FLAT
        features: Sequence[Tensor] = [centred * variance.rsqrt() if config.standardised else values]
        if config.likeness:
            # The finest level is too noisy to say what the point's own tissue is.
            differences = values - values[:, min(1, config.levels - 1), None, :, :1]
            likeness = values.new_full((), 0.5).addcmul(differences, differences, value=4).reciprocal_() - 1
            features = [*features, likeness, mean, variance.log()]
        with torch.autocast(values.device.type, torch.bfloat16, _has_bfloat16(values)):
            hidden = self.network[:-1](torch.cat(list(features), -1).mT.flatten(1))
        output = self.network[-1](hidden.to(values.dtype))
        return Whereabouts(output[:, :3], output[:, 3], output[:, 4], output[:, 5:])

    def places(self, pyramid: Pyramid, points: Tensor, warps: Tensor) -> Tensor:
        """``(3, N, L, P)`` where in a pyramid ``(N, 3)`` points read, given ``(N, 3, 3)`` warps of their probes."""
        linear = (pyramid.to_places[:3, :3] @ warps).transpose(0, 1)
        offsets = nn.functional.pad(self.constellation.flatten(0, 1), (0, 1), value=1.0)
        maps = torch.cat([linear, pyramid.places(points)[..., None]], -1)
        return (maps @ offsets.mT).unflatten(-1, self.constellation.shape[:2])

    def read(self, pyramid: Pyramid, points: Tensor, warps: Tensor) -> Tensor:
        """``(N, L, P, C)`` the intensities at those :meth:`places`."""
        return pyramid.read(pyramid.indices(self.places(pyramid, points, warps)))

    def survey(self, pyramid: Pyramid, points: Tensor, warp: Tensor | None = None) -> Whereabouts:
        """What and where ``(..., 3)`` points are; differentiable in the voxels.

        Args:
            pyramid: Their scan's.
            points: In RAS mm.
            warp: ``(..., 3, 3)`` turns and stretches the constellation, for a patient who is not upright or typical.
        """
        warp = torch.eye(3, dtype=points.dtype, device=points.device) if warp is None else warp
        return self._asked(partial(self.read, pyramid), points, warp.expand(*points.shape, 3))

    def survey_voxels(self, pyramid: Pyramid, points: Tensor, warp: Tensor) -> Whereabouts:
        """A faster :meth:`survey` of centres of the pyramid's finest voxels, all with one ``(3, 3)`` warp."""
        offsets = (self.constellation @ (pyramid.to_places[:3, :3] @ warp).mT).movedim(-1, 0)
        voxels, indexer = transform_points(pyramid.to_places, points).round().long(), pyramid.indexer(offsets)
        return self._asked(lambda some: pyramid.read(indexer(some)), voxels)

    def _asked(self, read: Callable[..., Tensor], points: Tensor, *more: Tensor) -> Whereabouts:
        """Interpret what is read at some of ``(..., 3)`` points at a time, given as many rows of ``more``."""
        shape, count = points.shape[:-1], _CPU_POINTS if points.is_cpu else _GPU_POINTS
        parts = (each.reshape(-1, *each.shape[len(shape) :]).split(count) for each in (points, *more))
        answers = (recomputed(lambda *rows: tuple(self(read(*rows))), *part) for part in zip(*parts, strict=True))
        return Whereabouts(*(torch.cat(each).unflatten(0, shape) for each in zip(*answers, strict=True)))


def _has_bfloat16(like: Tensor) -> bool:
    """The hidden layers need few digits, and are several times faster with them where the hardware has the type."""
    if like.dtype != torch.float32:
        return False
    if like.is_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return like.is_cpu and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
