import pytest
import torch
from support import dice, ellipsoid, pose
from torch.testing import assert_close

from torchmpam import Volume
from torchmpam.runs.synthetic import synthetic_case
from torchmpam.segmentation.signs import Signs, _worst_patch
from torchmpam.segmentation.verdict import Verdict


def test_the_worst_patch_is_the_least_local_mean_in_view():
    places = ellipsoid((1.0, 1.0, 1.0), 2).vertices
    values, visible = torch.rand(2, len(places)), torch.stack([places[:, 2] > 0, places[:, 0] < 2])
    weights = (-torch.cdist(places, places).square() / (2 * 0.6**2)).exp()
    naive = [
        (weights[seen][:, seen] @ own[seen] / weights[seen][:, seen].sum(1)).min()
        for own, seen in zip(values, visible, strict=True)
    ]
    assert_close(_worst_patch(values, visible, places), torch.stack(naive))


@pytest.mark.parametrize(
    ("signs", "status"),
    [
        pytest.param((1.0, 0.9, 0.9, 1.0), "ok", id="as expected"),
        pytest.param((0.4, 1.0, 0.9, 1.0), "doubtful", id="a noisy scan"),
        pytest.param((1.0, 0.9, 0.4, 1.0), "doubtful", id="a leak"),
        pytest.param((1.0, 0.9, 0.9, 0.2), "doubtful", id="an odd shape"),
        pytest.param((1.0, 0.3, 0.4, 1.0), "not_found", id="a look-alike"),
    ],
)
def test_the_weakest_sign_decides_and_confidence_agrees(signs, status):
    assert Verdict(*signs).status == status
    assert (Verdict(*signs).confidence > 0.5) == (status == "ok")


def test_less_is_expected_of_an_atlas_of_fewer_scans():
    own = [Signs(0.7, 0.9, 0.6)]
    one, many = Signs.expected(own, 1), Signs.expected(own, 100)
    assert one.context < many.context < own[0].context
    assert one.patch < many.patch < own[0].patch


@pytest.mark.parametrize(("seed", "hidden"), [(10, 0.5), (12, 0.5), (15, 0.5), (18, 0.4), (19, 0.4)])
def test_part_of_an_organ_with_a_clean_edge_is_not_ok_but_the_whole_is(atlas, seed, hidden):
    scan, truth = synthetic_case(seed)
    slices, voxels = truth.data.any(0).any(0).nonzero()[:, 0], scan.data.clone()
    voxels[..., slices[-int(hidden * len(slices))] : slices[-1] + 3] = 40
    whole, part = atlas.segment_batch([scan, scan.with_data(voxels)])
    assert dice(part.mask, truth) < 0.8
    assert part.status != "ok"
    assert whole.status == "ok"


def test_a_better_boundary_wins_among_fits_whose_context_is_as_expected():
    assert Verdict(0.7, 1.0, 1, 1).merit > Verdict(0.66, 1.3, 1, 1).merit > Verdict(0.9, 0.4, 1, 1).merit


def verdict_on(atlas, scan, surface):
    segmenter = atlas.segmenter
    return segmenter.verdicts(segmenter.placed([segmenter.subject(atlas.appearance_prior.scan(scan))], [surface]))[0]


@torch.no_grad()
def test_a_pole_alone_is_found_but_with_less_credit_than_the_whole(atlas, unseen, result, monkeypatch):
    scan, truth = unseen
    slices = truth.data.any(0).any(0).nonzero()[:, 0]
    pole = scan.crop((0, 0, 0), (*scan.shape[:2], int(slices[2 * len(slices) // 5])))
    whole, part = (verdict_on(atlas, each, result.surface) for each in (scan, pole))
    monkeypatch.setattr("torchmpam.segmentation.signs._LEAST_CREDIT", 1.0)
    assert whole == verdict_on(atlas, scan, result.surface)
    assert part.context < 0.85 * verdict_on(atlas, pole, result.surface).context
    assert part.status != "not_found"


@torch.no_grad()
def test_a_patient_turned_just_past_the_limit_keeps_the_organ(atlas, unseen, result):
    matrix = pose(turn=(0.95, 0.0, 0.0))
    scan = Volume(unseen[0].data, matrix.double() @ unseen[0].affine)
    assert verdict_on(atlas, scan, result.surface.transformed(matrix)).status != "not_found"
