"""A small network that tells, from what surrounds a point, where the point lies in or near the organ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchmpam.geometry.volume import Field
from torchmpam.settings import Settings

NEAR = 2.0
"""Points within this many organ radii of the organ's centre learn to say where they are."""

# Added to the variance of a level's readings, so that the noise in even tissue is not taken for structure.
_FLAT = 0.1
# Of a level's probes, in its voxels. What lies further off differs too much between patients to learn from a few.
_SPREAD = 1.6


@dataclass(frozen=True)
class ContextConfig(Settings):
    """The context network.

    Args:
        cell: The resolution of its finest level, in organ radii; never less than a voxel.
        levels: How many levels it reads, each twice as coarse and as wide as the last.
        probes: How many places it reads on each level.
        hidden: The width of its hidden layers.
        standardised: Whether it sees each level's pattern alone, without its brightness and contrast. Those differ
            between lean and fat patients far more than a few scans can show.
    """

    cell: float = 0.08
    levels: int = 3
    probes: int = 64
    hidden: int = 192
    standardised: bool = True

    def spacings(self, radius: float, voxel: float) -> tuple[float, ...]:
        """The mm between voxels at each level, finest first."""
        return tuple(max(self.cell * radius, voxel) * 2**level for level in range(self.levels))


class Whereabouts(NamedTuple):
    """What the network says of ``(...,)`` points."""

    position: Tensor
    """``(..., 3)`` in the reference's frame, in organ radii."""
    log_error: Tensor
    """``(...,)`` log of the mean error that it expects in each coordinate."""
    near: Tensor
    """``(...,)`` log odds of being near the organ."""
    inside: Tensor
    """``(...,)`` log odds of being inside it."""


class ContextModel(nn.Module):
    """Reads a fixed constellation of places around a point. Its answers vote for the organ's pose.

    Args:
        config: The settings.
        spacings: The mm between voxels at each level, finest first.
        channels: How many channels a scan has.
    """

    constellation: Tensor

    def __init__(self, config: ContextConfig, spacings: Sequence[float], channels: int) -> None:
        super().__init__()
        self.config, self.spacings = config, tuple(spacings)
        uniform = torch.quasirandom.SobolEngine(3).draw(config.levels * config.probes + 1)[1:]
        normal = torch.special.ndtri(uniform).view(config.levels, config.probes, 3)
        self.register_buffer("constellation", _SPREAD * normal * torch.tensor(self.spacings)[:, None, None])
        self.network = nn.Sequential(
            nn.Linear(config.levels * config.probes * channels, config.hidden),
            nn.SiLU(),
            nn.Linear(config.hidden, config.hidden),
            nn.SiLU(),
            nn.Linear(config.hidden, config.hidden),
            nn.SiLU(),
            nn.Linear(config.hidden, 6),
        )

    def forward(self, readings: Tensor) -> Whereabouts:
        """Interpret ``(..., levels * probes, C)`` intensities."""
        if self.config.standardised:
            levels = readings.unflatten(-2, (self.config.levels, -1)).mT
            readings = nn.functional.layer_norm(levels, levels.shape[-1:], eps=_FLAT).mT.flatten(-3, -2)
        output = self.network(readings.flatten(-2))
        return Whereabouts(output[..., :3], *output[..., 3:].unbind(-1))

    def survey(self, levels: Sequence[Field], points: Tensor, warp: Tensor | None = None) -> Whereabouts:
        """Where ``(..., N, 3)`` points are, given their scan's pyramid at :attr:`spacings`.

        Args:
            levels: The pyramid.
            points: In RAS mm.
            warp: ``(..., 3, 3)`` turns and stretches the constellation, for a patient who is not upright or typical.
        """
        constellation = self.constellation
        if warp is not None:
            constellation = torch.einsum("...ij,lpj->l...pi", warp, constellation)[..., None, :, :]
        answers = []
        for part in points.split(2048 if points.is_cpu else 2**16, -2):
            places = zip(levels, constellation, strict=True)
            answers.append(
                self(torch.cat([level.sample(part[..., None, :] + offsets) for level, offsets in places], -2))
            )
        return Whereabouts(*(torch.cat(parts, points.ndim - 2) for parts in zip(*answers, strict=True)))
