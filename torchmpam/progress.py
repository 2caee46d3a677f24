"""How long work goes through its cases: the caller decides whether that shows progress, or is shared among ranks."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class ForEach(Protocol):
    """Returns ``[work(item) for item in items]``; ``description`` says what is being done."""

    def __call__(self, work: Callable[[Item], Result], items: Sequence[Item], description: str) -> list[Result]: ...


def silently(work: Callable[[Item], Result], items: Sequence[Item], description: str) -> list[Result]:
    """A :class:`ForEach` that shows nothing."""
    return [work(item) for item in items]


def with_progress(work: Callable[[Item], Result], items: Sequence[Item], description: str) -> list[Result]:
    """A :class:`ForEach` with a progress bar on standard error."""
    from rich.console import Console
    from rich.progress import track

    return [work(item) for item in track(items, f"{description:<28}", console=Console(stderr=True))]
