"""The phases of tuning: the labelled cases alone, and then a round for each look at unlabelled scans."""

import math
from dataclasses import dataclass

from torchmpam.training.config import UnlabelledConfig

_WARM_UP = 0.05


@dataclass(frozen=True)
class Schedule:
    """Each phase warms up, and then cools along a cosine, so that the atlas is at its best when it looks again."""

    first: int
    """The steps of the first phase."""
    config: UnlabelledConfig

    @property
    def steps(self) -> int:
        return self.first + self.config.rounds * self._round

    def phase(self, step: int) -> int:
        """0 for the first."""
        return min(max(0, (step - self.first) // self._round + 1), self.config.rounds)

    def rate(self, step: int) -> float:
        """As a share of the peak."""
        phase = self.phase(step)
        done, steps = ((step - self.first) % self._round, self._round) if phase else (step, self.first)
        shape = min((done + 1) / (_WARM_UP * steps), (1 + math.cos(math.pi * done / steps)) / 2)
        return shape * (self.config.rate if phase else 1)

    @property
    def _round(self) -> int:
        return math.ceil(self.config.steps * self.first)
