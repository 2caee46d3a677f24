"""How far to trust a fitted surface."""

import math
from typing import Literal, NamedTuple

type Status = Literal["ok", "doubtful", "not_found"]

# Patients with the organ, and look-alikes without it, come close to these limits; see docs/evaluation.md.
_OK_STRENGTH, _OK_CONTEXT, _OK_PATCH = 0.78, 0.6, 0.5
_CONFIDENCE_WIDTH, _LEAST_PRESENCE = 0.06, 0.5


class Verdict(NamedTuple):
    """A fit's :class:`Signs` and the plausibility of its shape, as shares of what its atlas expects of a new scan."""

    boundary: float
    context: float
    patch: float
    shape: float
    """Part of an organ can have a clean edge all round, and familiar surroundings, but not the organ's proportions."""

    @property
    def merit(self) -> float:
        """For choosing among fits in one scan. Once the context agrees as expected, the boundary alone decides."""
        return self.boundary * min(self.context, 1) ** 0.5

    @property
    def is_in_place(self) -> bool:
        """Whether the surroundings are familiar all round, so that only the outline can be wrong."""
        return self.context >= _OK_CONTEXT and self.patch >= _OK_PATCH

    @property
    def strength(self) -> float:
        """The weakest sign, on the boundary's scale."""
        return min(self.boundary, self.shape, _OK_STRENGTH * min(self.context / _OK_CONTEXT, self.patch / _OK_PATCH))

    @property
    def confidence(self) -> float:
        """From 0 to 1; above a half is ``ok``."""
        return 1 / (1 + math.exp((_OK_STRENGTH - self.strength) / _CONFIDENCE_WIDTH))

    @property
    def status(self) -> Status:
        """Whether the organ is there is mostly for the context to say: a bone has a clear boundary too."""
        if self.strength >= _OK_STRENGTH:
            return "ok"
        return "doubtful" if self.context * self.boundary**0.25 >= _LEAST_PRESENCE else "not_found"
