"""One atlas for several structures."""

import csv
import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch
from support import QUICK, as_trimesh, config_file, dice, pose, results, run

from torchmpam import Atlas, InputError, Volume, progress, read_surface, read_volume, write_volume
from torchmpam.geometry import surface_to_mask
from torchmpam.geometry.distances import distances_to
from torchmpam.geometry.intersections import crossing_faces
from torchmpam.progress import silently
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.synthetic import STRUCTURES, synthetic_anatomy, write_synthetic_dataset
from torchmpam.runs.training import train
from torchmpam.segmentation.labelling import meetings
from torchmpam.training import DataConfig, ScanDataModule, TuningConfig
from torchmpam.training.building import Builder
from torchmpam.training.cache import Cache

COARSE = replace(QUICK, reference=replace(QUICK.reference, vertices=400, rounds=0), clustered_cases=1)


@pytest.fixture
def labelled(tmp_path):
    """Writes three cases, with the labels that a function makes of each one's number and true labels."""

    def write(change, **names):
        write_synthetic_dataset(folder := tmp_path / "data", 3, 0, whole=True)
        for number, path in enumerate(sorted(folder.glob("labelsTr/*"))):
            labels = read_volume(path, dtype=None)
            write_volume(labels.with_data(change(number, labels.data)), path)
        (folder / "dataset.json").write_text(json.dumps({"labels": {"background": 0} | (names or STRUCTURES)}))
        return DataConfig(str(folder))

    return write


def overlaps(result, truth, names=STRUCTURES):
    return [dice(result[name].mask, truth.with_data(truth.data == STRUCTURES[name])) for name in names]


def test_each_structure_is_a_sound_mesh_and_has_its_data_sets_value(anatomy, patient, found):
    assert found.labels.data.unique().tolist() == [0, 1, 2, 4]
    assert min(overlaps(found, patient[1])) > 0.9
    assert torch.equal(found.mask.data, found.labels.data > 0)
    for name in found:
        surface = found[name].surface
        assert (found[name].status, found[name].volume_ml) == (
            "ok",
            pytest.approx(float(surface.volume()) / 1000, rel=0.03),
        )
        assert surface.corresponds_to(anatomy[name.upper()].shape_prior.reference)
        assert as_trimesh(surface).is_volume
        assert not crossing_faces(surface).any()


def test_structures_that_touch_share_a_boundary(anatomy, found):
    assert anatomy.arrangement.touching.nonzero().tolist() == [[0, 1], [1, 0]]
    faces = [sum(len(voxels) for voxels, *_ in meetings(found.labels, gap)) for gap in (0, 1)]
    assert faces[0] > 20 * faces[1]
    first, second = (surface_to_mask(found[name].surface, found.labels).data for name in ("organ", "neighbour"))
    assert (first & second).sum() < 0.01 * second.sum()


@pytest.mark.parametrize("turn", [(0, 0, 3.1416), (0, 0, 1.5708), (0, 3.1416, 0), (1.5708, 0, 0), (0.3, -0.2, 2.2)])
def test_how_the_patient_lies_changes_nothing(anatomy, patient, found, turn):
    turned = anatomy.segment(Volume(patient[0].data, pose(turn, dtype=torch.float64) @ patient[0].affine))
    assert min(overlaps(turned, found.labels)) > 0.97


def test_threads_that_share_the_structures_find_the_same(anatomy, patient, three_threads, monkeypatch):
    result = anatomy.segment(patient[0])
    monkeypatch.setattr(progress, "_MOST_THREADS", 1)  # The search before them still rounds as on three threads.
    found = anatomy.segment(patient[0])
    assert (result.labels.data != found.labels.data).sum() < 1e-3 * found.mask.data.sum()
    assert not result.surface.vertices.requires_grad
    assert torch.get_num_threads() == 3


def test_an_absent_structure_is_not_found_and_the_others_are_unharmed(anatomy):
    scan, truth = synthetic_anatomy(11, lacking="twin")
    result = anatomy.segment(scan)
    assert (result["twin"].status, result["twin"].surface) == ("not_found", None)
    assert min(overlaps(result, truth, ["organ", "neighbour"])) > 0.93


