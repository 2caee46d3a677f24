"""Segmenting scans on disk, or refining their predictions, into a folder of masks, meshes, results and a report."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from torchmpam.atlas import Atlas, Segmentation
from torchmpam.errors import InputError
from torchmpam.io import write_surface, write_volume
from torchmpam.io.files import naming
from torchmpam.metrics import score
from torchmpam.progress import ForEach, silently
from torchmpam.runs import default_device
from torchmpam.runs.inputs import InputFiles, Inputs, SegmentingJob
from torchmpam.runs.ledger import Ledger
from torchmpam.runs.organs import label_map, label_values, load_atlases
from torchmpam.runs.records import Record, error_record, joint_record, organ_record
from torchmpam.runs.report import CaseCard

_GPU_BATCH = 8
_CASE_ERRORS = (InputError, RuntimeError, MemoryError)

type Results = dict[str, Segmentation]


def segment_scans(job: SegmentingJob, for_each: ForEach = silently) -> dict[str, Record]:
    """Segment each scan, and return this run's entries of ``results.json``. A bad scan is one of them."""
    atlases = load_atlases(job.atlas)
    if len(atlases) > 1 and (job.start or job.predictions or job.points):
        raise InputError(f"{job.atlas}: holds several atlases, but masks and points are for one organ; give one atlas")
    if job.batch is not None and job.batch < 1:
        raise InputError(f"a batch must have one scan or more, got {job.batch}")
    run, size = _Run(job, atlases), job.batch or (1 if default_device() == "cpu" else _GPU_BATCH)
    names = run.names
    batches = [names[first : first + size] for first in range(0, len(names), size)]
    with run.ledger.running(), ThreadPoolExecutor(size) as reader:

        def read(index: int) -> dict[str, Future[Inputs]]:
            return {name: reader.submit(run.files.read, name) for batch in batches[index : index + 1] for name in batch}

        pending = [read(0)]

        def work(index: int) -> None:
            pending.append(read(index + 1))
            run.process(pending.pop(0))

        for_each(work, range(len(batches)), "Refining" if job.predictions else "Segmenting")
    return {name: run.records[name] for name in run.ledger.names}


class _Run:
    def __init__(self, job: SegmentingJob, atlases: Mapping[str, Atlas]) -> None:
        self.job, self.atlases, self.files = job, atlases, InputFiles(job, next(iter(atlases.values())).channels)
        self.values = label_values(atlases) if job.atlas.is_dir() else dict.fromkeys(atlases, 1)
        self.ledger, self.overwrite = Ledger(job.out, list(self.files.scans), job.shard), job.overwrite or job.resume
        self.records: dict[str, Record] = {}
        for name in self.ledger.names if job.resume else ():
            if record := self.ledger.finished(name, partial(self.files.fingerprint, name)):
                self.records[name] = record
        self.names = [name for name in self.ledger.names if name not in self.records]
        planned = {name: [_mask_file(name), *self._mesh_files(name).values()] for name in self.names}
        self.ledger.check(planned, self.overwrite, self.files.paths())

    def process(self, batch: Mapping[str, Future[Inputs]]) -> None:
        """Fit and write a batch. A failure to write ends the run, with all earlier results whole."""
        outcome = self._outcome(batch)
        if isinstance(outcome, str):
            for name, inputs in batch.items():
                if len(batch) > 1:  # One at a time, the others are spared.
                    self.process({name: inputs})
                else:
                    self.records[name] = error_record(outcome)
                    self.ledger.add_failure(CaseCard(name, self.records[name]))
            return
        for (name, inputs), results in zip(batch.items(), outcome[0], strict=True):
            self._write(name, inputs.result(), results, outcome[1] / len(batch))

    def _outcome(self, batch: Mapping[str, Future[Inputs]]) -> tuple[list[Results], float] | str:
        """Each case's results and the seconds that all took, or else what went wrong."""
        path = self.files.scans[next(iter(batch))][0]
        try:
            cases, began = [inputs.result() for inputs in batch.values()], time.perf_counter()
            with naming(path):
                found = [_fit(atlas, cases) for atlas in self.atlases.values()]
        except _CASE_ERRORS as error:
            return str(error) if isinstance(error, InputError) else f"{path}: {error!r}"
        results = [dict(zip(self.atlases, each, strict=True)) for each in zip(*found, strict=True)]
        return results, time.perf_counter() - began

    def _write(self, name: str, inputs: Inputs, results: Results, seconds: float) -> None:
        if self.job.atlas.is_dir():
            labels = label_map({self.values[organ]: result for organ, result in results.items()})
            record = joint_record(results, self.values, labels)
        else:
            (result,) = results.values()
            labels, record = result.mask, organ_record(result)
        record["seconds"] = round(seconds, 2)
        reference, ignored = inputs.reference or (None, None)
        if reference is not None and reference.data.any():
            record["dice"] = round(score(labels, reference, ignored=ignored).dice, 4)
        card = CaseCard.drawn(name, record, inputs.scan, list(results.values()), reference)
        with self.ledger.adding(card, inputs.fingerprint, self.overwrite) as folder:
            write_volume(labels, folder / _mask_file(name), like=self.files.scans[name][0])
            for organ, file in self._mesh_files(name).items():
                if results[organ].surface is not None:
                    write_surface(results[organ].surface, folder / file)
        self.records[name] = record

    def _mesh_files(self, name: str) -> dict[str, str]:
        stems = {organ: f"{name}.{organ}" if self.job.atlas.is_dir() else name for organ in self.atlases}
        return {organ: f"meshes/{stem}.{self.job.mesh_format}" for organ, stem in stems.items()}


def _mask_file(name: str) -> str:
    return f"{name}.nii.gz"


def _fit(atlas: Atlas, cases: Sequence[Inputs]) -> list[Segmentation]:
    refined = [atlas.refine(case.scan, case.prediction) for case in cases if case.prediction is not None]
    scans, starts, _, points, *_ = zip(*cases, strict=True)
    return refined or atlas.segment_batch(scans, starts, points=points)
