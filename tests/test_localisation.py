from dataclasses import replace
from itertools import repeat

import torch
from support import bean, dice, pose
from torch.testing import assert_close

from torchmpam.geometry.transforms import homogeneous
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.segmentation import segmenter
from torchmpam.segmentation.localisation import enclosing_pose


def test_an_enclosing_pose_grows_a_fit_about_its_centre():
    reference = bean()
    reference = reference.with_vertices(reference.vertices - reference.vertices.mean(0))
    fit = reference.transformed(pose(scale=0.7))
    centre, grown = fit.vertices.mean(0), reference.transformed(enclosing_pose(reference, fit))
    assert_close(grown.vertices - centre, 1.2 * (fit.vertices - centre), atol=1e-2, rtol=0)


@torch.no_grad()
def test_a_start_that_is_far_too_small_is_grown_until_it_holds_the_organ(atlas, unseen, result, monkeypatch):
    scan, truth = unseen
    small = homogeneous(0.3 * torch.eye(3), result.surface.vertices.mean(0) - torch.tensor([0, 0, 30]))
    monkeypatch.setattr(segmenter, "voted_poses", lambda *_: repeat(small))

    def located(larger):
        config = replace(atlas.config, convincing=0.9, nearby=0, elsewhere=0, larger=larger)
        own = replace(atlas.segmenter, config=config)
        (attempt,) = own.locate([own.subject(atlas.appearance_prior.scan(scan))])
        return dice(surface_to_mask(attempt.path[-1], truth), truth)

    assert located(0) < 0.85
    assert located(3) > 0.9
