import pytest
import torch
from support import ellipsoid
from torch.testing import assert_close

from torchmpam.geometry.volume import VolumeBatch, world_grid
from torchmpam.priors.appearance.rays import RayConfig, cast_rays
from torchmpam.training.augmentation import AugmentationConfig, Lesions
from torchmpam.training.draws import Draws

RADIUS = 30.0


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_a_lesion_darkens_only_the_organ_and_only_for_its_share_of_the_rays(share):
    surface = ellipsoid((RADIUS,) * 3, 2)
    grid, count = world_grid(surface.vertices, 1.0, 20.0), len(surface.vertices)
    mask = grid.with_data((grid.points().norm(dim=-1) < RADIUS).float())
    organ = torch.ones(count, 1)
    places = cast_rays(surface.vertices, surface.normals(), 1.0, 7, RayConfig()).flatten(1, 2)
    values = torch.ones(*places.shape[:-1], 1)

    chosen, outside = int(share * count), places.norm(dim=-1) > RADIUS + 2
    struck = (each[None, :chosen] for each in (surface.vertices, surface.normals(), organ))
    lesions = Lesions.under(*struck, torch.tensor([RADIUS]), Draws(0, places.device))
    change = lesions.pasted(values[None], places[None], VolumeBatch([mask]), 1.0)[0] - values
    assert -1.5 <= change.min() <= change.max() <= 0
    assert_close(change[outside], torch.zeros_like(change[outside]))
    assert not change[chosen:].any()
    assert (change[:chosen].flatten(1).amin(1) < -0.1).sum() >= 0.8 * chosen


def test_contrast_varies_more_for_under_four_scans():
    gains = [AugmentationConfig(gain=0.2).suited(cases, is_ct=True).gain for cases in (1, 2, 4, 14)]
    assert gains == pytest.approx([0.4, 0.2 * 2**0.5, 0.2, 0.2])
