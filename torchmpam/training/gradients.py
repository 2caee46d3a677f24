"""A tuning step's parts share no parameter, so on a CPU each has a thread of its own."""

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

    def differentiated(self, total: Tensor) -> Tensor:
        """The same number, whose backward pass only hands the parameters the gradients that are found here."""
        gradients = torch.autograd.grad(total, self.parameters, materialize_grads=True)
        slope = _flat(self.parameters) @ _flat(gradients)
        return total.detach() + (slope - slope.detach())


def run_parts(parts: Sequence[Part]) -> tuple[dict[str, Tensor], Tensor]:
    """All the parts' losses, and their sum.

    The first part is the longest. Its backward pass is left to the caller's, which has all the threads, and the others
    do theirs beside its forward pass.
    """

    @full_precision()
    def run(part: Part) -> tuple[Tensor, Tensor]:
        losses = part.losses()
        return losses.detach(), losses.sum() if part is parts[0] else part.differentiated(losses.sum())

    for_each = in_threads(silently) if parts[0].parameters[0].is_cpu else silently
    losses, totals = zip(*for_each(run, parts, ""), strict=True)
    names = [name for part in parts for name in part.names]
    return dict(zip(names, torch.cat(losses), strict=True)), torch.stack(totals).sum()


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])
