import json
from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import as_trimesh, dice, pose, reordered
from torch.testing import assert_close

from torchmpam import Atlas, InputError, Volume
from torchmpam.geometry import remesh
from torchmpam.geometry.intersections import crossing_faces
from torchmpam.priors import EnergyTerm
from torchmpam.runs.synthetic import synthetic_case
from torchmpam.segmentation import EvolutionConfig, evolve


def test_an_unseen_organ_is_found_as_a_sound_mesh(atlas, unseen, result):
    assert (result.status, result.truncated) == ("ok", False)
    assert dice(result.mask, unseen[1]) > 0.96
    assert as_trimesh(result.surface).is_volume
    assert not crossing_faces(result.surface).any()
    assert result.surface.corresponds_to(atlas.shape_prior.reference)
    assert result.volume_ml == pytest.approx(float(result.surface.volume()) / 1000, rel=0.01)


def test_every_device_and_a_reloaded_atlas_give_the_same_surface(atlas, unseen, result, device, tmp_path):
    atlas.save(tmp_path / "copy.mpam")
    copy = Atlas.load(tmp_path / "copy.mpam")
    assert copy.description() == atlas.description()
    vertices = copy.to(device).segment(unseen[0]).surface.vertices
    assert vertices.device.type == device.type
    assert (vertices.cpu() - result.surface.vertices).norm(dim=1).mean() <= (0 if device.type == "cpu" else 0.1)


@settings(max_examples=4)
@given(st.permutations(range(3)), st.sets(st.integers(0, 2)), st.tuples(*[st.floats(-2000, 2000)] * 3))
def test_axis_order_and_origin_change_nothing(atlas, unseen, result, order, flips, shift):
    scan = reordered(unseen[0], order, flips)
    moved = Volume(scan.data, pose((0, 0, 0), shift, dtype=torch.float64) @ scan.affine)
    assert dice(atlas.segment(moved).mask, reordered(result.mask, order, flips)) > 0.995


@pytest.mark.parametrize("turn", [(0.0, 0.35, 0.0), (0.95, 0.0, 0.0), (0.0, 0.0, 3.14), (0.0, 3.14, 0.0)])
def test_a_tilted_or_turned_patient_is_found(atlas, unseen, turn):
    tilted = Volume(unseen[0].data, pose(turn, dtype=torch.float64) @ unseen[0].affine)
    assert dice(atlas.segment(tilted).mask, unseen[1]) > 0.95


