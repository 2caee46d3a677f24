"""The Lightning module: it builds an atlas when fitting starts, and then tunes it."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.geometry.precision import full_precision
from torchmpam.io.files import AnyPath, reading
from torchmpam.priors import MPAM
from torchmpam.priors.appearance.prior import View
from torchmpam.progress import ForEach, silently
from torchmpam.segmentation.signs import Signs
from torchmpam.training.augmentation import Draws
from torchmpam.training.building import Builder
from torchmpam.training.cache import Cache
from torchmpam.training.cases import TuningCase
from torchmpam.training.config import AtlasConfig
from torchmpam.training.objectives import boundary_loss, context_loss

_WARM_UP = 0.05
_GRADIENT_LIMIT = 5.0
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
    """``(K, V, 3)`` the reference on each case. With it, a checkpoint resumes without building again."""

    def __init__(
        self, config: AtlasConfig | None = None, cache: AnyPath | None = None, for_each: ForEach = silently
    ) -> None:
        super().__init__()
        self.config, self.cache, self.for_each = config or AtlasConfig(), Path(cache) if cache else None, for_each
        self.cases: list[TuningCase] = []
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
    def total_steps(self) -> int:
        return max(self.config.tuning.steps, self.trainer.max_steps)

    def setup(self, stage: str) -> None:
        check_precision(self.trainer)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self._check_data(data.fingerprint)
        builder = Builder(data, self.config, Cache(self.cache, self.trainer.strategy.root_device), self._shared)
        if self.fingerprints is None:
            self.atlas, self.cases = builder.build()
            self.register_buffer("registered", torch.stack([case.surface.vertices for case in self.cases]))
            self.fingerprints = [case.fingerprint for case in self.cases]
            return
        if len(data.cases) == len(self.fingerprints):
            reference, sampling = self.atlas.shape_prior.reference, self.atlas.appearance_prior.sampling
            self.cases = builder.tuning_cases(reference, sampling, self.atlas.context, self.registered)
        now = [case.fingerprint for case in self.cases]
        if not now or not torch.allclose(torch.tensor(now), torch.tensor(self.fingerprints), rtol=1e-4):
            raise InputError(_OTHER_DATA)

    def training_step(self, batch: int, index: int) -> Tensor:
        tuning, atlas = self.config.tuning, self.atlas
        draw = self.global_step * self.trainer.world_size + self.global_rank
        draws = Draws(self.config.seed * 1_000_003 + draw, self.device)
        cases = [self.cases[(draw * tuning.cases + k) % len(self.cases)] for k in range(tuning.cases)]
        prior = atlas.appearance_prior
        augmentation = tuning.augmentation.suited(len(self.cases), is_ct=not prior.sampling.normalisation.by_scan)
        with full_precision():
            losses = {"context": context_loss(atlas.context, cases, tuning.points, augmentation, draws)}
            if isinstance(prior, MPAM):
                for scale in range(len(prior.scales)):
                    losses[f"boundary_{scale}"] = boundary_loss(prior, scale, cases, tuning.rays, augmentation, draws)
        self.log_dict(losses)
        self.trainer.should_stop |= self.global_step + 1 >= self.total_steps
        return torch.stack(list(losses.values())).sum()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        tuning, steps = self.config.tuning, self.total_steps
        groups = [
            {"params": self.atlas.appearance_prior.parameters(), "lr": tuning.appearance_rate, "weight_decay": 0.0},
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
        torch.nn.utils.clip_grad_norm_(self.parameters(), _GRADIENT_LIMIT)

    @torch.no_grad()
    @full_precision()
    def on_train_epoch_end(self) -> None:
        """Calibrate confidence on a few cases, so that each checkpoint holds an atlas that is ready to use."""
        prior, context, cases = self.atlas.appearance_prior, self.atlas.context, self.cases
        signs = [
            Signs.of(case.surface, View(prior, case.boundary_levels), context, case.context_levels)[0]
            for case in cases[:: max(1, len(cases) // 5)]
        ]
        self.atlas.summary.signs = Signs.expected(signs, len(cases), context.config.standardised)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["torchmpam"] = {
            "atlas": self.atlas.description(),
            "config": msgspec.to_builtins(self.config),
            "fingerprints": self.fingerprints,
            "data": self.data_fingerprint,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state, stored = checkpoint["state_dict"], checkpoint["torchmpam"]
        self._check_data(stored.get("data"))
        self.stored_steps = checkpoint["global_step"]
        tensors = {name.removeprefix("atlas."): tensor for name, tensor in state.items() if name != "registered"}
        self.atlas = Atlas.restore(tensors, stored["atlas"])
        self.config, self.fingerprints = msgspec.convert(stored["config"], AtlasConfig), stored["fingerprints"]
        self.register_buffer("registered", state["registered"])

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
