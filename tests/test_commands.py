import csv
import os
import shutil
import subprocess
import sys

import pytest
from support import dice, results, run, table

from torchmpam import read_surface, read_volume
from torchmpam.cli import share_the_machine
from torchmpam.geometry import surface_to_mask


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "torchmpam", "--help"], capture_output=True, text=True
    )
    assert "segment" in done.stdout
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_segmenting_imports_nothing_that_only_training_needs(atlas_path, dataset, tmp_path):
    words = "segment", atlas_path, dataset / "imagesTs/case4_0000.nii.gz", "--out", tmp_path
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "torchmpam", *words], capture_output=True, check=True
    )
    imported = {line.split(b"|")[-1].strip().decode() for line in done.stderr.splitlines()}
    assert not imported & {
        "pytorch_lightning",
        "jsonargparse",
        "gpytoolbox",
        "matplotlib",
        "torch._dynamo",
        "highdicom",
    }


@pytest.mark.parametrize(("given", "threads"), [({"SLURM_CPUS_PER_TASK": "1"}, "1"), ({"OMP_NUM_THREADS": "7"}, "7")])
def test_threads_follow_the_jobs_limit_and_sleep_when_idle(monkeypatch, given, threads):
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr(os, "environ", given)
    share_the_machine()
    assert (given["OMP_NUM_THREADS"], given["OMP_WAIT_POLICY"]) == (threads, "PASSIVE")


def test_the_demo_trains_segments_and_reports(demo):
    assert [record["organs"]["organ"]["dice"] > 0.95 and record["status"] for record in results(demo).values()] == [
        "ok"
    ] * 3
    assert [(row["case"], row["structure"], float(row["volume_ml"])) for row in table(demo / "volumes.csv")] == [
        (case, name, each["volume_ml"])
        for case, record in results(demo).items()
        for name, each in record["organs"].items()
    ]


def test_the_demo_does_not_replace_what_is_not_its_own(tmp_path):
    (tmp_path / "data").mkdir()
    assert run("demo", "--out", tmp_path) == 1
    assert list(tmp_path.iterdir()) == [tmp_path / "data"]


def test_a_bad_scan_does_not_stop_a_batch_and_counts_as_a_failure(atlas_path, dataset, tmp_path, capsys):
    scans, out = shutil.copytree(dataset / "imagesTs", tmp_path / "scans"), tmp_path / "out"
    (scans / "case4_0000.nii.gz").write_text("not a scan")
    assert run("segment", atlas_path, scans, "--out", out) == 1
    assert {name: record["status"] for name, record in results(out).items()} == {"case4": "error", "case5": "ok"}
    assert "case4_0000.nii.gz: cannot be read" in capsys.readouterr().err
    mask, scan = read_volume(out / "case5.nii.gz"), read_volume(scans / "case5_0000.nii.gz")
    assert mask.same_grid(scan)
    assert [(row["structure"], row["volume_ml"] == "") for row in table(out / "volumes.csv")] == [
        ("organ", True),
        ("organ", False),
    ]
    assert dice(surface_to_mask(read_surface(out / "meshes/case5.ply"), scan), mask) > 0.9999

    assert run("evaluate", out, dataset / "labelsTs", "--label", "ORGAN", "--out", tmp_path / "scores.csv") == 0
    failed, found, mean = csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    assert (float(failed["dice"]), mean["assd"]) == (0, "inf")
    assert float(mean["dice"]) == pytest.approx(float(found["dice"]) / 2)
    assert float(found["dice"]) > 0.96


def test_outputs_are_replaced_only_on_request_and_inputs_never(atlas_path, dataset, tmp_path, capsys):
    scan = shutil.copy(dataset / "imagesTs/case4_0000.nii.gz", tmp_path / "<b>&.nii.gz")
    command = ("segment", atlas_path, scan, "--start", dataset / "labelsTs/case4.nii.gz", "--out")
    assert run(*command, tmp_path, "--overwrite") == 1
    assert "is an input" in capsys.readouterr().err
    assert [run(*command, tmp_path / "out", *more) for more in ([], [], ["--overwrite"])] == [0, 1, 0]
    assert "<b>&" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train nowhere --out a.mpam", "nowhere: no such file"),
        ("train {data} --label liver --out a.mpam", "no label 'liver'; choose from"),
        ("train {data} --label 5 --cases 1 --out a.mpam", "case1.nii.gz: does not contain"),
        ("train {data} --cases 9 --out a.mpam", "has 3 cases"),
        ("train {data} --cases 0 --out a.mpam", "must be positive"),
        ("train {data} --config none.yaml --out a.mpam", "none.yaml: no such file"),
        ("segment none.mpam {data}/imagesTs --out out", "none.mpam: no such file"),
        ("segment {data}/dataset.json {data}/imagesTs --out out", "cannot be read as an atlas"),
        ("segment {atlas} {data} --out out", "holds no scans"),
        ("evaluate {data}/labelsTs {data}/labelsTr", "has no reference"),
        ("evaluate {data}/labelsTs {data}/labelsTs --label 4", "does not contain"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(words, message, dataset, atlas_path, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(*words.format(data=dataset, atlas=atlas_path).split()) == 1
    (line,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("error: "))
    assert message in line
    assert not list(tmp_path.iterdir())


def test_inspect_shows_what_was_learned(atlas_path, tmp_path, capsys):
    assert run("inspect", atlas_path, "--out", tmp_path) == 0
    assert "Training scans:             3" in capsys.readouterr().out
    page = (tmp_path / "atlas.html").read_text(encoding="utf-8")
    assert (page.count("Appearance at"), page.count("Shape mode ")) == (3, 2)


def test_shards_in_batches_end_with_the_whole_folders_results(atlas_path, dataset, tmp_path):
    scans, out = shutil.copytree(dataset / "imagesTr", tmp_path / "scans"), tmp_path / "out"
    (scans / "case3_0000.nii.gz").write_text("not a scan")
    command = ("segment", atlas_path, scans, "--out", out, "--batch", 2, "--shard")
    assert run(*command, "2/2") == 0
    assert not (out / "results.json").exists()
    assert (run(*command, "3/2"), run(*command, "1/2")) == (1, 1)
    assert {name: each["status"] for name, each in results(out).items()} == {
        "case1": "ok",
        "case2": "ok",
        "case3": "error",
    }
    assert [row["case"] for row in table(out / "volumes.csv")] == ["case1", "case2", "case3"]
