"""A tuning step's parts share no parameter. On a CPU, each finds its gradient in a thread of its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchmpam.geometry.precision import full_precision
from torchmpam.progress import in_threads, silently


class Part(NamedTuple):
    names: Sequence[str]
    """Of its losses."""
    module: nn.Module
    losses: Callable[[], Tensor]
    """``(N,)`` whose sum is minimised."""

    @property
    def parameters(self) -> list[Tensor]:
        return [each for each in self.module.parameters() if each.requires_grad]

    @full_precision()
    def run(self) -> tuple[Tensor, Tensor]:
        """The losses, and the flat gradient of their sum."""
        losses = self.losses()
        return losses.detach(), _flat(torch.autograd.grad(losses.sum(), self.parameters, materialize_grads=True))


@full_precision()
def run_parts(parts: Sequence[Part]) -> tuple[dict[str, Tensor], Tensor]:
    """All the parts' losses, and their sum, whose backward pass only hands the parameters their gradients."""
    parameters = _flat([each for part in parts for each in part.parameters])
    for_each = in_threads(silently) if parameters.is_cpu else silently
    losses, gradient = map(torch.cat, zip(*for_each(Part.run, parts, ""), strict=True))
    names, slope = [name for part in parts for name in part.names], parameters @ gradient
    return dict(zip(names, losses, strict=True)), losses.sum() + (slope - slope.detach())


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])
