"""The cases in a folder of results, and the summaries that cover them all."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec

from torchmpam.errors import InputError
from torchmpam.io.files import write_text
from torchmpam.runs import adoption
from torchmpam.runs.folder import Entry, OutputFolder
from torchmpam.runs.records import CaseCard, Record, share_of
from torchmpam.runs.report import SLICES, write_report, write_volumes

logger = logging.getLogger(__name__)

_RESULTS, _VOLUMES, _REPORT, _CASE = "results.json", "volumes.csv", "report.html", "case "


class Ledger:
    """One job's view of the folder. Of a cluster array's shards, whichever ends last writes the summaries."""

    def __init__(self, out: Path, names: Sequence[str], shard: tuple[int, int]) -> None:
        self.folder, self.all_names, self.names = OutputFolder(out, self._adopt), names, share_of(names, shard)
        marks = [self.folder.records / f"shards/{n}-of-{shard[1]}.json" for n in range(1, shard[1] + 1)]
        self.shares = {mark: share_of(names, (n, shard[1])) for n, mark in enumerate(marks, 1)}
        self.own_mark = marks[shard[0] - 1] if shard[1] > 1 else None

    def finished(self, name: str, fingerprint: Callable[[], str]) -> CaseCard | None:
        """A case's card, if it need not be done again."""
        entry = self.folder.entry(_CASE + name) if self.folder.is_current(_CASE + name, fingerprint) else None
        return msgspec.convert(entry.details, CaseCard) if entry else None

    def cases(self) -> Iterator[tuple[CaseCard, Entry | None]]:
        """Those in ``results.json``, as that has them, each with what is known of its files."""
        if not (records := self._results()):
            raise InputError(f"{self.folder.root}: has no {_RESULTS}; give a folder that `torchmpam segment` wrote")
        recorded = self._cases()
        for name, record in records.items():
            entry = recorded.get(name)
            yield CaseCard(name, record, msgspec.convert(entry.details, CaseCard).origin if entry else None), entry

    def adopted(self, name: str) -> Entry | None:
        """What can be told of a case's files that have no record, which takes a look at their voxels."""
        return self.folder.entry(_CASE + name)

    def check(self, files: Mapping[str, Sequence[str]], overwrite: bool, inputs: Sequence[Path]) -> None:
        """Refuse, before any work, if the cases' ``files`` cannot be written without loss."""
        self.folder.check({_CASE + name: own for name, own in files.items()}, overwrite, inputs)
        self.folder.check({_RESULTS: [_RESULTS], _REPORT: [_REPORT]}, True, inputs)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The summaries are brought up to date when the block ends, also if it fails."""
        self.folder.sweep()
        if self.own_mark:
            self.own_mark.unlink(missing_ok=True)
        try:
            yield
        except BaseException:
            with suppress(InputError):
                if (self.folder.root / _RESULTS).exists():
                    self._summarise()
            raise
        with self.folder.locked():
            if self.own_mark:
                write_text(self.own_mark, json.dumps(self.names))
            # A mark may be left from a run on other scans, whose shard has yet to begin.
            marked = (mark.exists() and json.loads(mark.read_bytes()) == own for mark, own in self.shares.items())
            if not self.own_mark or all(marked):
                self._summarise()

    @contextmanager
    def adding(self, card: CaseCard, fingerprint: str | None, overwrite: bool) -> Iterator[Path]:
        """Yield a folder to write the case's files into. They replace its earlier ones, all at once."""
        entry = Entry(_CASE + card.name, fingerprint=fingerprint, details=msgspec.to_builtins(card))
        with self.folder.replacing(entry, overwrite) as stage:
            yield stage
        self._update(card.name)

    def add_failure(self, card: CaseCard) -> None:
        """An earlier result stays, and its record notes the later error."""
        with self.folder.locked():
            earlier = self.folder.entry(_CASE + card.name)
            if earlier and self.folder.present(earlier):
                earlier.details["record"]["later_error"] = card.record["error"]
                self.folder.amend(replace(earlier, fingerprint=None))
            else:
                self.folder.amend(Entry(_CASE + card.name, details=msgspec.to_builtins(card)))
            self._update(card.name)

    def _update(self, name: str) -> None:
        with self.folder.locked():
            if ((records := self._results()) or not self.own_mark) and (entry := self.folder.entry(_CASE + name)):
                self._write_results(records | {name: entry.details["record"]})

    def _summarise(self) -> None:
        with self.folder.locked():
            cards = {name: CaseCard(name, record) for name, record in self._results().items()}
            order, entries = dict.fromkeys([*cards, *self.all_names]), self._cases()
            for name in order | dict.fromkeys(sorted(entries)):
                if entry := entries.get(name):
                    # A case whose files were deleted is gone. An error has none, so it lasts as long as it is listed.
                    cards.pop(name, None)
                    remaining = (path.parent != self.folder.root / SLICES for path in self.folder.present(entry))
                    if any(remaining) if entry.files else name in order:
                        cards[name] = msgspec.convert(entry.details, CaseCard)
            listed = [cards[name] for name in order | cards if name in cards]
            self._write_results({card.name: card.record for card in listed})
            with self.folder.replacing(Entry(_REPORT), overwrite=True) as stage:
                write_report(stage / _REPORT, listed, {name: entry.fingerprint for name, entry in entries.items()})
            try:
                with self.folder.replacing(Entry(_VOLUMES), overwrite=True) as stage:
                    write_volumes(stage / _VOLUMES, listed)
            except InputError as error:  # Someone has worked on it, or a script of theirs writes one.
                logger.warning("not brought up to date: %s", error)

    def _cases(self) -> dict[str, Entry]:
        return {entry.details["name"]: entry for entry in self.folder.entries() if entry.name.startswith(_CASE)}

    def _results(self) -> dict[str, Record]:
        return adoption.stored_results(self.folder.root / _RESULTS) or {}

    def _write_results(self, records: Mapping[str, Record]) -> None:
        with self.folder.replacing(Entry(_RESULTS), overwrite=True) as stage:
            write_text(stage / _RESULTS, json.dumps(records, indent=2) + "\n")

    @cached_property
    def _results_at_start(self) -> dict[str, Record]:
        return self._results()

    def _adopt(self, name: str) -> Entry | None:
        root, case = self.folder.root, name.removeprefix(_CASE)
        if name == _RESULTS:
            return adoption.adopted(name, root, [root / name]) if self._results_at_start else None
        if name == _VOLUMES:
            return None
        if name == _REPORT:
            is_ours = (root / name).is_file() and b"<title>torchmpam: " in (root / name).read_bytes()[:1000]
            return adoption.adopted(name, root, [root / name]) if is_ours else None
        if record := self._results_at_start.get(case):
            details = msgspec.to_builtins(CaseCard(case, record))
            return replace(adoption.segmented_case(name, root, case, record), details=details)
        return None
