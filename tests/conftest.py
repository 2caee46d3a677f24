import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from support import QUICK

from torchmpam import Atlas
from torchmpam.cli import main
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.synthetic import synthetic_anatomy, synthetic_case, write_synthetic_dataset
from torchmpam.runs.training import train
from torchmpam.training import DataConfig

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=8, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker makes the demo, and a file's tests share their fixtures."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("demo" if "demo" in item.fixturenames else item.path.stem))


@pytest.fixture(scope="session")
def common(tmp_path_factory, worker_id):
    """A folder that all workers see."""
    base = tmp_path_factory.getbasetemp()
    return base if worker_id == "master" else base.parent


@pytest.fixture(scope="session")
def dataset(common):
    with FileLock(common / "dataset.lock"):
        if not (folder := common / "dataset").exists():
            write_synthetic_dataset(folder, training=3, test=2)
    return folder


@pytest.fixture(scope="session")
def atlas_path(dataset, common):
    with FileLock(common / "atlas.lock"):
        if not (path := common / "atlas/organ.mpam").exists():
            train(TrainingJob(DataConfig(str(dataset)), QUICK, str(path)))
    return path


@pytest.fixture(scope="session")
def atlas(atlas_path):
    """Shared: a test that changes an atlas loads its own."""
    return Atlas.load(atlas_path)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert main(["demo", "--out", str(folder)]) == 0
    return folder


@pytest.fixture(scope="session")
def unseen():
    return synthetic_case(10)


@pytest.fixture(scope="session")
def result(atlas, unseen):
    return atlas.segment(unseen[0])


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("TORCHMPAM_SHARED", ROOT.parent / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip("needs the real scans; set TORCHMPAM_SHARED")
    return folder


@pytest.fixture(scope="session")
def pytorch3d_env():
    folder = Path(os.environ.get("PYTORCH3D_ENV", ROOT / ".pytorch3d"))
    if not (folder / "bin" / "python").exists():
        pytest.skip("needs PyTorch3D; run `make .pytorch3d`")
    return folder


@pytest.fixture(scope="session")
def meshes_type(pytorch3d_env, tmp_path_factory):
    """The real `Meshes`, which is pure Python, without the rest of its environment."""
    folder = tmp_path_factory.mktemp("pytorch3d")
    (folder / "pytorch3d").symlink_to(next(pytorch3d_env.glob("lib/python*/site-packages/pytorch3d")).resolve())
    sys.path.append(str(folder))
    from pytorch3d.structures import Meshes

    return Meshes


@pytest.fixture(scope="session")
def program():
    """Finds one that is not ours."""

    def find(name):
        path = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
        return path or pytest.skip(f"needs {name}; see .ci/run")

    return find


@pytest.fixture(scope="session")
def anatomy(demo):
    return Atlas.load(demo / "anatomy.mpam")


@pytest.fixture(scope="session")
def patient():
    return synthetic_anatomy(11)


@pytest.fixture(scope="session")
def found(anatomy, patient):
    return anatomy.segment(patient[0])
