"""Positions in mm need all of float32's digits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """Suspend autocast and TF32, either of which rounds a point a metre from the origin by up to half a mm or more."""
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False))
        if (matmul := torch.backends.cuda.matmul).fp32_precision == "tf32":
            # Torch has two switches for TF32, and raises an error once they are mixed; so use the one that was used.
            try:
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            except RuntimeError:
                stack.callback(setattr, matmul, "fp32_precision", "tf32")
                matmul.fp32_precision = "ieee"
        yield
