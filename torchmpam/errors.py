"""The error that users are meant to read."""

from collections.abc import Sequence

_MOST_LISTED = 20


class InputError(ValueError):
    """Something is wrong with what the user gave. The message names it and says how to fix it."""


def listed(names: Sequence[str]) -> str:
    """Names for a message, which stays readable however many there are."""
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {rest} more" * (rest > 0)
