"""The region term: inside a surface, the context network should believe in its structure."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.profiles import sample_profiles
from torchmpam.geometry.volume import Field, Volume
from torchmpam.priors.appearance.evidence import Evidence
from torchmpam.settings import Settings


@dataclass(frozen=True)
class RegionConfig(Settings):
    """The region term.

    Args:
        weight: What the context network's log odds count, for each cell along a ray. With none, the MPAM is alone.
        profiles: The power of the MPAM's probabilities beside them. With none, the region is alone.
        doubt: Added to each of those probabilities, so that the region can overrule an MPAM that is sure.
        surest: The log odds are cut to this size.
        cell: The resolution at which the network is asked, in a structure's radii; never finer than its own.
        points: The most points at which it is asked for one structure, after a first look at the whole anatomy.
        settled: It is not asked again where that look gave log odds beyond this.
        first_points: Those of that first look, times the root of the number of structures.
        guidance: The power of the arrangement's prior on the network's odds. It tells apart structures that look alike.
        guidance_width: How far that prior reaches beyond a structure's expected place, in its radii.
        lift: Added to the log odds, times the share of the belief that is unsure. In a new patient the network misses
            far more than it invents.
        least_volume: They are lifted further until they hold this share of the structure's expected volume, so that
            one that the network is unsure of does not shrink to nothing.
        most_lift: But by no more than this.
    """

    weight: float = 0.12
    profiles: float = 1.0
    doubt: float = 0.003
    surest: float = 4.0
    cell: float = 0.07
    points: int = 7000
    settled: float = 6.0
    first_points: int = 20_000
    guidance: float = 0.5
    guidance_width: float = 0.35
    lift: float = 6.0
    least_volume: float = 0.9
    most_lift: float = 2.0

    may_be_zero = ("weight", "profiles", "guidance", "lift", "most_lift")


@dataclass(frozen=True)
class Region:
    """A boundary at an offset is as likely as its profile, times the odds that all before it is inside.

    Args:
        odds: The structure's log odds.
        lift: ``(...,)`` added to those.
        cell: Their resolution in mm.
        config: The settings.
    """

    odds: Field
    lift: Tensor
    cell: float
    config: RegionConfig

    def weighed(self, evidence: Evidence) -> Evidence:
        """The appearance prior's evidence, with the region's."""
        config, between = self.config, (evidence.offsets[1:] - 0.5) * evidence.step
        odds = sample_profiles(self.odds, evidence.origins, evidence.normals, between)
        odds = config.surest * ((odds + self.lift[..., None, None]) / config.surest).tanh()
        enclosed: Tensor = F.pad(odds.cumsum(-1), (1, 0)) * (config.weight * evidence.step / self.cell)
        scores = config.profiles * (evidence.probabilities + config.doubt).log() + enclosed
        return evidence._replace(probabilities=scores.log_softmax(-1).clamp_min(-30).exp())


def lift(odds: Volume, expected: Tensor, config: RegionConfig) -> Tensor:
    """What to add to a structure's log odds, given the mm³ of it that are ``expected`` in the scan."""
    values = odds.data.flatten()
    count = min(max(int(config.least_volume * expected.detach() / odds.voxel_volume) + 1, 1), len(values))
    believed = values.sigmoid()
    unsure = 1 - believed.square().sum() / believed.sum()
    return config.lift * unsure + (-values.topk(count, sorted=False).values.min()).clamp(0, config.most_lift)
