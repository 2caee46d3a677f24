"""Reading with errors that name the file, and writing that is all or nothing."""

import hashlib
import os
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torchmpam.errors import InputError
from torchmpam.progress import ForEach

type AnyPath = str | os.PathLike[str]


@contextmanager
def naming(path: AnyPath) -> Iterator[None]:
    """Put a file's name before any :class:`InputError` from the block."""
    try:
        yield
    except InputError as error:
        raise (error if str(error).startswith(str(path)) else InputError(f"{path}: {error}")) from None


@contextmanager
def reading(path: AnyPath, kind: str) -> Iterator[None]:
    """Turn whatever a library raises for a missing or damaged file into one line that names it."""
    with naming(path):
        if not Path(path).exists():
            raise InputError("no such file or folder; check the path")
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            # ITK puts its source file and line before the cause.
            cause = textwrap.shorten(str(error).rpartition("ERROR: ")[2], 240) or type(error).__name__
            raise InputError(f"cannot be read as {kind} ({cause}); check that it is one, and is complete") from error


def for_all[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], for_each: ForEach, description: str
) -> list[Result]:
    """``work`` for each item. A bad file does not stop the rest: the error then has a line for each."""

    def attempt(item: Item) -> Result | InputError:
        try:
            return work(item)
        except InputError as error:
            return error

    results = for_each(attempt, items, description)
    if problems := [str(result) for result in results if isinstance(result, InputError)]:
        raise InputError("\n".join(problems))
    return [result for result in results if not isinstance(result, InputError)]


@contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    """Turn a failure to write into one line that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror or error}); choose another place") from error


@contextmanager
def replacing(path: AnyPath) -> Iterator[Path]:
    """Yield a scratch path of the same name, which takes the place of ``path`` once the block has written it whole."""
    path = Path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            scratch = Path(folder, path.name)
            yield scratch
            with scratch.open("r+b") as written:
                os.fsync(written.fileno())
            scratch.replace(path)


def write_text(path: AnyPath, text: str) -> None:
    """Write UTF-8, whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse, before any work is done, to replace an input at all, or an earlier output unless asked to."""
    protected = {(status.st_dev, status.st_ino) for status in (path.stat() for path in inputs if path.exists())}
    for path in outputs:
        if path.is_dir():
            raise InputError(f"{path}: is a folder, but a file is to be written here; choose another --out")
        if path.exists():
            if (path.stat().st_dev, path.stat().st_ino) in protected:
                raise InputError(f"{path}: is an input, and would be overwritten; choose another --out")
            if not overwrite:
                raise InputError(f"{path}: exists already; choose another --out, or add --overwrite")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"{path}: cannot be written, as {folder} is no writable folder; choose another --out")


def digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(paths: Iterable[Path], *settings: object) -> str:
    """One digest of files' contents, wherever they lie, and of settings that ``repr`` shows in full."""
    contents = [digest(path) if path.is_file() else None for path in paths]
    return hashlib.sha256(repr((contents, settings)).encode()).hexdigest()
