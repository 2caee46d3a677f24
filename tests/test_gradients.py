import pytest
import torch
from torch.testing import assert_close

from torchmpam.training.draws import Draws
from torchmpam.training.gradients import Part, run_parts


def test_draws_are_independent_of_each_other_however_many_are_dealt(device):
    draws = Draws(0, device)
    rows = torch.stack([draw(1_500_000) for draw in (draws.normal, draws.normal, draws.uniform, draws.uniform)])
    assert_close(rows.cov().cpu(), torch.tensor([1, 1, 1 / 12, 1 / 12]).diag(), atol=0.01, rtol=0)
    assert draws.uniform(3, 2**21).mean().item() == pytest.approx(0.5, abs=0.01)


def test_parts_side_by_side_get_the_gradients_of_one_backward_pass(device, three_threads):
    layers, inputs = [torch.nn.Linear(4, size, device=device) for size in (1, 3)], torch.randn(9, 4, device=device)
    parameters = [each for layer in layers for each in layer.parameters()]
    parts = [
        Part(names, layer, lambda layer=layer: layer(inputs).square().mean(0))
        for names, layer in zip(("a", "bcd"), layers, strict=True)
    ]
    expected, (losses, total) = torch.cat([each.losses() for each in parts]), run_parts(parts)
    assert_close((losses, total), (dict(zip("abcd", expected, strict=True)), expected.sum()))
    assert_close(torch.autograd.grad(3 * total, parameters), torch.autograd.grad(3 * expected.sum(), parameters))