def test_an_absent_structure_that_looks_like_its_neighbour_is_not_ok(anatomy):
    assert anatomy.segment(synthetic_anatomy(11, lacking="neighbour")[0])["neighbour"].status != "ok"


def test_thick_slices_that_cut_the_anatomy_are_segmented(anatomy):
    scan, truth = (each.crop((0, 0, 10), each.shape) for each in synthetic_anatomy(12, (2.0, 2.0, 8.0)))
    result = anatomy.segment(scan)
    assert result["organ"].truncated
    assert min(overlaps(result, truth)) > 0.85


def test_starts_and_points_go_by_structure(anatomy, patient, found):
    scan, truth = patient
    assert min(overlaps(anatomy.segment(scan, truth.with_data(truth.data.roll(2, 1))), truth)) > 0.9
    twin = found["twin"].surface
    point = (twin.vertices + 6 * twin.normals())[:1]
    for result in anatomy.segment_batch(
        [scan] * 2, [{"Organ": found["organ"].surface}, None], points=[{"twin": point}, point]
    ):
        assert distances_to(point, result["twin"].surface) < 1
        assert dice(result["organ"].mask, found["organ"].mask) > 0.98
    with pytest.raises(InputError, match="label map of their values"):
        anatomy.segment(scan, found.mask)
    with pytest.raises(InputError, match="needs one structure"):
        anatomy.shape_prior  # noqa: B018


def test_the_commands_work_by_structure(demo, tmp_path, capsys):
    record = results(demo)["case6"]
    assert {name: each["label"] for name, each in record["organs"].items()} == STRUCTURES
    assert record["dice"] == pytest.approx(sum(each["dice"] for each in record["organs"].values()) / 3, abs=1e-3)
    labels = read_volume(demo / "case6.nii.gz")
    twin = surface_to_mask(read_surface(demo / "meshes/case6.twin.ply"), labels)
    assert dice(twin, labels.with_data(labels.data == 4)) > 0.999

    assert run("evaluate", demo, demo / "anatomy/labelsTs", "--out", tmp_path / "scores.csv") == 0
    rows = csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    scores = {(row["case"], row["structure"]): float(row["dice"]) for row in rows}
    assert scores["case6", "twin"] == pytest.approx(record["organs"]["twin"]["dice"], abs=1e-4)
    assert scores["mean", "mean"] == pytest.approx(sum(scores["mean", name] for name in STRUCTURES) / 3)
    assert run("evaluate", demo / "data/labelsTs", demo / "anatomy/labelsTs") == 1
    assert "holds one structure, but the references have 3" in capsys.readouterr().err

    assert run("inspect", demo / "anatomy.mpam") == 0
    assert "organ and neighbour" in capsys.readouterr().out

    point = read_surface(demo / "meshes/case6.twin.ply").vertices[:1] + 4
    markups = {"markups": [{"coordinateSystem": "RAS", "controlPoints": [{"position": point[0].tolist()}]}]}
    (tmp_path / "case6.twin.mrk.json").write_text(json.dumps(markups))
    scan = demo / "anatomy/imagesTs/case6_0000.nii.gz"
    hints = "--points", tmp_path, "--start", demo / "anatomy/labelsTs"
    assert run("segment", demo / "anatomy.mpam", scan, *hints, "--out", tmp_path / "out") == 0
    assert distances_to(point, read_surface(tmp_path / "out/meshes/case6.twin.ply")) < 1


def test_a_folder_of_atlases_gives_one_label_map(demo, tmp_path):
    shutil.copy(demo / "organ.mpam", tmp_path / "first.mpam")
    other = Atlas.load(demo / "organ.mpam")
    other.only.summary.value = 7
    other.save(tmp_path / "second.mpam")
    assert run("segment", tmp_path, demo / "data/imagesTs/case6_0000.nii.gz", "--out", tmp_path / "out") == 0
    organs = results(tmp_path / "out")["case6"]["organs"]
    assert {name: each["label"] for name, each in organs.items()} == {"first": 1, "second": 7}
    assert dice(read_volume(tmp_path / "out/case6.nii.gz"), read_volume(demo / "data/labelsTs/case6.nii.gz")) > 0.95