def test_an_organ_that_the_scan_cuts_is_completed(atlas, unseen, result):
    slices = unseen[1].data.any(0).any(0).nonzero()[:, 0]
    scan, mask = (each.crop((0, 0, int(slices[len(slices) // 3])), each.shape) for each in unseen)
    cut = atlas.segment(scan)
    assert cut.truncated
    assert dice(cut.mask, mask) > 0.95
    assert float(cut.surface.volume() / result.surface.volume()) == pytest.approx(1, abs=0.15)
    seen = scan.contains(cut.surface.vertices)
    assert cut.uncertainty[~seen].min() > 2 * cut.uncertainty[seen].median()


@pytest.mark.parametrize("content", ["constant", "noise", "other side", "tiny", "not CT"])
def test_a_scan_without_the_organ_gives_nothing(atlas, unseen, content):
    scan = {
        "constant": lambda scan: scan.with_data(torch.full(scan.shape, 100.0)),
        "not CT": lambda scan: scan.with_data(scan.data.clamp_min(-100) + 100),
        "noise": lambda scan: scan.with_data(100 * torch.randn(scan.shape)),
        "other side": lambda scan: scan.crop((0, 0, 0), (60, *scan.shape[1:])),
        "tiny": lambda scan: Volume(scan.data, torch.diag(torch.tensor([1e-3] * 3 + [1]))),
    }[content](unseen[0])
    result = atlas.segment(scan)
    assert (result.status, result.surface, result.volume_ml) == ("not_found", None, 0)
    assert 0 <= result.confidence < 0.5


def test_scattered_nans_do_no_harm_and_nothing_else_is_an_error(atlas, unseen):
    scan = unseen[0].to(torch.float32)
    holed = scan.with_data(scan.data.masked_fill(torch.rand(scan.shape) < 0.01, torch.nan))
    assert dice(atlas.segment(holed).mask, unseen[1]) > 0.96
    with pytest.raises(InputError, match="no finite voxel"):
        atlas.segment(scan.with_data(scan.data * torch.nan))


@pytest.mark.parametrize(
    "change", [lambda values: values + 1024, lambda values: ((values + 160) / 400).clamp(0, 1) * 255]
)
def test_ct_that_is_not_in_hu_is_an_error(atlas, unseen, change):
    with pytest.raises(InputError, match="not in HU"):
        atlas.segment(unseen[0].with_data(change(unseen[0].data.float())))


def test_a_scan_in_the_wrong_unit_is_refused(atlas, unseen):
    with pytest.raises(InputError, match="unit"):
        atlas.segment(Volume(unseen[0].data, torch.diag(torch.tensor([2000.0, 2000, 3000, 1]))))


@pytest.mark.parametrize("kind", ["surface", "other topology", "mask"])
def test_a_rough_start_is_refined(atlas, unseen, result, kind):
    start = result.surface.with_vertices(result.surface.vertices + 5)
    start = {
        "surface": start,
        "other topology": remesh(start, 500),
        "mask": unseen[1].with_data(unseen[1].data.roll(3, 0)),
    }
    assert dice(atlas.segment(unseen[0], start[kind]).mask, unseen[1]) > 0.96


def test_a_degenerate_start_is_refused(atlas, unseen, result):
    with pytest.raises(InputError, match="a start must"):
        atlas.segment(unseen[0], result.surface.with_vertices(0 * result.surface.vertices))


def test_a_users_own_term_is_minimised(atlas, unseen, result):
    floor = result.surface.vertices[:, 2].min() + 12

    class StayAbove(EnergyTerm):
        def energy(self, mesh, volume):
            return (floor - mesh.vertices[..., 2]).clamp_min(0).square().sum(-1)

    surface = atlas.segment(unseen[0], result.surface, terms=[StayAbove()]).surface
    assert surface.vertices[:, 2].min() > floor - 2
    assert_close(surface.vertices[:, 2].max(), result.surface.vertices[:, 2].max(), atol=1.5, rtol=0)


def test_evolution_moves_towards_the_fittest_pose(atlas):
    shape, config = atlas.shape_prior, EvolutionConfig(generations=12)
    target = shape.reference.transformed(pose((0.1, 0, -0.1), (6, -5, 4), 1.1)).vertices
    found = evolve(
        shape, torch.eye(4), lambda points, _: (points - target[: points.shape[1]]).norm(dim=-1).mean(-1), config
    )
    assert (found.vertices - target).norm(dim=1).mean() < 0.25 * (shape.mean - target).norm(dim=1).mean()


def test_an_atlas_holds_nothing_that_names_its_scans(atlas_path, dataset):
    with safe_open(atlas_path, "pt") as file:
        text = json.dumps(file.metadata())
    assert not any(word in text for word in ("case1", ".nii", dataset.name))


@pytest.mark.parametrize(
    ("damage", "cause"), [("cut", "cannot be read as an atlas"), ("foreign", "another program"), ("newer", "upgrade")]
)
def test_a_bad_atlas_file_is_refused_by_name(atlas_path, tmp_path, damage, cause):
    path = tmp_path / "bad.mpam"
    save_file(load_file(atlas_path), path, {"torchmpam": '{"version": 99}'} if damage == "newer" else None)
    if damage == "cut":
        path.write_bytes(atlas_path.read_bytes()[:50_000])
    with pytest.raises(InputError, match=f"bad.mpam: .*{cause}"):
        Atlas.load(path)


def test_a_batch_gives_what_each_scan_gives_alone(atlas, unseen, result, device):
    scan, truth = unseen
    other = synthetic_case(11, (2.5, 2.5, 4.0))[0]
    empty, positive = scan.crop((0, 0, 0), (15, 100, 63)), scan.with_data(scan.data.clamp_min(0))
    scans, starts = [other, empty, scan, positive, scan], [None, None, truth, None, None]
    batch = deepcopy(atlas).to(device).segment_batch(scans, starts)
    assert [each.status for each in batch] == ["ok", "not_found", "ok", "not_found", "ok"]
    for found, alone in zip(batch[::2], (atlas.segment(other), atlas.segment(scan, truth), result), strict=True):
        assert (found.surface.vertices.cpu() - alone.surface.vertices).norm(dim=1).mean() < 0.1
