"""A segmenting job, and the files that belong to each of its cases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import markups, read_points, read_volume
from torchmpam.io.files import fingerprint
from torchmpam.io.folders import case_name, find_cases
from torchmpam.io.grids import stated_affine
from torchmpam.io.labels import Label, Role, placed
from torchmpam.io.masks import Masks
from torchmpam.io.volumes import stored_in
from torchmpam.runs.organs import atlas_files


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
    resume: bool = False
    """Whether to keep the cases that were made from the same files and options, and replace the others."""


class Inputs(NamedTuple):
    """One case, as read."""

    scan: Volume
    start: Volume | None
    prediction: Volume | None
    points: Tensor | None
    reference: Label | None
    fingerprint: str


class InputFiles:
    """Finds a job's files at once, and reads them case by case."""

    def __init__(self, job: SegmentingJob, channels: int) -> None:
        if job.orientation:
            stated_affine(job.orientation, (1, 1, 1))
        self.job, self.channels, self.scans = job, channels, find_cases(job.scans, channels)
        self.references = self._masks(job.references, "reference")
        self.starts, self.predictions = self._masks(job.start, "start"), self._masks(job.predictions, "start")
        self.points = self._markups(job.points) if job.points else {}

    def paths(self) -> list[Path]:
        return [
            *atlas_files(self.job.atlas),
            *(path for name in self.scans for each in self._of(name) for path in each),
        ]

    def fingerprint(self, name: str) -> str:
        """Of all that a case's results follow from."""
        job, groups = self.job, self._of(name)
        settings = list(map(len, groups)), list(job.labels), job.orientation, job.mesh_format, self._of_the_atlas
        return fingerprint([path for group in groups for path in group], *settings)

    def read(self, name: str) -> Inputs:
        job, made_from = self.job, self.fingerprint(name)
        scan = read_volume(self.scans[name], job.orientation, None, self.channels)

        def label(masks: Masks | None) -> Label | None:
            return placed(masks.read(name, scan), scan, masks.files[name]) if masks and name in masks.files else None

        start, prediction = (each and each.mask for each in map(label, (self.starts, self.predictions)))
        if self.starts and (start is None or not start.data.any()):
            raise InputError(f"{self.starts.files.get(name, job.start)}: has no start that lies in {name}; add one")
        if self.predictions and prediction is None:
            raise InputError(f"{job.predictions}: has no prediction named {name}; add one")
        points = read_points(self.points[name]) if name in self.points else None
        return Inputs(scan, start, prediction, points, label(self.references), made_from)

    @cached_property
    def _of_the_atlas(self) -> str:
        files = atlas_files(self.job.atlas)
        return fingerprint(files, [file.stem for file in files] * self.job.atlas.is_dir(), version("torchmpam"))

    def _of(self, name: str) -> list[list[Path]]:
        """A case's files of each kind."""
        companions = [masks.files if masks else {} for masks in (self.starts, self.predictions, self.references)]
        scans = [path for source in self.scans[name] for path in stored_in(source)]
        return [scans, *(stored_in(files[name]) if name in files else [] for files in (*companions, self.points))]

    def _masks(self, path: Path | None, role: Role) -> Masks | None:
        if path is None:
            return None
        masks = Masks.find(path, role, self.job.labels, self.job.orientation)
        masks = replace(masks, files=self._for_the_one_scan(path) or masks.files)
        if masks.files.keys().isdisjoint(self.scans):
            raise InputError(f"{path}: has no file for any of the scans; name each as its scan")
        if role == "reference":
            masks.check()
        elif self.references and not masks.organ.names:
            masks = replace(masks, organ=self.references.organ)
        elif masks.organ.names:
            masks.check()
        return masks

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

    def _for_the_one_scan(self, path: Path) -> dict[str, Path]:
        """One file serves one scan, whatever their names."""
        return dict.fromkeys(self.scans, path) if path.is_file() and len(self.scans) == 1 else {}
