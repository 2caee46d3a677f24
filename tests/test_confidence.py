import pytest
import torch
from support import dice, ellipsoid, pose
from torch.testing import assert_close

from torchmpam import Volume
from torchmpam.segmentation.confidence import Signs, _worst_patch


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
        pytest.param((1.0, 0.9, 0.9), "ok", id="as expected"),
        pytest.param((0.4, 1.0, 0.9), "doubtful", id="a noisy scan"),
        pytest.param((1.0, 0.9, 0.4), "doubtful", id="a leak"),
        pytest.param((1.0, 0.3, 0.4), "not_found", id="a look-alike"),
    ],
)
def test_the_weakest_sign_decides_and_confidence_agrees(signs, status):
    assert Signs(*signs).status == status
    assert (Signs(*signs).confidence > 0.5) == (status == "ok")


def test_less_is_expected_of_an_atlas_of_fewer_scans():
    own = [Signs(0.7, 0.9, 0.6)]
    one, many = Signs.expected(own, 1), Signs.expected(own, 100)
    assert one.context < many.context < own[0].context
    assert one.patch < many.patch < own[0].patch


@pytest.fixture(scope="module")
def halved(atlas, unseen):
    """The result when even tissue hides the organ's upper half, which leaves a clean edge in the wrong place."""
    scan, truth = unseen
    slices, voxels = truth.data.any(0).any(0).nonzero()[:, 0], scan.data.clone()
    voxels[..., slices[len(slices) // 2] : slices[-1] + 3] = 40
    return atlas.segment(scan.with_data(voxels))


def test_a_clean_edge_in_the_wrong_place_lowers_the_confidence(halved, unseen, result):
    assert dice(halved.mask, unseen[1]) < 0.8
    assert halved.confidence < result.confidence - 0.05


@pytest.mark.xfail(reason="half an organ with a clean edge all round can pass; see the limits in README.md")
def test_a_clean_edge_in_the_wrong_place_is_not_ok(halved):
    assert halved.status != "ok"


def test_a_better_boundary_wins_among_fits_whose_context_is_as_expected():
    assert Signs(0.7, 1.0).merit > Signs(0.66, 1.3).merit > Signs(0.9, 0.4).merit


def signs_with(atlas, scan, surface):
    segmenter = atlas.segmenter
    return segmenter.signs(segmenter.placed([segmenter.subject(atlas.appearance_prior.scan(scan))], [surface]))[0]


@torch.no_grad()
def test_a_pole_alone_is_found_but_with_less_credit_than_the_whole(atlas, unseen, result, monkeypatch):
    scan, truth = unseen
    slices = truth.data.any(0).any(0).nonzero()[:, 0]
    pole = scan.crop((0, 0, 0), (*scan.shape[:2], int(slices[2 * len(slices) // 5])))
    whole, part = (signs_with(atlas, each, result.surface) for each in (scan, pole))
    monkeypatch.setattr("torchmpam.segmentation.confidence._LEAST_CREDIT", 1.0)
    assert whole == signs_with(atlas, scan, result.surface)
    assert part.context < 0.85 * signs_with(atlas, pole, result.surface).context
    assert part.status != "not_found"


@torch.no_grad()
def test_a_patient_turned_just_past_the_limit_keeps_the_organ(atlas, unseen, result):
    matrix = pose(turn=(0.95, 0.0, 0.0))
    scan = Volume(unseen[0].data, matrix.double() @ unseen[0].affine)
    assert signs_with(atlas, scan, result.surface.transformed(matrix)).status != "not_found"
