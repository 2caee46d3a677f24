"""From reviewed results to a data set in nnU-Net's second layout."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from torchmpam.errors import InputError, listed
from torchmpam.geometry.volume import Volume, label_type
from torchmpam.io import dicom, read_volume, write_volume
from torchmpam.io.anatomy import LabelMap
from torchmpam.io.files import for_all, write_text
from torchmpam.io.folders import find_cases
from torchmpam.io.volumes import Source
from torchmpam.progress import ForEach, silently
from torchmpam.runs.folder import Entry, OutputFolder
from torchmpam.runs.ledger import Ledger
from torchmpam.runs.results import Result, read_results
from torchmpam.segmentation.trust import trusted_labels

_ENTRY, _DESCRIPTION = "data set", "dataset.json"


@dataclass(frozen=True)
class ExportJob:
    results: Path
    """A folder that ``segment`` or ``refine`` wrote."""
    out: Path
    decisions: Path | None = None
    """A reviewer's. With none, the results that are ``ok`` are taken."""
    scans: Path | None = None
    """Where the scans are, if they have moved."""
    overwrite: bool = False


@dataclass
class Exported:
    """The names of the cases."""

    taken: list[str] = field(default_factory=list)
    corrected: list[str] = field(default_factory=list)
    """Of those, the ones that someone had changed."""
    partly: list[str] = field(default_factory=list)
    """And the ones with some structure marked as ``ignore``."""
    left_out: list[str] = field(default_factory=list)


def export(job: ExportJob, for_each: ForEach = silently) -> Exported:
    """Write the data set, whole or not at all."""
    results, folder, ledger = (
        read_results(job.results, job.decisions),
        OutputFolder(job.out),
        Ledger(job.results, [], (1, 1)),
    )
    results = {name: replace(each, entry=each.entry or ledger.adopted(name)) for name, each in results.items()}
    chosen = [each for each in results.values() if any(_trust(each, job.decisions is not None))]
    if not chosen:
        raise InputError(f"{job.results}: has no result that is {'accepted' if job.decisions else 'ok'} or corrected")
    if strays := [path for path in job.out.glob("*Tr/*") if not folder.entry(_ENTRY)]:
        raise InputError(f"{strays[0]}: exists already, and is no recorded output of torchmpam's; choose another --out")
    folder.check({_ENTRY: [_DESCRIPTION]}, job.overwrite)
    origin, segments = next((each.card.origin for each in chosen if each.card.origin), None), chosen[0].segments
    moved = find_cases([job.scans], origin.channels if origin else 1) if job.scans else {}
    done = Exported(left_out=sorted(results.keys() - {each.card.name for each in chosen}))

    def write(result: Result) -> int:
        name, own = result.card.name, result.card.origin
        sources = moved.get(name) or _sources(result)
        scan = read_volume(sources, own.orientation if own else None, None, own.channels if own else 1)
        classes, ignored = _labels(result, scan, job.decisions is not None)
        labels = classes.data.to(label_type(len(segments) + 1))
        labels = labels if ignored is None else labels.masked_fill(ignored.data, len(segments) + 1)
        for channel, voxels in enumerate(scan.channels):
            write_volume(scan.with_data(voxels), stage / f"imagesTr/{name}_{channel:04}.nii.gz")
        write_volume(scan.with_data(labels), stage / f"labelsTr/{name}.nii.gz")
        for names, holds in ((done.taken, True), (done.corrected, result.correction), (done.partly, ignored)):
            names += [name] * bool(holds)
        return len(scan.channels)

    with folder.replacing(Entry(_ENTRY), job.overwrite) as stage:
        channels, *_ = for_all(write, chosen, for_each, "Exporting")
        # nnU-Net needs consecutive values, with `ignore` as the highest.
        names = ["background", *(each.name for each in segments.values()), *["ignore"] * bool(done.partly)]
        description = {
            "channel_names": dict.fromkeys(range(channels), "CT" if origin and origin.is_ct else "MR"),
            "labels": {name: value for value, name in enumerate(names)},
            "numTraining": len(done.taken),
            "file_ending": ".nii.gz",
            "description": "Model-labelled by torchmpam" + ", and reviewed" * bool(job.decisions),
        }
        write_text(stage / _DESCRIPTION, json.dumps(description, indent=2) + "\n")
    return done


def _trust(result: Result, is_reviewed: bool) -> list[bool]:
    """Of each structure. In a case that the reviewer has seen, those with no decision go by their status."""
    if result.correction:
        return [True] * len(result.segments)
    by_status = bool(result.decisions) or not is_reviewed
    decisions = ((result.decision(name), each["status"]) for name, each in result.card.structures.items())
    return [by_status and status == "ok" if decision is None else decision for decision, status in decisions]


def _labels(result: Result, scan: Volume, is_reviewed: bool) -> LabelMap:
    labels, trust = result.labels(scan), _trust(result, is_reviewed)
    for index, (name, each) in enumerate(result.card.structures.items()):
        if result.correction and result.decisions.get(name) is False:  # The correction may be of another structure.
            trust[index] = abs(labels.of(index).mask.millilitres() - each["volume_ml"]) > 6e-4
    classes, ignored = trusted_labels(labels.classes, trust)
    masks = [each.data for each in (ignored, labels.ignored) if each]
    return LabelMap(classes, classes.with_data(torch.stack(masks).any(0)) if masks else None)


def _sources(result: Result) -> list[Source]:
    origin, sources = result.card.origin, list[Source]()
    for path, frame in zip(map(Path, origin.scans), origin.frames, strict=True) if origin else ():
        if path.exists():
            sources += [each for each in dicom.find_series(path) if each.first_frame == frame] if frame else [path]
    if not origin or len(sources) < len(origin.scans):
        where = f"is no longer at {listed(origin.scans)}" if origin else "is not recorded"
        raise InputError(f"{result.card.name}: its scan {where}; say where the scans are with --scans")
    return sources
