"""Segmenting scans on disk, or refining their predictions, into a folder of masks, meshes, results and a report."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from statistics import fmean

from torchmpam.atlas import Atlas, Segmentation
from torchmpam.errors import InputError
from torchmpam.io import write_surface
from torchmpam.io.anatomy import LabelMap
from torchmpam.io.files import naming
from torchmpam.io.results import SUFFIXES, write_labels
from torchmpam.metrics import dice
from torchmpam.progress import ForEach, silently
from torchmpam.runs import default_device
from torchmpam.runs.atlases import Atlases
from torchmpam.runs.inputs import InputFiles, Inputs, SegmentingJob
from torchmpam.runs.ledger import Ledger
from torchmpam.runs.records import CaseCard, Record, case_record, error_record
from torchmpam.runs.report import SLICES
from torchmpam.runs.slices import write_slices

_GPU_BATCH = 8
_CASE_ERRORS = (InputError, RuntimeError, MemoryError)


def segment_scans(job: SegmentingJob, for_each: ForEach = silently) -> list[CaseCard]:
    """Segment each scan, and return what is recorded of this run's cases. A bad scan is one of them."""
    atlases = Atlases(job.atlas)
    if len(atlases.each) > 1 and (job.start or job.predictions or job.points):
        raise InputError(f"{job.atlas}: holds several atlases, but masks and points are for one; give one atlas")
    if job.batch is not None and job.batch < 1:
        raise InputError(f"a batch must have one scan or more, got {job.batch}")
    run, size = _Run(job, atlases), job.batch or (1 if default_device() == "cpu" else _GPU_BATCH)
    names = run.names
    batches = [names[first : first + size] for first in range(0, len(names), size)]
    with run.ledger.running(), ThreadPoolExecutor(size) as reader, run.writer:

        def read(index: int) -> dict[str, Future[Inputs]]:
            return {name: reader.submit(run.files.read, name) for batch in batches[index : index + 1] for name in batch}

        pending = [read(0)]

        def work(index: int) -> None:
            pending.append(read(index + 1))
            run.process(pending.pop(0))

        for_each(work, range(len(batches)), "Refining" if job.predictions else "Segmenting")
        run.finish_writing()
    return [run.cards[name] for name in run.ledger.names]


class _Run:
    def __init__(self, job: SegmentingJob, atlases: Atlases) -> None:
        self.job, self.atlases, self.files = job, atlases, InputFiles(job, atlases)
        self.ledger, self.overwrite = Ledger(job.out, list(self.files.scans), job.shard), job.overwrite or job.resume
        self.cards: dict[str, CaseCard] = {}
        self.writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        for name in self.ledger.names if job.resume else ():
            if card := self.ledger.finished(name, partial(self.files.fingerprint, name)):
                self.cards[name] = card
        self.names = [name for name in self.ledger.names if name not in self.cards]
        planned = {
            name: [*self._label_files(name).values(), *self._mesh_files(name).values(), _slices_file(name)]
            for name in self.names
        }
        self.ledger.check(planned, self.overwrite, self.files.paths())

    def process(self, batch: Mapping[str, Future[Inputs]]) -> None:
        """Fit a batch, which is written while the next is fitted. A failure to write ends the run."""
        outcome = self._outcome(batch)
        self.finish_writing()
        if isinstance(outcome, str):
            for name, inputs in batch.items():
                if len(batch) > 1:  # One at a time, the others are spared.
                    self.process({name: inputs})
                else:
                    self.cards[name] = CaseCard(name, error_record(outcome))
                    self.ledger.add_failure(self.cards[name])
            return

        def write(results: Sequence[Segmentation], seconds: float) -> None:
            for (name, inputs), result in zip(batch.items(), results, strict=True):
                self._write(name, inputs.result(), result, seconds / len(batch))

        self._writing = self.writer.submit(write, *outcome)

    def finish_writing(self) -> None:
        if self._writing:
            self._writing.result()

    def _outcome(self, batch: Mapping[str, Future[Inputs]]) -> tuple[list[Segmentation], float] | str:
        """Each case's results and the seconds that all took, or else what went wrong."""
        path = self.files.scans[next(iter(batch))][0]
        try:
            cases, began = [inputs.result() for inputs in batch.values()], time.perf_counter()
            with naming(path):
                found = [_fit(atlas, cases) for atlas in self.atlases.each]
                results = list(map(self.atlases.joined, zip(*found, strict=True)))
        except _CASE_ERRORS as error:
            return str(error) if isinstance(error, InputError) else f"{path}: {error!r}"
        return results, time.perf_counter() - began

    def _write(self, name: str, inputs: Inputs, result: Segmentation, seconds: float) -> None:
        record, reference = (
            case_record(result, self.atlases.is_named) | {"seconds": round(seconds, 2)},
            inputs.reference,
        )
        if reference and reference.classes.data.any():
            _add_dice(record, result, reference, self.files.is_by_structure)
        card, segments = CaseCard(name, record, self.files.origin(name)), self.atlases.segments
        with self.ledger.adding(card, inputs.fingerprint, self.overwrite) as folder:
            for format, file in self._label_files(name).items():
                write_labels(result.labels, [*segments.values()], self.files.scans[name][0], format, folder / file)
            write_slices(folder / _slices_file(name), inputs.scan, result, segments, reference and reference.classes)
            for structure, file in self._mesh_files(name).items():
                if (surface := result.structures[structure].surface) is not None:
                    write_surface(surface, folder / file)
        self.cards[name] = card

    def _label_files(self, name: str) -> dict[str, str]:
        return {format: name + suffix for format, suffix in SUFFIXES.items() if format in self.job.formats}

    def _mesh_files(self, name: str) -> dict[str, str]:
        stems = {each: f"{name}.{each}" if self.atlases.is_named else name for each in self.atlases.values}
        return {structure: f"meshes/{stem}.{self.job.mesh_format}" for structure, stem in stems.items()}


def _add_dice(record: Record, result: Segmentation, reference: LabelMap, is_by_structure: bool) -> None:
    """Of all structures together; or of each that the reference or the result has, and their mean."""
    if not is_by_structure:
        record["dice"] = round(dice(result.mask, reference.classes, reference.ignored), 4)
        return
    for index, (name, finding) in enumerate(result.structures.items()):
        if not math.isnan(own := dice(finding.mask, *reference.of(index))):
            record["organs"][name]["dice"] = round(own, 4)
    record["dice"] = round(fmean([each["dice"] for each in record["organs"].values() if "dice" in each] or [0]), 4)


def _slices_file(name: str) -> str:
    return f"{SLICES}/{name}.js"


def _fit(atlas: Atlas, cases: Sequence[Inputs]) -> list[Segmentation]:
    refined = [atlas.refine(case.scan, case.prediction) for case in cases if case.prediction is not None]
    scans, starts, _, points, *_ = zip(*cases, strict=True)
    return refined or atlas.segment_batch(scans, starts, points=points)
