"""Moving all the structures at once to where the context network believes them to be."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.resampling import blurred
from torchmpam.geometry.transforms import homogeneous, transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.priors import Arrangement
from torchmpam.settings import Settings

_MOMENTUM, _MEMORY = 0.7, 0.95


@dataclass(frozen=True)
class PlacementConfig(Settings):
    """The first minimisation, of the arrangement and region terms over the bodies' poses.

    Args:
        weight: The energy of a body that has nothing in common with the network's belief in it.
        votes: What the log of a pose's votes takes off each body's energy.
        unseen: The overlap that a body is credited with outside the scan.
        widths: The beliefs' blur in each round, in each structure's radii.
        steps: Optimiser steps in a round; none leaves the structures in their mean arrangement.
        rate: The first steps' length, in standard deviations.
        shifts: Further hypotheses begin this many neighbours away, each way along each of the anatomy's axes.
        sizes: And others at these sizes.
        naming: In a row of like structures, the share of a body's belief that must be in its own name.
        counting: What each unit of such a body's mean log odds of being in the row takes off the energy.
    """

    weight: float = 40.0
    votes: float = 3.0
    unseen: float = 0.3
    widths: tuple[float, ...] = (0.4, 0.2)
    steps: int = 20
    rate: float = 0.25
    shifts: tuple[float, ...] = (1.0,)
    sizes: tuple[float, ...] = (0.8, 1.25)
    naming: float = 0.2
    counting: float = 20.0

    may_be_zero = ("votes", "unseen", "steps", "shifts", "sizes", "naming")


class Placement(NamedTuple):
    """Where each of H hypotheses ends."""

    maps: Tensor
    """``(H, B, 4, 4)`` of each body, from the anatomy's frame to the scan."""
    energies: Tensor


def place(
    arrangement: Arrangement,
    probabilities: Volume,
    poses: Tensor,
    config: PlacementConfig,
    hidden: Tensor | float = 1.0,
) -> Placement:
    """From ``(H, 4, 4)`` :func:`hypotheses` of the anatomy's pose, and each structure's probabilities.

    They are minimised as one batch. ``(B,)`` ``hidden`` is how much of each body may be outside the scan.
    """
    coefficients, mean, square = poses.new_zeros(3, len(poses), arrangement.n_coefficients)
    for done, width in enumerate(config.widths):
        beliefs = by_body(arrangement, probabilities, width)
        for step in range(done * config.steps + 1, (done + 1) * config.steps + 1):
            with torch.enable_grad():
                variable = coefficients.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(
                    energy(arrangement, beliefs, variable, poses, config, hidden).sum(), variable
                )
            # Adam's step. The first use of torch.optim imports its compiler, which takes as long as a whole scan.
            mean, square = gradient.lerp(mean, _MOMENTUM), gradient.square().lerp(square, _MEMORY)
            rate = config.rate * (1 - (step - 1) / (config.steps * len(config.widths))) / (1 - _MOMENTUM**step)
            coefficients = coefficients - rate * mean / ((square / (1 - _MEMORY**step)).sqrt() + 1e-8)
    return Placement(
        arrangement(coefficients, poses), energy(arrangement, beliefs, coefficients, poses, config, hidden)
    )


def by_body(arrangement: Arrangement, probabilities: Volume, width: float) -> Volume:
    """A channel for each body: its structure's, blurred by ``width`` of that one's radii."""
    return probabilities.with_data(blurred(probabilities, width * arrangement.sizes).data[arrangement.owners])


def energy(
    arrangement: Arrangement,
    beliefs: Volume,
    coefficients: Tensor,
    poses: Tensor,
    config: PlacementConfig,
    hidden: Tensor | float = 1.0,
) -> Tensor:
    """``(H,)`` the prior's energy, plus ``weight`` times 1 - Dice of each body with its channel of the beliefs."""
    points = transform_points(arrangement(coefficients, poses)[:, :, None], arrangement.points)
    seen = beliefs.contains(points.detach()).to(points.dtype)
    believed = (beliefs.sample_each(points.transpose(0, 1)).transpose(0, 1) * seen).mean(-1)
    inside, shell = (believed * arrangement.volumes / arrangement.volumes[:, :1]).unbind(-1)
    unseen = 1 - seen[:, :, 0].mean(-1)
    overlaps = 2 * (inside + config.unseen * hidden * unseen) / (1 + inside + shell + unseen)
    # The anatomy's own place costs nothing.
    prior = coefficients.square().sum(-1) - coefficients[:, 9:12].square().sum(-1)
    return prior / 2 + config.weight * (1 - overlaps).sum(-1)


def hypotheses(arrangement: Arrangement, config: PlacementConfig) -> Tensor:
    """``(H, 4, 4)`` in the anatomy's frame, from the identity on."""
    centres, points = arrangement.centres.cpu(), arrangement.points[:, 0].flatten(0, 1).cpu()
    distances = torch.cdist(centres, centres).fill_diagonal_(torch.inf).amin(1)
    step = float(distances.median()) if len(centres) > 1 else arrangement.radius
    axes, identity = torch.linalg.eigh(points.mT.cov()).eigenvectors.mT, torch.eye(3).to(centres)
    shifts = [sign * count * step * axis for count in config.shifts for axis in axes for sign in (1, -1)]
    resized = [homogeneous(size * identity, 0 * axes[0]) for size in (1, *config.sizes)]
    return torch.stack([*resized, *(homogeneous(identity, shift) for shift in shifts)]).to(arrangement.poses)
