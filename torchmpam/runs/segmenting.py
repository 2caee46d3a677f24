"""Segmenting scans on disk into a folder of masks, meshes, results and a report."""

import json
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchmpam.atlas import Atlas, Segmentation
from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import Organ, read_mask, read_volume, write_surface, write_volume
from torchmpam.io.datasets import declared_in
from torchmpam.io.files import check_outputs, naming, reading, write_text
from torchmpam.io.folders import find_cases
from torchmpam.io.labels import Role
from torchmpam.metrics import score
from torchmpam.progress import ForEach, silently
from torchmpam.runs.organs import label_map, label_values, load_atlases
from torchmpam.runs.report import CaseCard, write_report

Record = dict[str, Any]

_WORST_FIRST = ("error", "not_found", "doubtful", "ok")


@dataclass(frozen=True)
class SegmentingJob:
    """Scans to segment, and where the results go."""

    atlas: Path
    """An atlas, or a folder of them for one label map of several organs."""
    scans: Sequence[Path]
    """Files, DICOM folders, or folders of those."""
    out: Path
    start: Path | None = None
    """A rough mask to start from, or a folder of them by case name."""
    references: Path | None = None
    """Likewise, true labels, to be drawn in the report and scored."""
    labels: Sequence[str] = ()
    """Which labels of those masks are the organ."""
    mesh_format: str = "ply"
    orientation: str | None = None
    overwrite: bool = False


def segment_scans(job: SegmentingJob, for_each: ForEach = silently) -> dict[str, Record]:
    """Segment each scan, and return this run's entries of ``results.json``. A bad scan is one of them."""
    atlases = load_atlases(job.atlas)
    if len(atlases) > 1 and job.start:
        raise InputError(f"{job.atlas}: holds several atlases, but a start is for one organ; give one atlas")
    run = _Run(job, atlases, find_cases(job.scans, next(iter(atlases.values())).channels))
    names, cards, records = list(run.cases), [], {}
    with ThreadPoolExecutor(1) as reader:
        pending = {0: reader.submit(run.read, names[0])}

        def work(index: int) -> None:
            if index + 1 < len(names):
                pending[index + 1] = reader.submit(run.read, names[index + 1])
            card = run.process(names[index], pending.pop(index))
            cards.append(card)
            records[card.name] = card.record

        for_each(work, range(len(names)), "Segmenting")
    cards.sort(key=lambda card: (_WORST_FIRST.index(card.record["status"]), card.record["confidence"]))
    write_report(job.out / "report.html", cards)
    return records


class _Run:
    def __init__(self, job: SegmentingJob, atlases: Mapping[str, Atlas], cases: Mapping[str, tuple[Path, ...]]) -> None:
        self.job, self.atlases, self.cases = job, atlases, cases
        self.values = label_values(atlases) if job.atlas.is_dir() else dict.fromkeys(atlases, 1)
        self.starts, self.references = self._companions(job.start), self._companions(job.references)
        self.results_path = job.out / "results.json"
        outputs = [path for name in cases for path in (self._mask_path(name), *self._mesh_paths(name).values())]
        inputs = [job.atlas, *self.starts.values(), *self.references.values()]
        inputs += [path for paths in cases.values() for path in paths]
        check_outputs([*outputs, self.results_path, job.out / "report.html"], inputs, job.overwrite)
        self.records: dict[str, Record] = {}
        if self.results_path.exists():  # Other cases' masks stay in the folder, so their entries stay too.
            with reading(self.results_path, "earlier results"):
                self.records = dict(json.loads(self.results_path.read_bytes()))

    def read(self, name: str) -> tuple[Volume, Volume | None, Volume | None]:
        """A case's scan, start and reference."""
        scan = read_volume(self.cases[name], self.job.orientation, dtype=None)

        def mask(files: Mapping[str, Path], role: Role) -> Volume | None:
            if name not in files:
                return None
            organ = Organ(self.job.labels, declared_in(files[name].absolute().parent.parent).names)
            return read_mask(files[name], organ, scan, self.job.orientation, role)

        start = mask(self.starts, "start")
        if self.job.start and (start is None or not start.data.any()):
            raise InputError(f"{self.starts.get(name, self.job.start)}: has no start that lies in {name}; add one")
        return scan, start, mask(self.references, "reference")

    def process(self, name: str, inputs: Future[tuple[Volume, Volume | None, Volume | None]]) -> CaseCard:
        """Segment and write one case. A failure to write ends the run, with all earlier results whole."""
        results: dict[str, Segmentation] = {}
        try:
            scan, start, reference = inputs.result()
            began = time.perf_counter()
            with naming(self.cases[name][0]):
                results = {organ: atlas.segment(scan, start) for organ, atlas in self.atlases.items()}
        except (InputError, RuntimeError, MemoryError) as error:
            message = str(error) if isinstance(error, InputError) else f"{self.cases[name][0]}: {error!r}"
            card = CaseCard(
                name, {"status": "error", "confidence": 0.0, "truncated": False, "volume_ml": 0.0, "error": message}
            )
            self._mask_path(name).unlink(missing_ok=True)
        else:
            labels = label_map({self.values[organ]: result for organ, result in results.items()})
            record = self._record(results, labels) | {"seconds": round(time.perf_counter() - began, 2)}
            if reference is not None and reference.data.any():
                record["dice"] = round(score(labels, reference).dice, 4)
            write_volume(labels, self._mask_path(name), like=self.cases[name][0])
            card = CaseCard.drawn(name, record, scan, list(results.values()), reference)
        for organ, path in self._mesh_paths(name).items():
            if organ in results and results[organ].surface is not None:
                write_surface(results[organ].surface, path)
            else:
                path.unlink(missing_ok=True)
        self.records[name] = card.record
        write_text(self.results_path, json.dumps(self.records, indent=2) + "\n")
        return card

    def _record(self, results: Mapping[str, Segmentation], labels: Volume) -> Record:
        organs: dict[str, Record] = {
            organ: {
                "status": result.status,
                "confidence": round(result.confidence, 4),
                "truncated": result.truncated,
                "volume_ml": round(labels.with_data(labels.data == self.values[organ]).millilitres(), 3),
            }
            for organ, result in results.items()
        }
        worst = min(organs.values(), key=lambda record: record["confidence"])
        if not self.job.atlas.is_dir():
            return worst
        return worst | {
            "truncated": any(record["truncated"] for record in organs.values()),
            "volume_ml": round(sum(record["volume_ml"] for record in organs.values()), 3),
            "organs": {organ: record | {"label": self.values[organ]} for organ, record in organs.items()},
        }

    def _companions(self, path: Path | None) -> dict[str, Path]:
        """Each case's mask. One file serves one scan, whatever their names."""
        masks = {name: files[0] for name, files in find_cases([path], meshes=True).items()} if path else {}
        return dict.fromkeys(self.cases, path) if path and path.is_file() and len(self.cases) == 1 else masks

    def _mask_path(self, name: str) -> Path:
        return self.job.out / f"{name}.nii.gz"

    def _mesh_paths(self, name: str) -> dict[str, Path]:
        stems = {organ: f"{name}.{organ}" if self.job.atlas.is_dir() else name for organ in self.atlases}
        return {organ: self.job.out / "meshes" / f"{stem}.{self.job.mesh_format}" for organ, stem in stems.items()}
