import pytest
import torch
from torch.testing import assert_close

from torchmpam.training.draws import Draws, random_numbers
from torchmpam.training.gradients import Gradients, Part


def test_draws_are_independent_of_each_other_however_many_are_dealt(device):
    draws = Draws(random_numbers(0, device))
    rows = torch.stack([draw(1_500_000) for draw in (draws.normal, draws.normal, draws.uniform, draws.uniform)])
    assert_close(rows.cov().cpu(), torch.tensor([1, 1, 1 / 12, 1 / 12]).diag(), atol=0.01, rtol=0)
    assert draws.uniform(3, 2**21).mean().item() == pytest.approx(0.5, abs=0.01)


def test_each_step_gets_the_gradients_of_one_backward_pass(device, three_threads):
    layers, gradients = [torch.nn.Linear(4, size, device=device) for size in (1, 3)], Gradients()
    parameters = [each for layer in layers for each in layer.parameters()]

    def part(layer, seed):
        names, numbers = [f"{seed}.{row}" for row in range(layer.out_features)], random_numbers(seed, device)
        return Part(names, layer, lambda draws: layer(draws.normal(9, 4)).square().mean(0), numbers, layer)

    for step in range(3):
        parts = [part(layer, 2 * step + index) for index, layer in enumerate(layers)]
        expected = torch.cat([each.losses(Draws(each.numbers)) for each in parts])
        losses, total = gradients(parts)
        assert_close((torch.stack([*losses.values()]), total), (expected, expected.sum()))
        assert_close(torch.autograd.grad(3 * total, parameters), torch.autograd.grad(3 * expected.sum(), parameters))
