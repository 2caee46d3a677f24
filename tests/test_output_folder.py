import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import results, run

from torchmpam import InputError, read_volume, write_volume
from torchmpam.runs import segmenting
from torchmpam.runs.folder import Entry, OutputFolder, working_in


def visible(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".torchmpam" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def finished(atlas_path, dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert run("segment", atlas_path, dataset / "imagesTs", "--out", out) == 0
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


@pytest.fixture
def again(atlas_path, dataset, out):
    scan = dataset / "imagesTs/case4_0000.nii.gz"
    return lambda *more, scans=scan: run("segment", atlas_path, scans, "--out", out, *more)


def edit(path):
    mask = read_volume(path, dtype=None)
    write_volume(mask.with_data(mask.data.roll(2, 0)), path)


def test_a_mistyped_label_removes_nothing(again, out, dataset):
    before = visible(out)
    assert again("--overwrite", "--references", dataset / "labelsTs", "--label", "orgn") == 1
    assert visible(out) == before


def test_someones_own_labels_are_not_replaced(atlas_path, dataset, tmp_path, capsys):
    before = visible(labels := shutil.copytree(dataset / "labelsTs", tmp_path / "labels"))
    assert run("segment", atlas_path, dataset / "imagesTs", "--out", labels, "--overwrite") == 1
    assert "case4.nii.gz: exists already, and is no recorded output" in capsys.readouterr().err
    assert visible(labels) == before


@pytest.mark.parametrize("has_records", [True, False])
def test_a_corrected_result_is_not_replaced(again, out, capsys, has_records):
    if not has_records:
        shutil.rmtree(out / ".torchmpam")
    edit(out / "case4.nii.gz")
    before = visible(out)
    assert again("--overwrite") == 1
    assert "case4.nii.gz: exists already, and was edited" in capsys.readouterr().err
    assert visible(out) == before


@pytest.mark.parametrize("has_records", [True, False])
def test_a_cases_files_change_together_and_the_summaries_cover_the_folder(again, out, has_records):
    if not has_records:  # As version 0.5.0 left it.
        shutil.rmtree(out / ".torchmpam")
    assert again("--overwrite", "--mesh-format", "stl") == 0
    assert sorted(path.name for path in out.glob("meshes/*")) == ["case4.stl", "case5.ply"]
    assert list(results(out)) == ["case4", "case5"]
    assert "case5" in (out / "report.html").read_text(encoding="utf-8")


def test_a_failed_write_leaves_the_earlier_case_whole(again, out, dataset, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(segmenting, "write_surface", full)
    before = visible(out)
    assert again("--overwrite", "--start", dataset / "labelsTs") == 1
    assert visible(out) == before


def test_resuming_redoes_only_what_changed(again, out, dataset, tmp_path):
    scans = shutil.copytree(dataset / "imagesTs", tmp_path / "scans")
    edit(scans / "case5_0000.nii.gz")
    before = {path.name: path.stat().st_mtime_ns for path in out.glob("*.nii.gz")}
    assert again("--resume", scans=scans) == 0
    assert [name for name, time in before.items() if (out / name).stat().st_mtime_ns != time] == ["case5.nii.gz"]
    assert again("--resume", "--mesh-format", "obj") == 0
    assert (out / "meshes/case4.obj").exists()


def test_two_runs_into_one_folder_are_joined(atlas_path, dataset, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        codes = pool.map(lambda scan: run("segment", atlas_path, scan, "--out", tmp_path), dataset.glob("imagesTs/*"))
    assert list(codes) == [0, 0]
    assert sorted(results(tmp_path)) == ["case4", "case5"]


def test_a_change_that_a_killed_run_began_is_completed(tmp_path, monkeypatch):
    def write(text):
        with OutputFolder(tmp_path).replacing(Entry("pair"), overwrite=True) as stage:
            stage.mkdir()
            for name in "ab":
                (stage / name).write_text(text)

    def killed(_):
        raise KeyboardInterrupt

    write("old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputFolder, "_complete", killed)
        write("new")
    with OutputFolder(tmp_path).locked():
        assert visible(tmp_path) == {"a": b"new", "b": b"new"}


def test_a_record_cannot_name_a_file_elsewhere(out):
    record = next(out.glob(".torchmpam/entries/*"))
    record.write_text(json.dumps({"name": "case x", "files": {"../mine.nii": "0"}}))
    with pytest.raises(InputError, match="outside its folder"):
        list(OutputFolder(out).entries())


def test_a_second_training_in_one_folder_is_refused(tmp_path):
    with working_in(tmp_path), pytest.raises(InputError, match="another run"), working_in(tmp_path):
        pass
