"""Training an atlas, from a data set to its file."""

import logging
import re
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.io.files import check_outputs
from torchmpam.progress import ForEach, progress_bar, silently
from torchmpam.runs import default_device
from torchmpam.runs.jobs import TrainingJob
from torchmpam.training import AtlasModule, ScanDataModule


def train(job: TrainingJob, for_each: ForEach = silently) -> Atlas:
    """Build and tune an atlas, and write it to ``job.out``. Under DDP, every rank calls this."""
    out, folder = Path(job.out), Path(f"{job.out}.run")
    data = ScanDataModule(job.data)
    check_outputs([out], [path for case in data.cases for path in (*case.images, case.label)], job.overwrite)
    is_new = not folder.exists()
    try:
        module = fit(job, data, folder, folder / "cache", for_each)
    except InputError:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    if module.trainer.is_global_zero:
        module.atlas.save(out)
    return module.atlas


def one_job_a_label(job: TrainingJob) -> list[TrainingJob]:
    """A job for each of the labels, or else each that the data set names, with ``job.out`` as their folder."""
    data = ScanDataModule(job.data)
    labels = job.data.labels or [name for name, values in data.dataset.names.items() if 0 not in values]
    if not labels:
        raise InputError(f"{job.data.dataset}: names no labels; give each with --label")
    names = [re.sub(r"\W+", "-", replace(data.organ, labels=[label]).identity()[0]).strip("-") for label in labels]
    jobs = [
        replace(job, data=replace(job.data, labels=(label,)), out=str(Path(job.out, f"{name}.mpam")))
        for label, name in zip(labels, names, strict=True)
    ]
    check_outputs([Path(each.out) for each in jobs], [], job.overwrite or job.resume)
    return [each for each in jobs if job.overwrite or not Path(each.out).exists()]


def fit(job: TrainingJob, data: ScanDataModule, folder: Path, cache: Path, for_each: ForEach) -> AtlasModule:
    """Run Lightning, with logs and checkpoints in ``folder``."""
    last = folder / "last.ckpt"
    checkpoint = last if job.resume and last.exists() else None
    module = AtlasModule.resumed(last, cache, for_each) if checkpoint else AtlasModule(job.atlas, cache, for_each)
    if module.config != job.atlas:
        logging.getLogger(__name__).warning("%s: resuming with this checkpoint's settings, not those given", last)
    options: dict[str, Any] = {
        "accelerator": default_device(),
        "devices": "auto" if "strategy" in job.trainer else 1,
        "logger": CSVLogger(folder, name="logs"),
        "max_epochs": -1,
        "enable_model_summary": False,
        **job.trainer,
    }
    given = options.pop("callbacks", None) or []
    callbacks = list(given) if isinstance(given, list) else [given]
    if options.get("enable_checkpointing", True):
        callbacks.append(ModelCheckpoint(folder, filename=last.stem, enable_version_counter=False))
    if options.pop("enable_progress_bar", for_each is not silently):
        callbacks.append(_TuningProgress())
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(exists and is not empty|LeafSpec)")
        trainer = Trainer(callbacks=callbacks, enable_progress_bar=False, **options)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    return module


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
