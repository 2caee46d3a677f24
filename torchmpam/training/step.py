"""What one step of tuning learns from. It follows from the step's number and the rank alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from torchmpam.atlas import Atlas
from torchmpam.training.augmentation import AugmentationConfig
from torchmpam.training.cases import ContextCase, TuningCase, having
from torchmpam.training.config import AtlasConfig
from torchmpam.training.draws import Draws
from torchmpam.training.gradients import Part
from torchmpam.training.objectives import boundary_losses, context_loss


@dataclass(frozen=True)
class Step:
    """It tunes the context network, and the appearance prior of the structure whose turn it is."""

    atlas: Atlas
    config: AtlasConfig
    cases: Sequence[TuningCase]
    unlabelled: Sequence[ContextCase]
    number: int
    rank: int
    ranks: int

    def parts(self) -> list[Part]:
        return [part for part in (self._context(), self._boundary()) if part.parameters]

    def resting(self) -> list[Tensor]:
        """The parameters of the structures whose turn it is not."""
        others = (each.appearance_prior for index, each in enumerate(self.atlas.structures) if index != self._turn)
        return [parameter for prior in others for parameter in prior.parameters()]

    @property
    def _turn(self) -> int:
        return self.number % len(self.atlas.structures)

    def _context(self) -> Part:
        tuning, rounds, context = self.config.tuning, self.config.unlabelled, self.atlas.context
        # A few unlabelled cases count for no more than as many labelled ones.
        fair = round(tuning.cases * len(self.unlabelled) / (len(self.unlabelled) + len(self.cases)))
        others = self._in_turn(self.unlabelled, min(rounds.cases, tuning.cases - 1, fair), self.number)
        cases = [case.context for case in self._in_turn(self.cases, tuning.cases - len(others), self.number)] + others
        changes = self._augmentation(len(self.cases)).milder(rounds.severity ** (len(others) / rounds.cases))

        draws = self._draws("context")
        return Part(["context"], context, lambda: context_loss(context, cases, tuning.points, changes, draws)[None])

    def _boundary(self) -> Part:
        tuning, sweep = self.config.tuning, self.number // len(self.atlas.structures)
        prior, own = self.atlas.structures[self._turn].appearance_prior, having(self.cases, self._turn)
        cases = self._in_turn(own, tuning.cases, sweep)
        losses = partial(
            boundary_losses, prior, cases, tuning.rays, self._augmentation(len(own)), self._draws("boundary")
        )
        return Part([f"boundary_{scale}" for scale in range(len(prior.sampling.steps))], prior, losses)

    def _augmentation(self, cases: int) -> AugmentationConfig:
        return self.config.tuning.augmentation.suited(cases, not self.atlas.context.reading.normalisation.by_scan)

    def _draws(self, purpose: str) -> Draws:
        device = self.atlas.context.constellation.device
        return Draws(f"{self.config.seed} {self.number} {self.rank} {purpose}", device)

    def _in_turn[Item](self, items: Sequence[Item], count: int, turn: int) -> list[Item]:
        return [items[((turn * self.ranks + self.rank) * count + k) % len(items)] for k in range(count)]
