"""Positions in mm need all of float32's digits."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

_PRODUCTS = frozenset(
    {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "linear", "einsum", "tensordot", "cdist"}
)


@contextmanager
def full_precision() -> Iterator[None]:
    """Suspend autocast and TF32, either of which rounds a point a metre from the origin by up to half a mm or more.

    That holds in this thread alone, and also for the backward pass of what is computed here, whenever it runs.
    """
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            stack.enter_context(_WideProducts())
        yield


def recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """A function's result, without keeping its intermediate values: the backward pass makes them again."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(full_precision()(function), *arguments, use_reentrant=False, preserve_rng_state=False)


class _WideProducts(TorchFunctionMode):
    """Multiplies a GPU's float32 matrices in float64. TF32's own switch is the whole process's, so it is left alone."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func.__name__ in _PRODUCTS and not torch.is_autocast_enabled("cuda"):
            first = next(each for each in tree_leaves(args) if isinstance(each, Tensor))
            if first.is_cuda and first.dtype == torch.float32:
                return func(*tree_map_only(Tensor, Tensor.double, args), **kwargs or {}).float()
        return func(*args, **kwargs or {})
