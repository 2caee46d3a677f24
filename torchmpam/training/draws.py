"""Seeded random numbers that are the same on every device. They are stretches of one table, and so cost nothing."""

import math
import random
from functools import cache

import torch
from torch import Tensor

_LENGTH = 2**21


class Draws:
    """Deals normal and uniform numbers out in turn. They must not be changed in place."""

    def __init__(self, seed: int | str, device: torch.device) -> None:
        self.device, self._dealt = device, 0
        self._numbers = _table(device).narrow(1, random.Random(seed).randrange(_LENGTH), _LENGTH)

    def normal(self, *shape: int) -> Tensor:
        return self._next(self._numbers[0], shape)

    def uniform(self, *shape: int) -> Tensor:
        return self._next(self._numbers[1], shape)

    def index(self, size: int, *shape: int) -> Tensor:
        return (self.uniform(*shape) * size).long()

    def _next(self, numbers: Tensor, shape: tuple[int, ...]) -> Tensor:
        start, count = self._dealt % _LENGTH, math.prod(shape)
        self._dealt += count
        if start + count > _LENGTH:
            numbers = numbers.repeat(2 + count // _LENGTH)
        return numbers[start : start + count].view(shape)


@cache
def _table(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        rows = [draw(2 * _LENGTH, generator=generator, dtype=torch.float32) for draw in (torch.randn, torch.rand)]
        return torch.stack(rows).to(device)
