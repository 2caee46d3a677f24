"""Processes for the slow work of building. Its small operations, in threads, mostly wait for the interpreter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from loky import ProcessPoolExecutor

from torchmpam.progress import MOST_THREADS

_IDLE_SECONDS = 120  # After which a worker ends, as it should if its parent was killed.


@contextmanager
def workers() -> Iterator[Callable[..., Any]]:
    """An ``operator.call`` that runs in another process. There is one for each thread of :func:`in_threads`."""
    count = min(torch.get_num_threads(), MOST_THREADS)
    pool = ProcessPoolExecutor(count, timeout=_IDLE_SECONDS, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield lambda *arguments, **options: pool.submit(*arguments, **options).result()
    finally:
        pool.shutdown(kill_workers=True)
