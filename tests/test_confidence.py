from dataclasses import replace

import pytest
from support import dice

from torchmpam import Atlas
from torchmpam.geometry import mask_to_surface
from torchmpam.runs.synthetic import synthetic_case
from torchmpam.segmentation.verdict import ConfidenceConfig, Signs, Verdict


@pytest.mark.parametrize(
    ("signs", "status"),
    [
        pytest.param(Signs(0.9, 0.8, 0.95, 1.0), "ok", id="as expected"),
        pytest.param(Signs(0.8, 0.8, 0.3, 1.0), "doubtful", id="a noisy scan"),
        pytest.param(Signs(0.4, 0.8, 0.8, 1.0), "doubtful", id="a leak"),
        pytest.param(Signs(0.9, 0.8, 0.95, 0.1), "doubtful", id="an odd shape"),
        pytest.param(Signs(0.3, 0.05, 1.0, 1.0), "not_found", id="a look-alike"),
    ],
)
def test_each_sign_can_cast_doubt_and_confidence_agrees(signs, status):
    verdict = Verdict.of(signs, ConfidenceConfig())
    assert verdict.status == status
    assert (verdict.confidence >= 0.5) == (status == "ok")


@pytest.mark.parametrize(("seed", "hidden"), [(10, 0.5), (12, 0.5), (15, 0.5), (18, 0.4), (19, 0.4)])
def test_part_of_an_organ_with_a_clean_edge_is_not_ok_but_the_whole_is(atlas_path, seed, hidden):
    atlas, (scan, truth) = Atlas.load(atlas_path), synthetic_case(seed)
    slices, voxels, visible = truth.data.any(0).any(0).nonzero()[:, 0], scan.data.clone(), truth.data.clone()
    cut = slice(slices[-int(hidden * len(slices))], slices[-1] + 3)
    voxels[..., cut], visible[..., cut] = 40, False
    whole, found = atlas.segment_batch([scan, scan.with_data(voxels)])
    assert whole.status == "ok"
    assert found.status != "ok"

    # That search may restore what is hidden. The last stage alone cannot reach it.
    atlas.config = replace(atlas.config, stages=atlas.config.stages[-1:])
    part = atlas.segment(scan.with_data(voxels), mask_to_surface(truth.with_data(visible), 1000))
    assert dice(part.mask, truth) < 0.8
    assert part.status != "ok"


def test_a_pole_alone_is_found(atlas, unseen):
    slices = unseen[1].data.any(0).any(0).nonzero()[:, 0]
    scan, truth = (each.crop((0, 0, 0), (*each.shape[:2], int(slices[2 * len(slices) // 5]))) for each in unseen)
    assert dice(atlas.segment(scan).mask, truth) > 0.93
