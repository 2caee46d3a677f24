"""How long work goes through its cases: the caller decides whether that shows progress, or is shared among ranks."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_MOST_THREADS = 6  # Each holds a scan, and more would mostly wait for the interpreter.


class ForEach(Protocol):
    """Returns ``[work(item) for item in items]``; ``description`` says what is being done."""

    def __call__[Item, Result](
        self, work: Callable[[Item], Result], items: Sequence[Item], description: str
    ) -> list[Result]: ...


def silently[Item, Result](work: Callable[[Item], Result], items: Sequence[Item], description: str) -> list[Result]:
    """A :class:`ForEach` that shows nothing."""
    return [work(item) for item in items]


def with_progress[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], description: str
) -> list[Result]:
    """A :class:`ForEach` with a progress bar on standard error."""
    with progress_bar() as bar:
        return [work(item) for item in bar.track(items, description=description)]


def progress_bar(shown: bool = True) -> Progress:
    """The bar that all long work shows."""
    columns = TextColumn("{task.description:<27}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), disable=not shown, refresh_per_second=4)


def in_threads(for_each: ForEach) -> ForEach:
    """A :class:`ForEach` that gives each of torch's threads items of its own, which beats sharing small operations."""
    import torch

    def threaded[Item, Result](work: Callable[[Item], Result], items: Sequence[Item], description: str) -> list[Result]:
        threads = torch.get_num_threads()
        if (workers := min(threads, len(items), _MOST_THREADS)) <= 1:
            return for_each(work, items, description)
        pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,))
        try:
            return for_each(Future.result, [pool.submit(work, item) for item in items], description)
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)

    return threaded
