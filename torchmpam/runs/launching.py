"""A Lightning trainer for a job, or the reason why its settings cannot work."""

import logging
import math
import os
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning_fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException

from torchmpam.errors import InputError
from torchmpam.progress import progress_bar
from torchmpam.runs import default_device
from torchmpam.runs.folder import working_in
from torchmpam.training import AtlasModule
from torchmpam.training.data import STEPS_AN_EPOCH
from torchmpam.training.module import check_precision

CHECKPOINT = "last.ckpt"

_VALIDATIONS = 5
_REQUEUED = "hpc_ckpt_*.ckpt"


@contextmanager
def trainer_for(settings: Mapping[str, Any], folder: Path, show_progress: bool) -> Iterator[Trainer]:
    """A trainer that, once it fits, has ``folder`` to itself for logs and checkpoints. SIGTERM is then a failure."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with ExitStack() as claims, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(exists and is not empty|LeafSpec)")
        try:
            trainer = Trainer(**_options(settings, folder, _Claim(folder, claims), show_progress))
            _check(trainer, folder)
        except InputError:
            raise
        except (MisconfigurationException, ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"the trainer's settings cannot work: {' '.join(str(error).split())}") from None
        try:
            yield trainer
        except SIGTERMException:  # Lightning's own exit status is 0.
            logging.getLogger(__name__).warning("stopped by SIGTERM before the atlas was written; go on with --resume")
            raise SystemExit(128 + signal.SIGTERM) from None


def _options(settings: Mapping[str, Any], folder: Path, claim: Callback, show_progress: bool) -> dict[str, Any]:
    options: dict[str, Any] = {
        "accelerator": default_device(),
        "devices": "auto" if "strategy" in settings else 1,
        "default_root_dir": folder,
        "logger": CSVLogger(folder, name="logs"),
        "max_epochs": -1,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        **settings,
    }
    is_alone = settings.keys().isdisjoint({"strategy", "num_nodes", "plugins"}) and options["devices"] == 1
    if is_alone and int(os.environ.get("SLURM_NTASKS", 1)) > 1:  # The job's other tasks have work of their own.
        options["plugins"] = [LightningEnvironment()]
    given = options.get("callbacks") or []
    callbacks = [claim, *(given if isinstance(given, list) else [given])]
    if options.get("enable_checkpointing", True):
        callbacks.append(
            ModelCheckpoint(folder, Path(CHECKPOINT).stem, save_on_train_epoch_end=True, enable_version_counter=False)
        )
    if settings.keys().isdisjoint({"check_val_every_n_epoch", "val_check_interval"}):
        callbacks.append(_SparingValidation())
    if options.get("enable_progress_bar", show_progress):
        callbacks.append(_TuningProgress())
    return options | {"callbacks": callbacks, "enable_progress_bar": False}


def _check(trainer: Trainer, folder: Path) -> None:
    check_precision(trainer)
    strategy = trainer.strategy
    is_ddp = type(strategy) is DDPStrategy and strategy._start_method == "popen"
    if not (is_ddp or isinstance(strategy, SingleDeviceStrategy)):
        raise InputError("trainer.strategy must be ddp or auto: with others, this process would not get the atlas")
    if isinstance(cluster := getattr(strategy, "cluster_environment", None), SLURMEnvironment):
        cluster.validate_settings(trainer.num_devices, trainer.num_nodes)
        if (tasks := cluster.world_size()) != (devices := trainer.num_devices * trainer.num_nodes):
            raise InputError(f"SLURM runs {tasks} task(s) for {devices} device(s); ask for one task for each device")
    # Under SLURM, Lightning loads such a file unasked. Those in the run's own folder only repeat its checkpoint.
    root = Path(trainer.default_root_dir)
    for stray in root.glob(_REQUEUED) if SLURMEnvironment.detect() else ():
        if root.resolve() != folder.resolve():
            raise InputError(f"{stray}: Lightning would go on from it; move it, or leave trainer.default_root_dir out")
        stray.unlink(missing_ok=True)


class _Claim(Callback):
    """Under DDP, a process learns whether it is the one that writes only when fitting begins."""

    def __init__(self, folder: Path, claims: ExitStack) -> None:
        self.folder, self.claims = folder, claims

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero:
            self.claims.enter_context(working_in(self.folder))


class _SparingValidation(Callback):
    """Segmenting a case takes as long as an epoch, so a training is validated only a few times, and at its end.

    A callback that monitors a score counts epochs, and so gets one for each.
    """

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, AtlasModule)
        epochs = math.ceil(module.total_steps / STEPS_AN_EPOCH)
        is_watched = trainer.early_stopping_callback or any(
            getattr(each, "monitor", None) for each in trainer.checkpoint_callbacks
        )
        is_due = is_watched or trainer.current_epoch + 1 >= epochs
        trainer.check_val_every_n_epoch = 1 if is_due else max(1, epochs // _VALIDATIONS)


class _TuningProgress(Callback):
    """One bar for the whole of tuning, where Lightning's own would draw one for each short epoch."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, AtlasModule)
        self.bar = progress_bar(shown=trainer.is_global_zero)
        self.task = self.bar.add_task("Tuning", total=module.total_steps, completed=trainer.global_step)
        self.bar.start()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.bar.advance(self.task)

    def on_train_end(self, *_: Any) -> None:
        self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "bar"):
            self.bar.stop()
