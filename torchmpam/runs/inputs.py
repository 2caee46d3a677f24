"""A segmenting job, and the files that belong to each of its cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import Organ, markups, read_mask, read_points, read_volume
from torchmpam.io.datasets import declared_in
from torchmpam.io.folders import case_name, find_cases
from torchmpam.io.labels import Role


@dataclass(frozen=True)
class SegmentingJob:
    """Scans to segment, and where the results go. Each companion is one file, or a folder of them by case name."""

    atlas: Path
    """An atlas, or a folder of them for one label map of several organs."""
    scans: Sequence[Path]
    """Files, DICOM folders, or folders of those."""
    out: Path
    start: Path | None = None
    """Rough masks to start from."""
    references: Path | None = None
    """True labels, to be drawn in the report and scored."""
    labels: Sequence[str] = ()
    """Which labels of the companions are the organ."""
    mesh_format: str = "ply"
    orientation: str | None = None
    overwrite: bool = False
    predictions: Path | None = None
    """Another method's results, to be refined."""
    points: Path | None = None
    """Points on the boundary, for the cases that need them."""
    shard: tuple[int, int] = (1, 1)
    """Job i of n in a cluster array does every n-th scan."""
    batch: int | None = None
    """How many scans are fitted at once; by default 1 on a CPU and 8 on a GPU."""


class Inputs(NamedTuple):
    """One case, as read."""

    scan: Volume
    start: Volume | None
    prediction: Volume | None
    points: Tensor | None
    reference: Volume | None


class InputFiles:
    """Finds a job's files at once, and reads them case by case."""

    def __init__(self, job: SegmentingJob, channels: int) -> None:
        self.job, self.scans = job, find_cases(job.scans, channels)
        self.starts, self.predictions, self.references = map(self._masks, (job.start, job.predictions, job.references))
        self.points = self._markups(job.points) if job.points else {}

    def paths(self) -> list[Path]:
        companions = (self.starts, self.predictions, self.references, self.points)
        return [
            self.job.atlas,
            *(p for each in self.scans.values() for p in each),
            *(p for each in companions for p in each.values()),
        ]

    def read(self, name: str) -> Inputs:
        job = self.job
        scan = read_volume(self.scans[name], job.orientation, dtype=None)

        def mask(files: dict[str, Path], role: Role) -> Volume | None:
            if name not in files:
                return None
            organ = Organ(job.labels, declared_in(files[name].absolute().parent.parent).names)
            return read_mask(files[name], organ, scan, job.orientation, role)

        start, prediction = mask(self.starts, "start"), mask(self.predictions, "start")
        if job.start and (start is None or not start.data.any()):
            raise InputError(f"{self.starts.get(name, job.start)}: has no start that lies in {name}; add one")
        if job.predictions and prediction is None:
            raise InputError(f"{job.predictions}: has no prediction named {name}; add one")
        points = read_points(self.points[name]) if name in self.points else None
        return Inputs(scan, start, prediction, points, mask(self.references, "reference"))

    def _masks(self, path: Path | None) -> dict[str, Path]:
        masks = {name: files[0] for name, files in find_cases([path], meshes=True).items()} if path else {}
        return self._for_the_one_scan(path) or masks

    def _markups(self, path: Path) -> dict[str, Path]:
        files = [each for each in path.glob("[!.]*") if each.name.lower().endswith(markups.SUFFIX)]
        named = {case_name(each): each for each in (files if path.is_dir() else [path])}
        found = self._for_the_one_scan(path) or {
            name: named[own]
            for name, scans in self.scans.items()
            for own in (case_name(scans[0]), name)
            if own in named
        }
        if not found or not path.exists():
            raise InputError(f"{path}: has no <case>{markups.SUFFIX} file for any of the scans; check the names")
        return found

    def _for_the_one_scan(self, path: Path | None) -> dict[str, Path]:
        """One file serves one scan, whatever their names."""
        return dict.fromkeys(self.scans, path) if path and path.is_file() and len(self.scans) == 1 else {}
