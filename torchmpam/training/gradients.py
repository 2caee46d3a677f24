"""A tuning step's parts share no parameter. Each finds its own gradient, in a thread of its own or as a CUDA graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchmpam.geometry.precision import full_precision
from torchmpam.progress import in_threads, silently
from torchmpam.training.draws import Draws

_MOST_GRAPHS = 400  # Each holds megabytes.


class Part(NamedTuple):
    names: Sequence[str]
    """Of its losses."""
    module: nn.Module
    losses: Callable[[Draws], Tensor]
    """``(N,)`` whose sum is minimised."""
    numbers: Tensor
    """The random ones that it draws."""
    key: Hashable | None
    """Parts with equal keys differ only in their numbers. One that may wait for the host has none."""

    @property
    def parameters(self) -> list[Tensor]:
        return [each for each in self.module.parameters() if each.requires_grad]

    @full_precision()
    def run(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The losses, and the flat gradient of their sum."""
        losses = self.losses(Draws(numbers))
        gradients = torch.autograd.grad(losses.sum(), self.parameters, materialize_grads=True)
        return losses.detach(), _flat(gradients)


class Gradients:
    """Runs the parts of one step after another."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, tuple[Tensor, Tensor]]] = {}

    @full_precision()
    def __call__(self, parts: Sequence[Part]) -> tuple[dict[str, Tensor], Tensor]:
        """All the parts' losses, and their sum. Its backward pass only hands the parameters their gradients."""
        if parts[0].numbers.is_cuda:
            results = list(map(self._replayed, parts))
        else:
            results = in_threads(silently)(lambda part: part.run(part.numbers), parts, "")
        losses, gradient = map(torch.cat, zip(*results, strict=True))
        slope = _flat([each for part in parts for each in part.parameters]) @ gradient
        names = [name for part in parts for name in part.names]
        return dict(zip(names, losses, strict=True)), losses.sum() + (slope - slope.detach())

    def _replayed(self, part: Part) -> tuple[Tensor, Tensor]:
        """A part is thousands of small kernels, which take far longer to launch one by one than to run."""
        key = part.key, *(each.data_ptr() for each in part.parameters)
        if key not in self._graphs:
            is_new = part.key is None or key not in self._seen  # A first run fills caches, which waits for the host.
            if is_new or len(self._graphs) == _MOST_GRAPHS or torch.are_deterministic_algorithms_enabled():
                self._seen.add(key)
                return part.run(part.numbers)
            self._graphs[key] = self._recorded(part)
        graph, (losses, gradient) = self._graphs[key]
        self._numbers.copy_(part.numbers)
        graph.replay()
        return losses.clone(), gradient.clone()  # The graphs share their memory.

    def _recorded(self, part: Part) -> tuple[torch.cuda.CUDAGraph, tuple[Tensor, Tensor]]:
        if not self._graphs:
            self._numbers, self._pool = part.numbers.clone(), torch.cuda.graph_pool_handle()
        # Autograd ties the parameters to the trainer's stream, which a recording may not touch. So aliases stand in.
        runner, graph = nn.ModuleList([part.module]), torch.cuda.CUDAGraph()
        runner.forward = part.run
        aliases = {name: each.detach().requires_grad_(each.requires_grad) for name, each in runner.named_parameters()}
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            return graph, torch.func.functional_call(runner, aliases, self._numbers)


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])
