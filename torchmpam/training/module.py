"""The Lightning module: it builds an atlas when fitting starts, and then tunes it."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.precision import full_precision
from torchmpam.io.files import AnyPath, reading
from torchmpam.io.migrations import update_checkpoint
from torchmpam.priors.appearance.prior import View
from torchmpam.progress import ForEach, silently
from torchmpam.segmentation.verdict import boundary_sign
from torchmpam.training.augmentation import Draws
from torchmpam.training.building import Builder, Layout
from torchmpam.training.cache import Cache
from torchmpam.training.cases import StructureCase, TuningCase
from torchmpam.training.config import AtlasConfig
from torchmpam.training.objectives import boundary_loss, context_loss

_WARM_UP = 0.05
_GRADIENT_LIMIT = 5.0
_CALIBRATION_RAYS = 200
_OTHER_DATA = "the checkpoint is of other scans or labels; give those, or train without resuming"


def check_precision(trainer: Trainer) -> None:
    """Mixed precision is suspended where it would do harm, but these settings would convert the atlas itself."""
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
        return self.config.tuning.planned_steps(len(self.atlas.structures), self.atlas.summary.cases)

    @property
    def total_steps(self) -> int:
        return max(self.planned_steps, self.trainer.max_steps)

    def setup(self, stage: str) -> None:
        check_precision(self.trainer)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self._check_data(data.fingerprint)
        builder = Builder(data, self.config, Cache(self.cache, self.trainer.strategy.root_device), self._shared)
        if self.fingerprints is None:
            self.atlas, self.cases, (registered, self.turns, self.labels) = builder.build()
            self.register_buffer("registered", registered)
            self.fingerprints = [case.fingerprint for case in self.cases]
            return
        if len(data.cases) == len(self.fingerprints) and max(self.labels) < len(data.structures):
            atlas = self.atlas.to(builder.cache.device)
            references = [each.shape_prior.reference for each in atlas.structures]
            samplings = [each.appearance_prior.sampling for each in atlas.structures]
            layout = Layout(self.registered, self.turns, self.labels)
            self.cases = builder.tuning_cases(references, samplings, atlas.context, atlas.arrangement, layout)
        now = [case.fingerprint for case in self.cases]
        if not now or not torch.allclose(torch.tensor(now), torch.tensor(self.fingerprints), rtol=1e-4):
            raise InputError(_OTHER_DATA)

    def training_step(self, batch: int, index: int) -> Tensor:
        tuning, atlas = self.config.tuning, self.atlas
        draw = self.global_step * self.trainer.world_size + self.global_rank
        draws = Draws(self.config.seed * 1_000_003 + draw, self.device)
        sweep, turn = divmod(self.global_step, len(atlas.structures))
        prior, own = atlas.structures[turn].appearance_prior, self._having(turn)
        is_ct = not atlas.context.reading.normalisation.by_scan
        with full_precision():
            cases = _in_turn([case.context for case in self.cases], draw, tuning.cases)
            augmentation = tuning.augmentation.suited(len(self.cases), is_ct)
            losses = {"context": context_loss(atlas.context, cases, tuning.points, augmentation, draws)}
            augmentation = tuning.augmentation.suited(len(own), is_ct)
            own = _in_turn(own, sweep * self.trainer.world_size + self.global_rank, tuning.cases)
            for scale in range(len(prior.sampling.steps) if prior.is_tuned else 0):
                losses[f"boundary_{scale}"] = boundary_loss(prior, scale, own, tuning.rays, augmentation, draws)
        self.log_dict(losses)
        self.trainer.should_stop |= self.global_step + 1 >= self.total_steps
        # DDP waits for a gradient of every parameter.
        resting = [0 * each.sum() for each in self._resting()] if isinstance(self.trainer.strategy, DDPStrategy) else []
        return torch.stack([*losses.values(), *resting]).sum()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        tuning, steps = self.config.tuning, self.total_steps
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

        def rate(step: int) -> float:
            return min((step + 1) / (_WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in self._resting():
            parameter.grad = None
        torch.nn.utils.clip_grad_norm_(self.parameters(), _GRADIENT_LIMIT)

    @torch.no_grad()
    @full_precision()
    def on_train_epoch_end(self) -> None:
        """Calibrate confidence on a few cases, so that each checkpoint holds an atlas that is ready to use."""
        for index, structure in enumerate(self.atlas.structures):
            cases = self._having(index)
            views = [(case.surface, View(structure.appearance_prior, case.levels)) for case in cases]
            signs = [float(boundary_sign(*pair, _CALIBRATION_RAYS)) for pair in views[:: max(1, len(cases) // 3)]]
            structure.summary.boundary = max(median(signs), 1e-3)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["torchmpam"] = {
            "atlas": self.atlas.description(),
            "config": msgspec.to_builtins(self.config),
            "fingerprints": self.fingerprints,
            "turns": self.turns.tolist(),
            "labels": self.labels,
            "data": self.data_fingerprint,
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

    def _having(self, structure: int) -> list[StructureCase]:
        return [case.structures[structure] for case in self.cases if structure in case.structures]

    def _resting(self) -> list[Tensor]:
        """The parameters of the structures whose turn this step is not."""
        turn = self.global_step % len(self.atlas.structures)
        others = (each.appearance_prior for index, each in enumerate(self.atlas.structures) if index != turn)
        return [parameter for prior in others for parameter in prior.parameters()]

    def _check_data(self, fingerprint: str | None) -> None:
        """Lightning may give the checkpoint before the data or after them. The two must agree."""
        if fingerprint and self.data_fingerprint not in (None, fingerprint):
            raise InputError(_OTHER_DATA)
        self.data_fingerprint = fingerprint or self.data_fingerprint

    def _shared[Item, Result](
        self, work: Callable[[Item], Result], items: Sequence[Item], description: str
    ) -> list[Result]:
        """A :class:`ForEach` in which each rank does its share, and all get every result, on the CPU."""
        ranks, rank = self.trainer.world_size, self.trainer.global_rank
        own = (silently if rank else self.for_each)(work, items[rank::ranks], description)
        if ranks == 1:
            return own
        shares: list[Any] = [None] * ranks
        torch.distributed.all_gather_object(shares, tree_map_only(Tensor, Tensor.cpu, own))
        return [shares[index % ranks][index // ranks] for index in range(len(items))]


def _in_turn[Item](items: Sequence[Item], draw: int, count: int) -> list[Item]:
    return [items[(draw * count + k) % len(items)] for k in range(count)]
