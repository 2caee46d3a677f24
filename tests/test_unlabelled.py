"""Unlabelled scans, partly labelled ones, and validation."""

import shutil
from dataclasses import replace

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from support import QUICK, dice
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from torchmpam import InputError, read_volume, write_volume
from torchmpam.cli.commands import run_training
from torchmpam.io import read_dataset
from torchmpam.io.anatomy import LabelMap
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.training import train
from torchmpam.training import AtlasModule, DataConfig, ScanDataModule, UnlabelledConfig
from torchmpam.training.cases import ContextCase
from torchmpam.training.drawn import Drawn
from torchmpam.training.splits import split


@pytest.mark.slow
def test_unlabelled_scans_teach_and_resume_and_wrong_ones_are_named(dataset, tmp_path, caplog, unseen):
    scans = shutil.copytree(dataset / "imagesTr", tmp_path / "scans")
    scan = read_volume(scans / "case2_0000.nii.gz")
    write_volume(scan.with_data(scan.data + 1000), scans / "mr_0000.nii.gz")
    write_volume(scan.crop((0, 0, 0), (15, 100, 63)), scans / "arm_0000.nii.gz")
    (scans / "cut_0000.nii.gz").write_text("not a scan")
    config = replace(QUICK, tuning=replace(QUICK.tuning, steps=480), unlabelled=UnlabelledConfig(rounds=1, steps=0.1))
    data = DataConfig(str(dataset), cases=1, unlabelled=str(scans))
    job = TrainingJob(data, config, str(tmp_path / "a.mpam"), trainer={"accelerator": "cpu"})

    before = []

    class Snapshot(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 480:
                before.append(dice(trainer.lightning_module.atlas.segment(unseen[0]).mask, unseen[1]))
            if trainer.global_step == 505:
                shutil.copytree(f"{job.out}.run", tmp_path / "b.mpam.run")

    whole = train(replace(job, trainer=job.trainer | {"callbacks": [Snapshot()]}))
    assert sorted(line.partition(":")[0] for line in caplog.messages if "left out of round" in line) == [
        "arm",
        "cut",
        "mr",
    ]
    assert whole.summary.unlabelled == 2
    assert dice(whole.segment(unseen[0]).mask, unseen[1]) > before[0] - 0.01
    resumed = train(replace(job, out=str(tmp_path / "b.mpam"), resume=True))
    assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_lightnings_callbacks_and_logger_see_the_validation_and_the_score_is_printed(dataset, tmp_path, capsys):
    best = ModelCheckpoint(tmp_path / "best", monitor="val/dice", mode="max")
    callbacks = [best, EarlyStopping("val/dice", mode="max", stopping_threshold=0.8)]
    trainer = {"callbacks": callbacks, "logger": (logger := TensorBoardLogger(tmp_path))}
    run_training(
        TrainingJob(DataConfig(str(dataset), cases=2, validation=1), QUICK, str(tmp_path / "a.mpam"), trainer=trainer)
    )
    module, case = AtlasModule.resumed(best.best_model_path), read_dataset(dataset).cases[1]
    assert (module.stored_steps < QUICK.tuning.steps, module.atlas.summary.cases) == (True, 1)
    score = dice(module.atlas.segment(read_volume(case.images)).mask, read_volume(case.label))
    assert float(best.best_model_score) == pytest.approx(score, abs=0.003)
    assert f"{best.best_model_score:.3f}" in capsys.readouterr().out
    assert {"val/dice", "val/dice/organ"} <= set(EventAccumulator(logger.log_dir).Reload().Tags()["scalars"])


def test_a_patients_scans_stay_on_one_side_and_kept_back_ones_are_not_unlabelled(dataset, tmp_path):
    cases = read_dataset(dataset).cases
    rows = [f"{case.images[0]};{case.label};{owner}" for case, owner in zip(cases, "BAb", strict=True)]
    (tmp_path / "pairs.csv").write_text("\n".join(["image;label;Patient ID", *rows]))
    listed = read_dataset(tmp_path / "pairs.csv").cases
    assert [[case.name[:5] for case in side] for side in split(listed, 1)] == [["case1", "case3"], ["case2"]]
    for validation, cause in ((2, "leaves none"), (str(dataset), "are trained on")):
        with pytest.raises(InputError, match=cause):
            split(listed, validation)
    data = ScanDataModule(DataConfig(str(dataset), cases=2, validation=1, unlabelled=str(dataset / "imagesTr")))
    assert list(data.unlabelled) == ["case3"]


@pytest.mark.parametrize("has_background", [True, False])
def test_a_structure_that_was_not_drawn_is_not_background_and_spoils_no_other(anatomy, patient, has_background):
    scan, truth = patient
    classes = truth.with_data(truth.data.clamp_max(3) * (truth.data != 2))
    ignored = truth.with_data((truth.data == 2) | ((truth.data == 0) & (not has_background)))
    drawn = Drawn.of(scan, LabelMap(classes, ignored), 3)
    assert torch.equal(drawn.labels.classes.data, classes.data) and drawn.labels.ignored is None
    case = ContextCase.prepare(drawn, anatomy.context, torch.eye(4))
    middle = case.pyramid.places(truth.points()[truth.data == 2].mean(0, keepdim=True))[..., None, None]
    assert case.meanings[case.classes[case.pyramid.indices(middle)].item()].tolist() == [True, False, True, False]


def test_slices_that_were_not_drawn_are_filled_in_and_may_hold_anything(patient):
    scan, truth = patient
    ignored = truth.with_data((torch.arange(truth.shape[2]) % 5 > 0).expand(truth.shape))
    drawn = Drawn.of(scan, LabelMap(truth.with_data(truth.data.clamp_max(3) * ~ignored.data), ignored), 4)
    assert torch.equal(drawn.labels.ignored.data, ignored.data)
    assert dice(drawn.labels.of(0).mask, truth.data == 1) > 0.92
