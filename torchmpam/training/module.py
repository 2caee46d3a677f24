"""The Lightning module: it builds an atlas when fitting starts, and then tunes it."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import msgspec
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.precision import full_precision
from torchmpam.io import Case
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.migrations import update_checkpoint
from torchmpam.metrics import dice
from torchmpam.priors.appearance.prior import View
from torchmpam.progress import ForEach, in_threads, silently
from torchmpam.segmentation.verdict import boundary_sign
from torchmpam.training.building import Builder, Layout
from torchmpam.training.cache import Cache
from torchmpam.training.cases import CaseMaker, ContextCase, TuningCase, having
from torchmpam.training.config import AtlasConfig
from torchmpam.training.data import ScanDataModule
from torchmpam.training.gradients import run_parts
from torchmpam.training.schedule import Schedule
from torchmpam.training.step import Step
from torchmpam.training.unlabelled import Sighting, as_case, scans_of_round, sighting

logger = logging.getLogger(__name__)

_GRADIENT_LIMIT = 5.0
_CALIBRATION_RAYS = 200
_OTHER_DATA = "the checkpoint is of other scans or labels; give those, or train without resuming"


def check_precision(trainer: Trainer) -> None:
    """Mixed precision is suspended where it would do harm, but the other settings would convert the atlas itself."""
    if trainer.strategy.root_device.type == "mps":
        raise InputError("Apple's MPS has no float64, which an atlas needs; set the trainer's accelerator to cpu")
    if str(trainer.precision) not in ("32-true", "16-mixed", "bf16-mixed"):
        raise InputError(
            f"trainer.precision cannot be {trainer.precision}, as tuning is always in float32; leave it out"
        )


class AtlasModule(LightningModule):
    """Fit it with a :class:`ScanDataModule`; the result is :attr:`atlas`.

    Args:
        config: The settings.
        cache: A folder in which per-case work is kept for later trainings.
        for_each: How to go through the cases, such as with a progress bar.
    """

    atlas: Atlas
    registered: Tensor
    """That of the :class:`Layout`."""

    def __init__(
        self, config: AtlasConfig | None = None, cache: AnyPath | None = None, for_each: ForEach = silently
    ) -> None:
        super().__init__()
        self.config, self.cache, self.for_each = config or AtlasConfig(), Path(cache) if cache else None, for_each
        self.cases: list[TuningCase] = []
        self.rounds, self.phase = 0, 0
        """How many rounds of unlabelled scans there are, and which one's are at hand."""
        self.sightings: list[Sighting] = []
        self.unlabelled_cases: list[ContextCase] = []
        self.taught_by: set[str] = set()
        self._validated_step = -1
        self._resting: list[Tensor] = []
        self.turns, self.labels = torch.eye(3)[None], [0]
        self.fingerprints: list[float] | None = None
        self.data_fingerprint: str | None = None
        self.stored_steps = 0
        """How many steps its checkpoint had taken, if it is from one."""

    @classmethod
    def resumed(cls, path: AnyPath, cache: AnyPath | None = None, for_each: ForEach = silently) -> AtlasModule:
        """The module that a checkpoint holds, with that run's config. Loading runs no code from the file."""
        with reading(path, "a checkpoint"):
            return cls.load_from_checkpoint(Path(path), "cpu", weights_only=True, cache=cache, for_each=for_each)

    @property
    def planned_steps(self) -> int:
        return self._schedule().steps

    @property
    def total_steps(self) -> int:
        return max(self.planned_steps, self.trainer.max_steps)

    @property
    def data(self) -> ScanDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        check_precision(self.trainer)
        if stage != "fit":
            return
        self._check_data(self.data.fingerprint)
        if not self.data.validation_cases:
            self.trainer.limit_val_batches = 0
        self.rounds = self.config.unlabelled.rounds * bool(self.data.unlabelled)
        builder = Builder(self.data, self.config, Cache(self.cache), partial(self._shared, in_threads(self._shown)))
        if self.fingerprints is None:
            self.atlas, self.cases, (registered, self.turns, self.labels) = builder.build()
            self.register_buffer("registered", registered)
            self.fingerprints = [case.fingerprint for case in self.cases]
            return
        if len(self.data.cases) == len(self.fingerprints) and max(self.labels) < len(self.data.structures):
            self.cases = builder.tuning_cases(
                CaseMaker.of(self.atlas), Layout(self.registered, self.turns, self.labels)
            )
        now = [case.fingerprint for case in self.cases]
        if not now or not torch.allclose(torch.tensor(now), torch.tensor(self.fingerprints), rtol=1e-4):
            raise InputError(_OTHER_DATA)

    def on_train_start(self) -> None:
        self.cases = [case.to(self.device) for case in self.cases]
        self._prepare_unlabelled()

    def on_train_batch_start(self, batch: int, index: int) -> None:
        if (phase := self._schedule(self.total_steps).phase(self.global_step)) > self.phase:
            self._look_at_unlabelled(phase)

    def training_step(self, batch: int, index: int) -> Tensor:
        where = self.global_step, self.global_rank, self.trainer.world_size
        step = Step(self.atlas, self.config, self.cases, self.unlabelled_cases, *where)
        (losses, total), self._resting = run_parts(step.parts()), step.resting()
        self.log_dict(losses)
        self.trainer.should_stop |= self.global_step + 1 >= self.total_steps
        # DDP waits for a gradient of every parameter.
        resting = [0 * each.sum() for each in self._resting] if isinstance(self.trainer.strategy, DDPStrategy) else []
        return torch.stack([total, *resting]).sum()

    def validation_step(self, batch: int, index: int) -> None:
        if self.data.validation_cases and (scores := self._validate()):
            named = {f"val/dice/{name}": score for name, score in scores.items()}
            self.log_dict({"val/dice": fmean(scores.values())} | named, batch_size=1, sync_dist=True)

    def on_train_epoch_end(self) -> None:
        """So that a checkpoint holds an atlas that is ready to use."""
        if self.trainer.should_stop or not self.current_epoch % len(self.atlas.structures):
            self._calibrate()

    def on_train_end(self) -> None:
        if self.data.validation_cases and self._validated_step != self.global_step:
            self._validate()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        tuning, schedule = self.config.tuning, self._schedule(self.total_steps)
        appearance = [each for structure in self.atlas.structures for each in structure.appearance_prior.parameters()]
        groups = [
            {"params": appearance, "lr": tuning.appearance_rate, "weight_decay": 0.0},
            {
                "params": self.atlas.context.parameters(),
                "lr": tuning.context_rate,
                "weight_decay": tuning.context_decay,
            },
        ]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule.rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in self._resting:
            parameter.grad = None
        torch.nn.utils.clip_grad_norm_(self.parameters(), _GRADIENT_LIMIT)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["torchmpam"] = {
            "atlas": self.atlas.description(),
            "config": msgspec.to_builtins(self.config),
            "fingerprints": self.fingerprints,
            "turns": self.turns.tolist(),
            "labels": self.labels,
            "data": self.data_fingerprint,
            "unlabelled": (self.rounds, self.phase, [(*each,) for each in self.sightings], sorted(self.taught_by)),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        update_checkpoint(checkpoint)
        state, stored = checkpoint["state_dict"], checkpoint["torchmpam"]
        self._check_data(stored.get("data"))
        self.stored_steps = checkpoint["global_step"]
        tensors = {name.removeprefix("atlas."): tensor for name, tensor in state.items() if name != "registered"}
        self.atlas = Atlas.restore(tensors, stored["atlas"])
        self.config, self.fingerprints = msgspec.convert(stored["config"], AtlasConfig), stored["fingerprints"]
        self.register_buffer("registered", state["registered"])
        self.turns, self.labels = torch.tensor(stored["turns"]), stored["labels"]
        self.rounds, self.phase, sightings, taught_by = stored.get("unlabelled", (0, 0, [], []))
        self.sightings, self.taught_by = [Sighting(*each) for each in sightings], set(taught_by)

    def _schedule(self, at_least: int = 0) -> Schedule:
        first = self.config.tuning.planned_steps(len(self.atlas.structures), self.atlas.summary.cases)
        schedule = Schedule(first, replace(self.config.unlabelled, rounds=self.rounds))
        return replace(schedule, first=max(first, math.ceil(first * at_least / schedule.steps)))

    @torch.no_grad()
    @full_precision()
    def _calibrate(self) -> None:
        """Measure, on a few cases, what the boundary's sign is for true surfaces."""
        for index, structure in enumerate(self.atlas.structures):
            cases = having(self.cases, index)
            views = [(case.surface, View(structure.appearance_prior, case.levels)) for case in cases]
            signs = [float(boundary_sign(*pair, _CALIBRATION_RAYS)) for pair in views[:: max(1, len(cases) // 3)]]
            structure.summary.boundary = median(signs) + 1e-3 if signs else structure.summary.boundary

    def _validate(self) -> dict[str, float]:
        """Each structure's mean Dice over the validation cases that have it."""

        def score(case: Case) -> list[float]:
            image, truth = self.data.read(case)
            findings, labels = self.atlas.segment(image).structures.values(), map(truth.of, self.labels)
            pairs = zip(findings, labels, strict=True)
            return [dice(each.mask, *label) if label.mask.data.any() else math.nan for each, label in pairs]

        self._calibrate()
        means = torch.tensor(self._shared(silently, score, self.data.validation_cases, "")).nanmean(0).tolist()
        scores = {name: mean for name, mean in zip(self.atlas.names, means, strict=True) if not math.isnan(mean)}
        self.atlas.summary.validation, self._validated_step = scores, self.global_step
        return scores

    def _look_at_unlabelled(self, phase: int) -> None:
        config, scans = self.config.unlabelled, self.data.unlabelled
        names = scans_of_round(list(scans), phase - 1, config, self.config.seed)

        def look(name: str) -> Sighting | str:
            return sighting(self.atlas, name, partial(self.data.read_scan, scans[name]), config)

        self._calibrate()
        seen = self._shared(silently, look, names, "")
        for name, each in zip(names, seen, strict=True):
            if isinstance(each, str) and self.trainer.is_global_zero:
                logger.warning("%s: left out of round %d of the unlabelled scans: %s", name, phase, each)
        self.phase, self.sightings = phase, [each for each in seen if isinstance(each, Sighting)]
        self.taught_by |= {each.name for each in self.sightings}
        self.atlas.summary.unlabelled = len(self.taught_by)
        self._prepare_unlabelled()

    def _prepare_unlabelled(self) -> None:
        maker, self.unlabelled_cases = CaseMaker.of(self.atlas), []

        def prepare(seen: Sighting) -> ContextCase:
            scan = self.data.read_scan(self.data.unlabelled[seen.name])
            return as_case(seen._replace(vertices=seen.vertices.cpu()), scan, maker)

        with full_precision():
            cases = self._shared(in_threads(silently), prepare, self.sightings, "")
        self.unlabelled_cases = [case.to(self.device) for case in cases]

    def _check_data(self, fingerprint: str | None) -> None:
        """Lightning may give the checkpoint before the data or after them. The two must agree."""
        if fingerprint and self.data_fingerprint not in (None, fingerprint):
            raise InputError(_OTHER_DATA)
        self.data_fingerprint = fingerprint or self.data_fingerprint

    @property
    def _shown(self) -> ForEach:
        return silently if self.trainer.global_rank else self.for_each

    def _shared[Item, Result](
        self, for_each: ForEach, work: Callable[[Item], Result], items: Sequence[Item], description: str
    ) -> list[Result]:
        """Each rank does its share, and all get every result."""
        ranks, rank = self.trainer.world_size, self.trainer.global_rank
        own = for_each(work, items[rank::ranks], description)
        if ranks == 1:
            return own
        shares: list[Any] = [None] * ranks
        torch.distributed.all_gather_object(shares, own)
        return [shares[index % ranks][index // ranks] for index in range(len(items))]
