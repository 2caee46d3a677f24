import pytest
import torch
from torch.autograd import gradcheck
from torch.testing import assert_close

from torchmpam.geometry import pairwise


@pytest.fixture(autouse=True)
def tiny_tiles(monkeypatch):
    monkeypatch.setattr(pairwise, "_CPU_TILE", 40)


@pytest.fixture
def clouds(device):
    """Far from the origin, where expanding a squared distance would lose its digits."""
    return [1e4 + torch.randn(2, count, 3, dtype=torch.float64, device=device) for count in (11, 6)]


def logits(x, y, sigma):
    return -(x[..., None, :] - y[..., None, :, :]).square().sum(-1) / (2 * sigma**2)


def test_kernel_sum_matches_the_whole_matrix(clouds):
    values = torch.randn_like(clouds[1])
    assert_close(pairwise.kernel_sum(*clouds, values, 0.8), logits(*clouds, 0.8).exp() @ values)
    inputs = [each.requires_grad_() for each in (*clouds, values)]
    assert gradcheck(lambda *tensors: pairwise.kernel_sum(*tensors, 0.8), inputs, atol=1e-4)


def test_soft_matches_match_the_whole_matrix(clouds):
    probabilities, matches = logits(*clouds, 0.8).softmax(-1), pairwise.soft_matches(*clouds, 0.8)
    assert_close(matches.counts, probabilities.sum(-2))
    assert_close(matches.sums, probabilities.mT @ clouds[0])
    assert_close(matches.log_likelihood, logits(*clouds, 0.8).logsumexp(-1).sum(-1))
    assert gradcheck(lambda x, y: pairwise.soft_matches(x, y, 0.8), [(each - 1e4).requires_grad_() for each in clouds])


def test_nearest_is_right_in_float32(clouds):
    x, y = (each.float() for each in clouds)
    assert torch.equal(pairwise.nearest(x, y), logits(x.double(), y.double(), 1).argmax(-1))


def test_each_prefix_of_the_spread_order_is_even():
    points = torch.linspace(0, 1, 65)[:, None]
    order = pairwise.spread_order(points, 65)
    assert sorted(order.tolist()) == list(range(65))
    assert sorted(order[:5].tolist()) == [0, 16, 32, 48, 64]
