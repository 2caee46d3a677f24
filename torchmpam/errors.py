"""The error that users are meant to read."""


class InputError(ValueError):
    """Something is wrong with what the user gave. The message names it and says how to fix it."""
