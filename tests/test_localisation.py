from dataclasses import replace
from itertools import repeat
from types import SimpleNamespace

import pytest
import torch
from support import bean, dice, pose
from torch.testing import assert_close

from torchmpam import Volume
from torchmpam.geometry.transforms import homogeneous, transform_points
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.priors.appearance.context import Whereabouts
from torchmpam.segmentation import segmenter
from torchmpam.segmentation.localisation import resized, voted_poses
from torchmpam.segmentation.verdict import Verdict


@pytest.fixture
def located(atlas, unseen, result, monkeypatch):
    """The Dice of the coarse fit, if the only vote is for a size, some mm above the organ's centre."""
    scan, truth = unseen

    @torch.no_grad()
    def from_start(size, above, **settings):
        start = homogeneous(size * torch.eye(3), result.surface.vertices.mean(0) + torch.tensor([0, 0, above]))
        monkeypatch.setattr(segmenter, "voted_poses", lambda *_: repeat(start))
        own = replace(atlas.segmenter, config=replace(atlas.config, nearby=0, elsewhere=0, **settings))
        (attempt,) = own.locate([own.subject(atlas.appearance_prior.scan(scan))])
        return dice(surface_to_mask(attempt.path[-1], truth), truth)

    return from_start


def test_a_resized_pose_scales_a_surface_about_its_centre():
    reference = bean()
    reference = reference.with_vertices(reference.vertices - reference.vertices.mean(0))
    before, after = (reference.transformed(each).vertices for each in (pose(), resized(pose(), 1.2)))
    assert_close(after - before.mean(0), 1.2 * (before - before.mean(0)), atol=1e-2, rtol=0)


@pytest.mark.parametrize(("patient", "organ"), [(1 / 1.2, 0.75), (1.0, 1.1), (1.2, 1.35)])
def test_the_voted_pose_is_found_by_a_model_that_knows_a_patient_only_with_probes_to_match(patient, organ):
    truth, radius = pose(shift=(10.0, -5.0, 20.0), scale=organ), 30.0
    scan = Volume(torch.zeros(30, 30, 30), homogeneous(10 * torch.eye(3), torch.full((3,), -150.0)))

    def survey(levels, points, warp=None):
        position = transform_points(truth.inverse(), points) / radius
        near, is_lost = 5 * (2 - position.norm(dim=-1)), warp is not None and abs(warp[0, 0] - patient) > 0.01
        return Whereabouts(position + is_lost * torch.randn_like(position), torch.full_like(near, -3), near, near)

    voted = next(voted_poses(SimpleNamespace(survey=survey), [scan], radius))
    assert_close(voted, truth, atol=0.01, rtol=0.001)


def test_a_start_that_is_far_too_small_is_grown_until_it_holds_the_organ(located):
    assert located(0.3, -30, convincing=0.9, larger=0) < 0.85
    assert located(0.3, -30, convincing=0.9) > 0.9


def test_a_start_that_takes_in_a_neighbour_begins_again_smaller(located):
    assert located(1.5, 15, convincing=0) < 0.85
    assert located(1.5, 15, larger=0) > 0.9


@pytest.mark.parametrize(
    ("signs", "starts"),
    [
        ((0.9, 1.0, 1.0, 1.0), 1),
        ((0.75, 1.0, 1.0, 1.0), 2),
        ((0.6, 1.5, 1.0, 1.0), 3),  # Only the size is in doubt.
        ((0.9, 1.0, 1.0, 0.6), 3),
        ((0.6, 0.58, 1.0, 1.0), 8),
        ((0.6, 1.5, 0.3, 1.0), 8),
        ((0.1, 0.1, 0.1, 1.0), 7),  # There is nothing to enlarge.
    ],
)
@torch.no_grad()
def test_starts_are_tried_only_for_what_is_in_doubt_and_the_first_wins_ties(atlas, unseen, monkeypatch, signs, starts):
    attempts = []

    def barely_improving(self, new):
        attempts.extend(new)
        return [Verdict(signs[0] * 1.001 ** len(attempts), *signs[1:])]

    monkeypatch.setattr(segmenter.Segmenter, "verdicts", barely_improving)
    (best,) = atlas.segmenter.locate([atlas.segmenter.subject(atlas.appearance_prior.scan(unseen[0]))])
    assert len(attempts) == starts
    assert best is attempts[0]
