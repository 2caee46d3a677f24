"""The one owner of an output folder: which files were written here, from what, and who is writing now.

Files come in *entries*, such as a case's mask and meshes. An entry's files change together, and only while each is as
it was written. The records are in the folder's ``.torchmpam``.
"""

import hashlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from torchmpam.errors import InputError
from torchmpam.io.files import check_outputs, digest, reading, write_text, writing

_ABANDONED_SECONDS = 24 * 3600


@dataclass
class Entry:
    """Files that belong together."""

    name: str
    files: dict[str, str] = field(default_factory=dict)
    """The digest of each as it was written, by its path within the folder."""
    fingerprint: str | None = None
    """Of all that they were made from."""
    details: dict[str, Any] = field(default_factory=dict)


class OutputFolder:
    """Any number of processes may write into one folder.

    Args:
        root: The folder, which is made when something is first written.
        adopt: Gives the entry of a name that has no record, where there is other evidence that its files are ours.
    """

    def __init__(self, root: Path, adopt: Callable[[str], Entry | None] = lambda name: None) -> None:
        self.root, self.records, self._adopt = root, root / ".torchmpam", adopt
        self._pending, self._lock = self.records / "pending", FileLock(self.records / "lock")
        self._adopted: dict[str, Entry | None] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers waiting. A change that a killed process left half made is completed first."""
        with writing(self.root):
            self.records.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        try:
            if self._pending.exists():
                self._complete()
            yield
        finally:
            self._lock.release()

    def entry(self, name: str) -> Entry | None:
        if (path := self._record(name)).exists():
            return _read(path)
        if name not in self._adopted:
            self._adopted[name] = self._adopt(name)
        return self._adopted[name]

    def entries(self) -> Iterator[Entry]:
        """Those that have records."""
        return map(_read, self.records.glob("entries/*.json"))

    def present(self, entry: Entry) -> list[Path]:
        """Those of an entry's files that have not been deleted."""
        return [path for name in entry.files if (path := self.root / name).exists()]

    def is_current(self, name: str, fingerprint: Callable[[], str]) -> bool:
        """Whether an entry's files are all there, and were made from the same inputs. Edits to them do not matter."""
        entry = _read(path) if (path := self._record(name)).exists() else Entry(name)
        is_whole = len(self.present(entry)) == len(entry.files)
        return entry.fingerprint is not None and is_whole and entry.fingerprint == fingerprint()

    def check(self, planned: Mapping[str, Iterable[str]], overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        """Refuse if the entries' ``planned`` files would replace anything but, on request, what was written here."""
        with self.locked() if self.records.exists() else nullcontext():
            written: dict[str, str | None] = {}
            for name, files in planned.items():
                written |= dict.fromkeys(files) | (self.entry(name) or Entry(name)).files
            check_outputs([self.root / file for file in written], inputs, overwrite=True)
            existing = [file for file in written if (self.root / file).exists()]
            for file in existing:
                self._check_ours(file, written[file])
            check_outputs([self.root / file for file in existing], (), overwrite)

    @contextmanager
    def replacing(self, entry: Entry, overwrite: bool) -> Iterator[Path]:
        """Yield an empty folder. Once the block has ended, the files in it are the entry's, and its others are gone."""
        with writing(self.root):
            self.records.mkdir(parents=True, exist_ok=True)
            stage = Path(tempfile.mkdtemp(prefix="stage-", dir=self.records))
        try:
            yield (new := stage / "files")
            entry.files = {path.relative_to(new).as_posix(): digest(path) for path in new.rglob("*") if path.is_file()}
            _write(stage / "entry.json", entry)
            with self.locked():
                self.check({entry.name: entry.files}, overwrite)
                if before := self.entry(entry.name):
                    self.amend(before)
                stage.rename(self._pending)  # From here on the change is as good as made.
                self._complete()
        finally:
            shutil.rmtree(stage, ignore_errors=True)

    def amend(self, entry: Entry) -> None:
        """Change an entry's record, and none of its files."""
        _write(self._record(entry.name), entry)

    def sweep(self) -> None:
        """Remove what killed processes were writing."""
        for stage in self.records.glob("stage-*"):
            with suppress(FileNotFoundError):
                if stage.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    shutil.rmtree(stage, ignore_errors=True)

    def _complete(self) -> None:
        """Each step may be taken twice, since the process may die at any."""
        if (record := self._pending / "entry.json").exists():
            entry = _read(record)
            before = _read(path).files if (path := self._record(entry.name)).exists() else {}
            for file in before | entry.files:
                new, target = self._pending / "files" / file, self.root / file
                if new.exists() or file not in entry.files:
                    if target.exists():
                        self._check_ours(file, before.get(file))
                    with writing(target):
                        target.parent.mkdir(parents=True, exist_ok=True)
                        new.move(target) if new.exists() else target.unlink(missing_ok=True)
            self.amend(entry)
            record.unlink()
        shutil.rmtree(self._pending)

    def _check_ours(self, file: str, written: str | None) -> None:
        if written != digest(self.root / file):
            what = "is no recorded output of torchmpam's" if written is None else "was edited after it was written"
            raise InputError(f"{self.root / file}: exists already, and {what}; move it away, or choose another --out")

    def _record(self, name: str) -> Path:
        return self.records / "entries" / f"{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:32]}.json"


@contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Claim a folder of work that cannot be shared, until the block or the process ends.

    If the folder held no file and the work is refused for its input, nothing is left behind.
    """
    lock, is_new = FileLock(folder / ".lock", blocking=False), not any(map(Path.is_file, folder.rglob("*")))
    with writing(folder), suppress(Timeout):
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    if not lock.is_locked:
        raise InputError(f"{folder}: another run is working here; wait for it, or choose another --out")
    try:
        yield
    except InputError:
        if is_new and not any(folder.glob("*.ckpt")):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        lock.release()


def _read(path: Path) -> Entry:
    with reading(path, "a record of results"):
        entry = msgspec.json.decode(path.read_bytes(), type=Entry)
        if any(Path(file).is_absolute() or ".." in Path(file).parts for file in entry.files):
            raise InputError("names a file outside its folder; delete it")
    return entry


def _write(path: Path, entry: Entry) -> None:
    write_text(path, msgspec.json.encode(entry).decode())
