from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import dice
from torch.testing import assert_close

from torchmpam import Atlas, ShapeModel
from torchmpam.io.migrations import FORMAT_VERSION
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.synthetic import synthetic_case, write_synthetic_dataset
from torchmpam.runs.training import train
from torchmpam.training import AtlasModule, DataConfig

STORED = Path(__file__).parent / "stored"
EACH_FORMAT = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@EACH_FORMAT
def test_an_atlas_and_a_checkpoint_open_whole(version):
    stored = STORED / f"format-{version}.safetensors"
    atlas, resumed = Atlas.load(stored), AtlasModule.resumed(stored.with_suffix(".ckpt")).atlas
    expected = {name.removeprefix("structures.0."): tensor for name, tensor in load_file(stored).items()}
    for each in (atlas, resumed):
        tensors = {name.removeprefix("structures.0."): tensor for name, tensor in each.state_dict().items()}
        assert_close({name: tensors[name] for name in expected}, expected, atol=0, rtol=0)
        assert each.context.reading.config.standardised == (version > 1)
    scan, truth = synthetic_case(0)
    assert dice(atlas.segment(scan, {"organ": truth})["organ"].mask, truth) > 0.93


@EACH_FORMAT
def test_a_checkpoint_goes_on_training(version, tmp_path):
    write_synthetic_dataset(tmp_path / "data", 2 if version == 1 else 1, 0, whole=version > 2)
    (tmp_path / "a.mpam.run").mkdir()
    checkpoint = torch.load(STORED / f"format-{version}.ckpt", weights_only=True)
    # Another machine rounds the synthetic scans otherwise, which only the files' checksum would notice.
    checkpoint["torchmpam"].pop("data", None)
    torch.save(checkpoint, path := tmp_path / "a.mpam.run/last.ckpt")
    before = AtlasModule.resumed(path)
    steps = {"max_steps": before.stored_steps + 3}
    atlas = train(
        TrainingJob(DataConfig(str(tmp_path / "data")), out=str(tmp_path / "a.mpam"), resume=True, trainer=steps)
    )
    assert AtlasModule.resumed(path).stored_steps == steps["max_steps"]
    assert_close(atlas.cpu().state_dict(), before.atlas.state_dict(), atol=0.01, rtol=0)


def test_an_old_atlas_means_the_same_when_saved_again(tmp_path):
    old = Atlas.load(STORED / "format-1.safetensors")
    old.save(tmp_path / "again.mpam")
    readings = torch.randn(5, *old.context.constellation.shape[:2], 1, dtype=torch.float64)
    again = Atlas.load(tmp_path / "again.mpam").double()
    assert_close(again.context(readings).position, old.double().context.network(readings.flatten(1))[:, :3])
    assert_close(ShapeModel.load(STORED / "format-1.safetensors").mean.double(), again.shape_prior.mean)
