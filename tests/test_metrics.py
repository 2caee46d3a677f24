import math
import runpy

import numpy as np
import pytest
import torch
from scipy import ndimage
from support import bean, ellipsoid, oblique_grid

from torchmpam import Volume
from torchmpam.geometry import surface_to_mask
from torchmpam.metrics import score


@pytest.fixture
def masks():
    """Both have holes, and reach the edge of the grid."""
    grid = oblique_grid((40, 22, 26))
    clean = [surface_to_mask(surface, grid) for surface in (bean(), ellipsoid())]
    return [grid.with_data(mask.data & (torch.rand(grid.shape) > 0.01)) for mask in clean]


def test_distances_match_a_naive_search(masks, device):
    borders = [
        mask.to(torch.float64).points()[
            mask.data.numpy() & ~ndimage.binary_erosion(mask.data, ndimage.generate_binary_structure(3, 2))
        ]
        for mask in masks
    ]
    table = torch.cdist(*borders)
    distances = torch.cat([table.amin(0), table.amin(1)]).numpy()
    scores = score(*(mask.to(device) for mask in masks), tolerance=3.0)
    expected = [distances.mean(), np.sqrt((distances**2).mean()), np.percentile(distances, 95), distances.max()]
    assert [scores.assd, scores.rmsd, scores.hd95, scores.msd] == pytest.approx(expected, abs=1e-5)
    assert scores.surface_dice == pytest.approx((distances <= 3).mean())


def test_scores_agree_with_the_independent_scorer(masks, shared):
    theirs = runpy.run_path(str(shared / "tools" / "score.py"))["score"](
        *map(np.asarray, masks), masks[0].affine.numpy()
    )
    ours = score(*masks)._asdict()
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs)


def test_overlap_of_a_half():
    whole, half = (Volume((torch.arange(8) < size).expand(4, 4, 8), torch.eye(4)) for size in (8, 4))
    scores = score(half, whole)
    assert (scores.dice, scores.voe, scores.srvd) == pytest.approx((2 / 3, 50, -50))


def test_an_empty_mask_fails_unless_the_other_is_empty_too(masks):
    empty = masks[0].with_data(torch.zeros(masks[0].shape))
    assert score(empty, masks[1])[::4] == score(masks[1], empty)[::4] == (0, math.inf)
    assert math.isnan(score(empty, empty).dice)
