"""Training does what was asked, or says why not."""

import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback
from support import QUICK, run

from torchmpam import InputError, read_volume, write_volume
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.training import train
from torchmpam.training import DataConfig, TuningConfig


@pytest.fixture
def job(dataset, tmp_path):
    config = replace(QUICK, tuning=TuningConfig(steps=4, cases=1, rays=8, points=8))
    data = DataConfig(str(shutil.copytree(dataset, tmp_path / "data")), cases=1)
    return TrainingJob(data, config, str(tmp_path / "a.mpam"), trainer={"accelerator": "cpu"})


def test_a_checkpoint_serves_only_its_own_data_and_settings(job, caplog):
    train(job)
    first, label = Path(job.out).read_bytes(), Path(job.data.dataset, "labelsTr/case1.nii.gz")
    train(replace(job, resume=True))
    assert "is finished already" in caplog.text
    with pytest.raises(InputError, match="other settings"):
        train(replace(job, resume=True, atlas=replace(job.atlas, seed=1)))
    mask = read_volume(label, dtype=None)
    mask.data[*mask.data.nonzero()[0]] = 0
    write_volume(mask, label)
    with pytest.raises(InputError, match="other scans or labels"):
        train(replace(job, resume=True))
    train(replace(job, resume=True, overwrite=True))
    assert Path(job.out).read_bytes() != first


def test_sigterm_is_a_failure(job):
    class Terminate(Callback):
        def on_train_batch_start(self, *_):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        train(replace(job, trainer=job.trainer | {"callbacks": [Terminate()]}))
    assert not Path(job.out).exists()


def test_under_slurm_a_stray_checkpoint_and_other_tasks_are_passed_over(job, monkeypatch):
    for name, value in {"NTASKS": 2, "JOB_NAME": "train", "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    Path(f"{job.out}.run").mkdir()
    torch.save({}, f"{job.out}.run/hpc_ckpt_1.ckpt")
    assert train(job).summary.cases == 1


@pytest.mark.parametrize("setting", [{"precision": "bf16-true"}, {"precision": "64-true"}, {"strategy": "ddp_spawn"}])
def test_a_trainer_that_cannot_work_is_refused_in_one_line(job, setting):
    with pytest.raises(InputError, match=f"^trainer.{next(iter(setting))} [^\n]*$"):
        train(replace(job, trainer=job.trainer | setting))
    assert not Path(f"{job.out}.run").exists()


def test_inspect_takes_a_folder(atlas_path, tmp_path):
    for name in "ab":
        shutil.copy(atlas_path, tmp_path / f"{name}.mpam")
    assert run("inspect", tmp_path, "--out", tmp_path / "pages") == 0
    assert sorted(path.name for path in tmp_path.glob("pages/*")) == ["a.html", "b.html"]