def test_pieces_and_missing_labels_are_learned_and_specks_are_left_out(labelled, tmp_path, caplog):
    def change(number, labels):
        labels = labels.masked_fill(labels == 4, 1).masked_fill((labels == 2) & (number == 1), 0)
        labels[10:120:6, 20:30:6, 5:60:6] = 9
        return labels

    config = replace(COARSE, reference=QUICK.reference, tuning=replace(QUICK.tuning, steps=200))
    train(TrainingJob(labelled(change, pair=1, neighbour=2, specks=9), config, str(tmp_path / "a.mpam")))
    atlas, (scan, truth) = Atlas.load(tmp_path / "a.mpam"), synthetic_anatomy(11)
    assert "left out, being scattered, tiny or missing: specks" in caplog.text
    assert [(each.summary.name, each.summary.cases) for each in atlas.structures] == [("pair", 3), ("neighbour", 2)]
    pair = atlas.segment(scan)["pair"]
    assert len(pair.surface.topology.pieces) == 2
    assert dice(pair.mask, truth.with_data((truth.data == 1) | (truth.data == 4))) > 0.92


def test_a_prone_training_case_is_turned_and_is_no_oddity(labelled, caplog):
    data = ScanDataModule(labelled(lambda _, labels: labels))
    for path in (data.cases[1].label, *data.cases[1].images):
        volume = read_volume(path, dtype=None)
        write_volume(Volume(volume.data, pose((0, 0, torch.pi), dtype=torch.float64) @ volume.affine), path)
    *_, layout = Builder(data, COARSE, Cache(), silently).build()
    assert layout.turns.diagonal(dim1=1, dim2=2).round().tolist() == [[1, 1, 1], [-1, -1, 1], [1, 1, 1]]
    assert "check it" not in caplog.text


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda labels: torch.tensor([0, 4, 2, 3, 1])[labels.long()].byte(), "swapped"),
        (lambda labels: labels.roll(6, 1), "shifted"),
    ],
)
def test_a_case_whose_labels_are_swapped_or_shifted_is_named(labelled, caplog, mistake, words):
    data = ScanDataModule(labelled(lambda number, labels: mistake(labels) if number == 2 else labels))
    with caplog.at_level(logging.WARNING, "torchmpam"):
        Builder(data, COARSE, Cache(), silently).build()
    (message,) = (message for message in caplog.messages if words in message)
    assert message.startswith("case3: ")


def test_a_right_label_of_an_organ_full_of_gas_is_not_called_shifted(labelled, caplog):
    data = ScanDataModule(labelled(lambda _, labels: (labels == 1).byte(), organ=1))
    scan, label = read_volume(data.cases[2].images), read_volume(data.cases[2].label)
    write_volume(scan.with_data(scan.data - 1000 * label.data), data.cases[2].images[0])
    Builder(data, COARSE, Cache(), silently).build()
    assert "shifted" not in caplog.text


def test_separate_labels_are_cross_validated_by_structure(labelled, tmp_path):
    brief = replace(COARSE, tuning=TuningConfig(steps=2))
    config = config_file(tmp_path / "brief.yaml", brief)
    options = labelled(lambda _, labels: labels).dataset, "--separate", "--label", "twin", 1, "--config", config
    assert run("crossval", *options, "--cases", 2, "--folds", 2, "--true-pose", "--out", tmp_path / "cv") == 0
    summary = csv.DictReader((tmp_path / "cv/summary.csv").read_text(encoding="utf-8").splitlines())
    assert [row["structure"] for row in summary] == ["twin", "organ", "mean"]
    assert run("train", *options, "--cases", 1, "--out", tmp_path / "atlases") == 0
    assert Atlas.load(tmp_path / "atlases/anatomy.mpam").values == {"twin": 4, "organ": 1}
