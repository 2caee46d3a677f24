"""How long work goes through its cases: the caller decides whether that shows progress, or is shared among ranks."""

from collections.abc import Callable, Sequence
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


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
