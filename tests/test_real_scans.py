from statistics import fmean

import pytest
from support import QUICK, dice

from torchmpam import read_volume
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.training import train
from torchmpam.training import DataConfig, ScanDataModule


@pytest.mark.slow
def test_five_hippocampi_teach_an_atlas_ten_others(shared, tmp_path):
    data = DataConfig(str(shared / "data/hippocampus-mr"), labels=(1, 2), cases=5)
    atlas = train(TrainingJob(data, QUICK, str(tmp_path / "a.mpam")))
    others = ScanDataModule(DataConfig(data.dataset)).cases[20:30]
    assert fmean(dice(atlas.segment(read_volume(case.images)).mask, read_volume(case.label)) for case in others) > 0.88
