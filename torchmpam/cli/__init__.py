"""The ``torchmpam`` command. Torch is imported only once a command runs."""

import logging
import sys
from collections.abc import Callable, Sequence

from torchmpam.cli.arguments import build_parser
from torchmpam.cli.threads import share_the_machine
from torchmpam.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = build_parser().parse_args(arguments)
    share_the_machine()
    from torchmpam.cli import commands

    return plainly(lambda: getattr(commands, options.command)(options))


def plainly(command: Callable[[], int]) -> int:
    """Run a command with warnings and faults in its input shown as plain lines."""
    logger, handler = logging.getLogger("torchmpam"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logger.addHandler(handler)
    try:
        return command()
    except (InputError, OSError) as error:
        for line in str(error).splitlines():
            print(f"error: {line}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
