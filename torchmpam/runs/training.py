"""Training an atlas, from a data set to its file."""

import logging
from pathlib import Path

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities import rank_zero_only

from torchmpam.atlas import Atlas
from torchmpam.errors import InputError
from torchmpam.io.files import check_outputs
from torchmpam.progress import ForEach, silently
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.launching import CHECKPOINT, trainer_for
from torchmpam.training import AtlasConfig, AtlasModule, ScanDataModule
from torchmpam.training.data import STEPS_AN_EPOCH

logger = logging.getLogger(__name__)


def train(job: TrainingJob, for_each: ForEach = silently) -> Atlas:
    """Build and tune an atlas, and write it to ``job.out``. Under DDP, every rank calls this."""
    out, folder = Path(job.out), _run_folder(job)
    data = ScanDataModule(job.data)
    check_outputs([out], data.protected, job.overwrite or job.resume)
    with trainer_for(job.trainer, folder, for_each is not silently) as trainer:
        module = _module(job, data, folder, folder / "cache", for_each)
        if _is_finished(module, trainer) and _holds(out, module.atlas):
            logger.warning("%s: this training is finished already", out)
            return module.atlas
        check_outputs([out], [], job.overwrite)
        _fit(module, data, trainer, folder)
        if trainer.is_global_zero:
            module.atlas.save(out)
    return module.atlas


def is_first_rank() -> bool:
    return not getattr(rank_zero_only, "rank", 0)


def fit(job: TrainingJob, data: ScanDataModule, folder: Path, cache: Path, for_each: ForEach) -> AtlasModule:
    """Run Lightning, with logs and checkpoints in ``folder``."""
    with trainer_for(job.trainer, folder, for_each is not silently) as trainer:
        _fit(module := _module(job, data, folder, cache, for_each), data, trainer, folder)
    return module


def _run_folder(job: TrainingJob) -> Path:
    return Path(f"{job.out}.run")


def _module(job: TrainingJob, data: ScanDataModule, folder: Path, cache: Path, for_each: ForEach) -> AtlasModule:
    """The checkpoint's module, if the job is to resume and the checkpoint is of this job; or else a new one."""
    if job.resume and (last := folder / CHECKPOINT).exists():
        module = AtlasModule.resumed(last, cache, for_each)
        others = []
        # A checkpoint of version 0.5.0 has only a rough fingerprint, which a small correction does not change.
        if module.data_fingerprint != data.fingerprint and (module.data_fingerprint or job.overwrite):
            others.append("scans or labels")
        if module.config != job.atlas and (job.atlas != AtlasConfig() or job.overwrite):
            others.append("settings")
        if not others:
            if module.config != job.atlas:
                logger.warning("%s: resuming with this checkpoint's settings, as none are given", last)
            return module
        cause = f"{last}: is of other {' and other '.join(others)}"
        if not job.overwrite:
            raise InputError(f"{cause}; give those, or add --overwrite to train afresh")
        logger.warning("%s, so training begins afresh", cause)
    return AtlasModule(job.atlas, cache, for_each)


def _fit(module: AtlasModule, data: ScanDataModule, trainer: Trainer, folder: Path) -> None:
    if not _is_finished(module, trainer):
        checkpoint = folder / CHECKPOINT if module.stored_steps else None
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)


def _is_finished(module: AtlasModule, trainer: Trainer) -> bool:
    if not module.stored_steps:
        return False
    limits = [trainer.max_steps if trainer.max_steps > 0 else module.planned_steps]
    if trainer.max_epochs and trainer.max_epochs > 0:
        limits.append(trainer.max_epochs * STEPS_AN_EPOCH)
    return module.stored_steps >= min(limits)


def _holds(path: Path, atlas: Atlas) -> bool:
    if not path.exists():
        return False
    try:
        stored, own = Atlas.load(path).state_dict(), atlas.state_dict()
    except InputError:
        return False
    return stored.keys() == own.keys() and all(torch.equal(stored[name], own[name]) for name in own)
