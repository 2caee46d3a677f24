import re
import runpy
import sys
from pathlib import Path

import pytest
from support import STORED_ATLAS

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def numbers_printed(name, *words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(each) for each in re.findall(r"-?\d+\.\d+", capsys.readouterr().out.splitlines()[-1])]

    return numbers_printed


@pytest.mark.monai
def test_the_unet_trains_with_the_prior(run, dataset):
    (loss,) = run("unet_with_prior.py", STORED_ATLAS, dataset, dataset / "imagesTs", "--steps", 6)
    assert 0 < loss < 4


def test_the_mesh_network_learns(run, atlas_path, dataset):
    first, last = run("mesh_network.py", atlas_path, dataset, "--steps", 12)
    assert last > first + 0.05


def test_the_pytorch3d_fit_obeys_its_term(run, atlas_path, dataset, meshes_type):
    (overshoot,) = run("pytorch3d_fit.py", atlas_path, dataset / "imagesTs/case4_0000.nii.gz")
    assert overshoot < 2
