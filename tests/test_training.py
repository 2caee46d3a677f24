import json
import logging
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import nibabel as nib
import pytest
import torch
import yaml
from pytorch_lightning import Callback, Trainer
from support import QUICK, config_file, dice, run
from torch.testing import assert_close

from torchmpam import Atlas, InputError, Volume, read_volume, write_volume
from torchmpam.geometry import sample_profiles, surface_to_mask
from torchmpam.nn import SegmentationLayer
from torchmpam.priors import AppearanceConfig, AppearancePrior
from torchmpam.progress import silently
from torchmpam.runs.jobs import TrainingJob, parse_job
from torchmpam.runs.synthetic import synthetic_case
from torchmpam.runs.training import train
from torchmpam.training import AtlasConfig, AtlasModule, DataConfig, ScanDataModule, TuningConfig, UnlabelledConfig
from torchmpam.training.building import Builder
from torchmpam.training.cache import Cache

ROOT = Path(__file__).parents[1]
BRIEF = replace(QUICK, tuning=TuningConfig(steps=120, cases=1, rays=8, points=8))


class Interrupt(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 110:
            raise RuntimeError("power cut")


def test_an_interrupted_run_resumes_to_the_same_atlas(dataset, tmp_path):
    job = TrainingJob(
        DataConfig(str(dataset), cases=2), BRIEF, str(tmp_path / "a.mpam"), trainer={"accelerator": "cpu"}
    )
    whole = train(replace(job, out=str(tmp_path / "whole.mpam")))
    with pytest.raises(RuntimeError, match="power cut"):
        train(replace(job, trainer=job.trainer | {"callbacks": [Interrupt()]}))
    assert not Path(job.out).exists()
    assert torch.load(f"{job.out}.run/last.ckpt", weights_only=True)["global_step"] == 100
    with pytest.raises(InputError, match="other scans"):
        train(replace(job, resume=True, data=DataConfig(str(dataset), cases=3)))
    shutil.rmtree(f"{job.out}.run/cache")
    resumed = train(replace(job, resume=True))
    assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert resumed.summary == whole.summary
    assert "boundary_0" in next(tmp_path.glob("a.mpam.run/logs/*/metrics.csv")).read_text()


def test_adding_a_case_repeats_no_clustering(dataset, tmp_path):
    def clustered(cases):
        config = replace(BRIEF, tuning=TuningConfig(steps=1))
        train(TrainingJob(DataConfig(str(dataset), cases=cases), config, str(tmp_path / "a.mpam"), overwrite=True))
        return {(path, path.stat().st_mtime_ns) for path in tmp_path.glob("a.mpam.run/cache/cluster_case*")}

    first, second = clustered(1), clustered(2)
    assert first < second
    assert len(second) == 2


@pytest.mark.slow
def test_one_mr_scan_of_two_sequences_is_enough_under_a_plain_trainer(tmp_path):
    def sequences(seed, gain):
        image, mask = synthetic_case(seed)
        first = (image.data.clamp_min(-200) + 200) * gain
        return image.with_data(torch.stack([first, first.max() - first])), mask

    image, mask = sequences(0, 1.0)
    for channel in range(2):
        write_volume(image.with_data(image.data[channel]), tmp_path / f"t{channel}.nii")
    write_volume(mask, tmp_path / "mask.nii")
    (tmp_path / "pairs.csv").write_text("image 1,image 2,label\nt0.nii,t1.nii,mask.nii\n")
    # With half the steps, the network has not yet learned from one scan that the neighbour is no part of the organ.
    module = AtlasModule(replace(QUICK, tuning=replace(QUICK.tuning, steps=600)))
    trainer = Trainer(max_epochs=-1, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, ScanDataModule(DataConfig(str(tmp_path / "pairs.csv"))))
    image, mask = sequences(11, 300.0)
    assert module.atlas.appearance_prior.sampling.normalisation.by_scan
    assert dice(module.atlas.segment(image).mask, mask) > 0.92
    with pytest.raises(InputError, match="2 channel"):
        module.atlas.segment(mask)


def test_a_decathlon_data_set_of_4d_images_trains_and_segments(tmp_path):
    for seed, part in enumerate(["Tr", "Ts"]):
        image, mask = synthetic_case(seed)
        first = image.data.clamp_min(-200) + 200
        (tmp_path / f"images{part}").mkdir()
        sequences = nib.Nifti1Image(torch.stack([first, 900 - first], -1).numpy(), image.affine.numpy())
        nib.save(sequences, tmp_path / f"images{part}/a.nii")
        write_volume(mask, tmp_path / f"labels{part}/a.nii")
    training = [{"image": "./imagesTr/a.nii", "label": "./labelsTr/a.nii"}]
    (tmp_path / "dataset.json").write_text(json.dumps({"modality": {"0": "T2", "1": "ADC"}, "training": training}))
    config = replace(QUICK, tuning=replace(QUICK.tuning, steps=100))
    assert train(TrainingJob(DataConfig(str(tmp_path)), config, str(tmp_path / "a.mpam"))).channels == 2
    options = "--start", tmp_path / "labelsTs", "--out", tmp_path / "out"
    assert run("segment", tmp_path / "a.mpam", tmp_path / "imagesTs", *options) == 0
    assert dice(read_volume(tmp_path / "out/a.nii.gz"), mask) > 0.9


@pytest.mark.slow
def test_two_processes_share_an_uneven_number_of_cases(dataset, unseen, result, tmp_path):
    config_file(
        tmp_path / "quick.yaml",
        replace(
            QUICK, tuning=replace(QUICK.tuning, steps=200, cases=2), unlabelled=UnlabelledConfig(rounds=1, steps=0.1)
        ),
    )
    options = ["--config=quick.yaml", f"--data.dataset={dataset}", "--trainer.accelerator=cpu", "--trainer.devices=2"]
    options += [f"--data.unlabelled={dataset / 'imagesTs'}"]
    subprocess.run(
        [sys.executable, ROOT / "train.py", *options, "--trainer.strategy=ddp"], cwd=tmp_path, check=True, timeout=400
    )
    atlas = Atlas.load(tmp_path / "atlas.mpam")
    assert atlas.summary.unlabelled == 2
    assert dice(atlas.segment(unseen[0]).mask, unseen[1]) > dice(result.mask, unseen[1]) - 0.01


def test_every_bad_case_is_reported_at_once_and_nothing_is_left(dataset, tmp_path):
    folder = shutil.copytree(dataset, tmp_path / "data")
    paths = sorted(folder.glob("labelsTr/*"))
    label = read_volume(paths[0])
    write_volume(label.with_data(0 * label.data), paths[0])
    write_volume(Volume(label.data, label.affine + 5000 * torch.eye(4).roll(3, 1) * (torch.arange(4) == 3)), paths[1])
    label = read_volume(paths[2])
    write_volume(label.with_data(torch.rand(label.shape) < 0.02), paths[2])
    with pytest.raises(InputError) as raised:
        train(TrainingJob(DataConfig(str(folder)), BRIEF, str(tmp_path / "a.mpam")))
    causes = ("does not contain", "does not overlap", "is in large pieces")
    for line, path, cause in zip(str(raised.value).splitlines(), paths, causes, strict=True):
        assert line.startswith(f"{path}: {cause}")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_label_of_odd_size_is_pointed_out(dataset, tmp_path, caplog):
    folder = shutil.copytree(dataset, tmp_path / "data")
    label = read_volume(folder / "labelsTr/case2.nii.gz")
    centre = label.points()[label.data > 0].mean(0)
    write_volume(label.with_data((label.points() - centre).norm(dim=-1) < 18), folder / "labelsTr/case2.nii.gz")
    with caplog.at_level(logging.WARNING, "torchmpam"):
        train(
            TrainingJob(DataConfig(str(folder)), replace(BRIEF, tuning=TuningConfig(steps=1)), str(tmp_path / "a.mpam"))
        )
    assert [message.split(":")[0] for message in caplog.messages if " ml, against" in message] == ["case2"]


def test_the_shipped_configs_hold_the_defaults():
    for path in (ROOT / "configs").glob("[!p]*.yaml"):
        assert parse_job(["--config", str(path)]).atlas == AtlasConfig(), path
    listed = yaml.safe_load((ROOT / "configs/default.yaml").read_text())["atlas"]
    assert listed == msgspec.json.decode(msgspec.json.encode(AtlasConfig()))
    job = parse_job(["--config", str(ROOT / "configs/kidney.yaml"), "--atlas.seed", "3", "--trainer.max_steps", "9"])
    assert (job.data.labels, job.atlas.seed, job.trainer) == (("left kidney",), 3, {"max_steps": 9})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("atlas: {tuning: {stepz: 5}}", "did you mean 'atlas.tuning.steps'"),
        ("atlas: {tunning: {steps: 5}}", "did you mean 'atlas.tuning'"),
        ("atlas: {tuning: {steps: -5}}", "must be positive"),
        ("atlas: {tuning: {steps: many}}", "steps"),
        ("atlas:\n\tseed: 1", "cannot be read.*line 2"),
        ("data: {modality: sonar}", "must be CT"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        parse_job(["--config", str(tmp_path / "bad.yaml")])


def test_a_cut_organ_teaches_neither_a_flat_shape_nor_a_boundary_at_the_cut(dataset, tmp_path):
    folder = shutil.copytree(dataset, tmp_path / "data")
    middle = int(read_volume(folder / "labelsTr/case2.nii.gz").data.nonzero()[:, 2].median())
    for path in folder.glob("*Tr/case2*"):
        volume = read_volume(path)
        write_volume(volume.crop((0, 0, middle), volume.shape), path)
    data = ScanDataModule(DataConfig(str(folder), cases=2))
    atlas, cases, _ = Builder(data, BRIEF, Cache(), silently).build()
    whole, cut = (case.structures[0] for case in cases)
    assert float(atlas.shape_prior.reference.volume() / whole.surface.volume()) == pytest.approx(1, abs=0.02)
    vertices = cut.surface.vertices
    on_the_cut = vertices[vertices[:, 2] < vertices[:, 2].min() + 1.5].mean(0)
    assert cut.mask.sample(on_the_cut - torch.tensor([0, 0, 20.0])) > 0.99


@pytest.mark.slow
def test_an_atlas_is_trained_on_a_networks_features_and_passes_gradients_back_to_it(dataset, unseen):
    network = torch.nn.Sequential(torch.nn.Conv3d(1, 3, 3, 2, 1), torch.nn.ReLU())
    with torch.no_grad():
        network[0].weight.abs_()
        network[0].bias.copy_(torch.tensor([1.0, 0.0, -1e6]))  # The last channel is dead.

    def features(scan):
        return Volume(network(scan.channels.clamp(-200, 300) / 100), scan.affine * torch.tensor([2, 2, 2, 1]))

    module = AtlasModule(replace(QUICK, tuning=replace(QUICK.tuning, steps=150)))
    trainer = Trainer(max_epochs=-1, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, ScanDataModule(DataConfig(str(dataset), cases=2), features=features))
    scan, truth = unseen
    surface = SegmentationLayer(module.atlas)([features(scan)], start=module.atlas.starting_surface(truth))
    assert dice(surface_to_mask(surface, scan), truth) > 0.93
    surface.volume().sum().backward()
    assert network[0].weight.grad.isfinite().all() and network[0].weight.grad.any()


class Contrast(AppearancePrior):
    """The boundary is where the intensity falls or rises, by a weight that is tuned."""

    kinds = ("contrast",)

    def __init__(self, sampling, vertices, faces, weight):
        super().__init__(sampling, vertices, faces)
        self.weight = torch.nn.Parameter(weight)

    @classmethod
    def build(cls, sampling, reference, examples):
        return cls(sampling, reference.vertices, reference.faces, torch.zeros(()))

    def probabilities(self, level, scale, rays, reach):
        offsets = (torch.arange(2 * reach + 2).to(rays.points) - reach - 0.5) * self.sampling.steps[scale]
        return (-self.weight * sample_profiles(level, rays.points, rays.normals, offsets)[..., 0].diff()).softmax(-1)


def test_a_new_appearance_prior_is_one_class_and_is_tuned(dataset, tmp_path):
    config = replace(BRIEF, appearance=AppearanceConfig(kind="contrast"), tuning=replace(BRIEF.tuning, steps=20))
    train(TrainingJob(DataConfig(str(dataset), cases=1), config, str(tmp_path / "a.mpam")))
    assert Atlas.load(tmp_path / "a.mpam").appearance_prior.weight > 0.2
