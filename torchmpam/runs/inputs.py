"""A segmenting job, and the files that belong to each of its cases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import Organ, markups, read_points, read_volume
from torchmpam.io.anatomy import LabelMap
from torchmpam.io.dicom import Series
from torchmpam.io.files import fingerprint
from torchmpam.io.folders import case_name, find_cases
from torchmpam.io.grids import stated_affine
from torchmpam.io.labels import Role
from torchmpam.io.masks import Masks
from torchmpam.io.results import check_formats
from torchmpam.io.volumes import stored_in
from torchmpam.runs.atlases import Atlases, atlas_files, slug
from torchmpam.runs.records import Origin
from torchmpam.segmentation.hints import UNNAMED


@dataclass(frozen=True)
class SegmentingJob:
    """Scans to segment, and where the results go. Each companion is one file, or a folder of them by case name."""

    atlas: Path
    """An atlas, or a folder of them for one label map."""
    scans: Sequence[Path]
    """Files, DICOM folders, or folders of those."""
    out: Path
    start: Path | None = None
    """Rough masks to start from."""
    references: Path | None = None
    """True labels, to be drawn in the report and scored."""
    labels: Sequence[str] = ()
    """Which labels of the companions are an atlas's only structure. Several structures go by their own values."""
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
    formats: Sequence[str] = ("nifti",)
    """In which the labels are written: also ``seg.nrrd``, and for DICOM scans ``dicom-seg`` and ``rtstruct``."""


class Inputs(NamedTuple):
    """One case, as read."""

    scan: Volume
    starts: dict[str, Volume] | None
    prediction: Volume | None
    points: dict[str, Tensor] | None
    reference: LabelMap | None
    fingerprint: str


class InputFiles:
    """Finds a job's files at once, and reads them case by case."""

    def __init__(self, job: SegmentingJob, atlases: Atlases) -> None:
        if job.orientation:
            stated_affine(job.orientation, (1, 1, 1))
        self.job, self.channels, self.scans = job, atlases.channels, find_cases(job.scans, atlases.channels)
        check_formats(job.formats, [scans[0] for scans in self.scans.values()])
        self.segments, self.is_ct = atlases.segments, not atlases.each[0].context.reading.normalisation.by_scan
        summaries = [structure.summary for atlas in atlases.each for structure in atlas.structures]
        self.names = [summary.name for summary in summaries]
        # A structure is known by its value in a label map, and by its name among Slicer's segments.
        self.structures = [Organ([each.value], {each.name: (each.value,)}) for each in summaries]
        self.is_by_structure = len(summaries) > 1 and len(atlases.each) == 1
        if self.is_by_structure and job.labels:
            raise InputError(f"{job.atlas}: has several structures, which go by their own values; leave --label out")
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
        settings: tuple[object, ...] = (
            list(map(len, groups)),
            list(job.labels),
            job.orientation,
            job.mesh_format,
            sorted(job.formats),
            self._atlas,
            version("torchmpam"),
        )
        settings += tuple(self.points.get(name, ()))
        return fingerprint([path for group in groups for path in group], *settings)

    def origin(self, name: str) -> Origin:
        paths = [str(Path(scan).resolve()) for scan in self.scans[name]]
        frames = [scan.first_frame if isinstance(scan, Series) else None for scan in self.scans[name]]
        return Origin(self._atlas, self.segments, self.is_ct, self.channels, paths, frames, self.job.orientation)

    def read(self, name: str) -> Inputs:
        job, made_from = self.job, self.fingerprint(name)
        scan = read_volume(self.scans[name], job.orientation, None, self.channels)

        def labels(masks: Masks | None) -> LabelMap | None:
            if not masks or name not in masks.files:
                return None
            known = [replace(each, names={**masks.organ.names, **each.names}) for each in self.structures]
            return masks.read_all(name, known if self.is_by_structure else [masks.organ], scan).placed(
                scan, masks.files[name]
            )

        start, prediction, reference = map(labels, (self.starts, self.predictions, self.references))
        masks = [start.of(index).mask for index in range(len(self.names))] if start else []
        starts = {own: mask.trimmed() for own, mask in zip(self.names, masks, strict=False) if mask.data.any()}
        if self.starts and not starts:
            raise InputError(f"{self.starts.files.get(name, job.start)}: has no start that lies in {name}; add one")
        if self.predictions and prediction is None:
            raise InputError(f"{job.predictions}: has no prediction named {name}; add one")
        points = {structure: read_points(path) for structure, path in self.points.get(name, {}).items()}
        values = torch.tensor([0, *(each.value for each in self.segments.values())], dtype=torch.int32)
        predicted = prediction and prediction.classes.with_data(values[prediction.classes.data.int()])
        return Inputs(scan, starts or None, predicted, points or None, reference, made_from)

    @cached_property
    def _atlas(self) -> str:
        files = atlas_files(self.job.atlas)
        return fingerprint(files, [file.stem for file in files] * self.job.atlas.is_dir())

    def _of(self, name: str) -> list[list[Path]]:
        """A case's files of each kind."""
        companions = [masks.files if masks else {} for masks in (self.starts, self.predictions, self.references)]
        scans = [path for source in self.scans[name] for path in stored_in(source)]
        masks = [stored_in(files[name]) if name in files else [] for files in companions]
        return [scans, *masks, list(self.points.get(name, {}).values())]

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

    def _markups(self, path: Path) -> dict[str, dict[str, Path]]:
        """Each case's files of points, by structure: ``<case>.<structure>``, or ``<case>`` for whichever is nearest."""
        files = [each for each in path.glob("[!.]*") if each.name.lower().endswith(markups.SUFFIX)]
        named = {case_name(each).casefold(): each for each in (files if path.is_dir() else [path])}
        endings = {"": UNNAMED} | {f".{spelled}": name for name in self.names for spelled in (name, slug(name))}
        found = {}
        for name, scans in self.scans.items():
            stems = [
                (f"{stem}{end}".casefold(), endings[end]) for stem in (case_name(scans[0]), name) for end in endings
            ]
            if own := {structure: named[stem] for stem, structure in stems if stem in named}:
                found[name] = own
        found = found or {name: {UNNAMED: file} for name, file in self._for_the_one_scan(path).items()}
        if not found or not path.exists():
            raise InputError(f"{path}: has no <case>{markups.SUFFIX} file for any of the scans; check the names")
        return found

    def _for_the_one_scan(self, path: Path) -> dict[str, Path]:
        """One file serves one scan, whatever their names."""
        return dict.fromkeys(self.scans, path) if path.is_file() and len(self.scans) == 1 else {}
