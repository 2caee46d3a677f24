import json

import nibabel as nib
import pytest
import torch
from support import dice

from torchmpam import Atlas, InputError, read_surface, read_volume, write_volume
from torchmpam.cli import main
from torchmpam.geometry import surface_to_mask
from torchmpam.geometry.distances import closest_points
from torchmpam.geometry.intersections import crossing_faces
from torchmpam.io import Organ, read_mask, read_points
from torchmpam.io.labels import predicted_mask


def ball(mask, centre, radius):
    return (mask.points() - centre).norm(dim=-1) < radius


def test_islands_holes_and_leaks_go_and_the_rest_stays(demo, unseen):
    # The leak is into a neighbour of nearly the organ's intensity, which takes a fully tuned atlas to tell apart.
    atlas = Atlas.load(demo / "organ.mpam")
    result = atlas.segment(unseen[0])
    (scan, truth), vertices = unseen, result.surface.vertices
    leak = ball(truth, vertices[0], 16) & ~truth.data
    island = ball(truth, vertices[1] + 25 * result.surface.normals()[1], 8)
    holes = ball(truth, vertices[2], 16) & truth.data | ball(truth, vertices.mean(0), 7)
    refined = atlas.refine(scan, truth.with_data((truth.data | leak | island) & ~holes))
    assert dice(refined.mask, truth) > max(0.985, dice(result.mask, truth))
    assert refined.mask.data[leak | island].float().mean() < 0.1 < 0.9 < refined.mask.data[holes].float().mean()
    assert refined.surface.corresponds_to(result.surface)
    assert not crossing_faces(refined.surface).any()


def test_a_perfect_prediction_stays_and_a_shifted_one_is_overruled(atlas, unseen, result):
    scan, truth = unseen
    assert dice(atlas.refine(scan, truth).mask, truth) > 0.995
    assert (
        dice(atlas.refine(scan, truth.with_data(truth.data.roll(3, 1))).mask, truth) > dice(result.mask, truth) - 0.01
    )


@pytest.mark.parametrize(("theirs", "is_overruled"), [(0.05, True), (1.0, False)])
def test_a_fit_of_an_odd_shape_overrules_only_a_prediction_that_is_as_odd(
    atlas, unseen, monkeypatch, theirs, is_overruled
):
    monkeypatch.setattr("torchmpam.segmentation.verdict.plausibility", lambda *_: torch.tensor(0.05))
    monkeypatch.setattr("torchmpam.segmentation.refinement.shape_sign", lambda *_: torch.tensor(theirs))
    scan, truth = unseen
    shifted = truth.with_data(truth.data.roll(3, 1))
    refined = atlas.refine(scan, shifted).mask
    assert dice(refined, truth if is_overruled else shifted) > 0.95


@pytest.mark.parametrize("speck", [False, True])
def test_a_prediction_that_missed_the_organ_is_replaced(atlas, unseen, speck):
    scan, truth = unseen
    wrong = torch.zeros_like(truth.data)
    wrong[2:8, 2:8, 2:6] = speck
    assert dice(atlas.refine(scan, truth.with_data(wrong)).mask, truth) > 0.96


@pytest.mark.parametrize("kind", ["mask", "probability", "logit", "softmax", "logits", "five axes"])
def test_each_kind_of_network_output_gives_the_same_mask(kind, unseen, tmp_path):
    truth = unseen[1]
    logit = (2.0 * truth.data - 1) * (0.1 + 5 * torch.rand(truth.shape))
    both = torch.stack([-logit, logit], -1)
    values = {
        "mask": 7.0 * truth.data,
        "probability": logit.sigmoid(),
        "logit": logit,
        "softmax": both.softmax(-1),
        "logits": both,
        "five axes": both[..., None, :],
    }
    nib.save(nib.Nifti1Image(values[kind].numpy(), truth.affine.numpy()), tmp_path / "p.nii")
    in_memory = truth.with_data(values[kind].reshape(*truth.shape, -1).movedim(-1, 0))
    assert torch.equal(predicted_mask(in_memory).data, truth.data)
    assert torch.equal(read_mask(tmp_path / "p.nii", Organ(), truth, role="start").data, truth.data)


def test_the_command_matches_folders_and_needs_a_label_among_several(atlas_path, dataset, tmp_path, capsys):
    truth = read_volume(dataset / "labelsTs/case4.nii.gz")
    write_volume(truth.with_data(2 * truth.data + 5 * truth.data.flip(0) * (1 - truth.data)), tmp_path / "p/case4.nii")
    command = ["refine", *map(str, (atlas_path, dataset / "imagesTs", tmp_path / "p", "--out", tmp_path / "out"))]
    assert main(command) == 1
    assert "choose the organ's with --label" in capsys.readouterr().err
    assert main([*command, "--label", "2", "--overwrite"]) == 1
    records = json.loads((tmp_path / "out/results.json").read_text())
    assert records["case4"]["status"] == "ok"
    assert "has no prediction named case5" in records["case5"]["error"]
    assert dice(read_volume(tmp_path / "out/case4.nii.gz"), truth) > 0.99
    assert dice(surface_to_mask(read_surface(tmp_path / "out/meshes/case4.ply"), truth), truth) > 0.97


def markups(path, points, **fields):
    placed = [{"position": point} for point in points.tolist()] + [{"position": "", "positionStatus": "undefined"}]
    path.write_text(json.dumps({"markups": [{"type": "Fiducial", "controlPoints": placed, **fields}]}))
    return path


def test_markups_are_read_in_their_space_and_unit(tmp_path):
    points, path = torch.tensor([[1.0, 2, 3]]), tmp_path / "a.mrk.json"
    assert read_points(markups(path, points)).tolist() == [[-1, -2, 3]]
    microns = {"coordinateSystem": "ras", "coordinateUnits": ["um", "UCUM", "micrometer"]}
    assert torch.allclose(read_points(markups(path, 1000 * points, **microns)), points)
    for fields, cause in (({"coordinateSystem": "IJK"}, "in LPS or RAS"), ({"type": "ROI"}, "marks no boundary")):
        with pytest.raises(InputError, match=cause):
            read_points(markups(path, points, **fields))
    with pytest.raises(InputError, match=r"a point at \[nan"):
        read_points(markups(path, points * torch.nan))
    with pytest.raises(InputError, match="no placed point"):
        read_points(markups(path, points[:0]))


def test_boundary_points_correct_the_surface_near_them_alone(atlas, atlas_path, dataset, tmp_path):
    scan = dataset / "imagesTs/case4_0000.nii.gz"
    before = atlas.segment(read_volume(scan)).surface
    points = (before.vertices + 9 * before.normals())[:1]
    markups(tmp_path / "case4.mrk.json", points, coordinateSystem="RAS")
    assert main(["segment", *map(str, (atlas_path, scan, "--points", tmp_path, "--out", tmp_path / "out"))]) == 0
    after = read_surface(tmp_path / "out/meshes/case4.ply")
    far = after.vertices[(after.vertices - points).norm(dim=1) > 35]
    assert (points - closest_points(points, after)[0]).norm() < 1
    assert (far - closest_points(far, before)[0]).norm(dim=1).mean() < 0.2
    with pytest.raises(InputError, match="outside the scan"):
        atlas.segment(read_volume(scan), points=points + 5000)
