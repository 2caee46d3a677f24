"""Cross-validation of one or several configs on the same folds."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import torch

from torchmpam.errors import InputError
from torchmpam.io import Case, write_volume
from torchmpam.io.anatomy import identities
from torchmpam.io.files import digest, write_text
from torchmpam.metrics import score
from torchmpam.progress import ForEach, silently
from torchmpam.runs import adoption, default_device
from torchmpam.runs.comparison import OUTPUTS, Outcome, write_comparison
from torchmpam.runs.folder import Entry, OutputFolder, working_in
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.records import share_of
from torchmpam.runs.training import fit
from torchmpam.segmentation.result import Finding
from torchmpam.training import ScanDataModule
from torchmpam.training.splits import by_patient

_MANIFEST, _TABLES = "manifest.json", "tables"
_PACKAGES = ("torchmpam", "torch", "pytorch-lightning", "numpy", "scipy", "scikit-image", "gpytoolbox")


@dataclass(frozen=True)
class CrossValidation:
    """Each fold's atlas, reference surface included, is made from the other folds' cases alone."""

    jobs: Mapping[str, TrainingJob]
    """By name. They must share their data."""
    out: Path
    folds: int | None = 5
    """``None`` leaves one patient out at a time. Patient n is in fold n modulo this."""
    true_pose: bool = False
    """Whether to start from the similarity pose that fits the true label, as the MPAM paper does."""
    shard: tuple[int, int] = (1, 1)
    """Job i of n in a cluster array does every n-th training. Whichever ends last writes the tables."""
    overwrite: bool = False


def cross_validate(run: CrossValidation, for_each: ForEach = silently) -> list[Outcome] | None:
    """Do the folds that ``run.out`` lacks. Returns every case's outcome, or ``None`` while other shards are at work."""
    first = next(iter(run.jobs.values()))
    if any(job.data != first.data for job in run.jobs.values()):
        raise InputError("the configs choose different data or labels; choose those on the command line")
    data = ScanDataModule(replace(first.data, validation=None))
    patients = by_patient(data.cases)
    count = len(patients) if run.folds is None else run.folds
    if not 2 <= count <= len(patients):
        kind = "case" if len(patients) == len(data.cases) else "patient"
        raise InputError(f"{len(patients)} {kind}(s) cannot make {count} fold(s); use from 2 folds to one for each")
    tasks = {run.out / _fold_file(name, k): (name, k) for name in run.jobs for k in range(count)}
    own = share_of(list(tasks.items()), run.shard)
    data.check(for_each)
    folds = [[case for own in patients[index::count] for case in own] for index in range(count)]
    folder = OutputFolder(run.out, partial(_adopted, run.out))
    _begin(run, folder, data, folds)

    for path, (name, index) in own:
        if not path.exists():
            outcomes = _run_fold(run, folder, name, index, data, folds[index], for_each)
            write_text(path, json.dumps(outcomes))
            shutil.rmtree(path.with_suffix(""), ignore_errors=True)
    if not all(path.exists() for path in tasks):
        return None
    outcomes = [each for path in tasks for each in msgspec.convert(json.loads(path.read_bytes()), list[Outcome])]
    with folder.replacing(Entry(_TABLES), overwrite=True) as stage:
        write_comparison(stage, outcomes, "from the true pose" if run.true_pose else "automatic")
    return outcomes


def _run_fold(
    run: CrossValidation,
    folder: OutputFolder,
    name: str,
    index: int,
    data: ScanDataModule,
    held_out: Sequence[Case],
    for_each: ForEach,
) -> list[Outcome]:
    training = replace(data.dataset, cases=tuple(case for case in data.cases if case not in held_out))
    job, work = replace(run.jobs[name], resume=True), (run.out / _fold_file(name, index)).with_suffix("")
    others = ScanDataModule(replace(data.config, cases=None), training)
    others.structures, others.withheld = data.structures, list(held_out)
    module = fit(job, others, work, run.out / "cache", for_each)
    atlas = module.atlas.to(default_device())

    def test(case: Case) -> list[Outcome]:
        (image, truth), outcomes = data.read(case), []
        names = [own for own, _ in identities(data.structures)]
        starts = {own: mask.trimmed() for n, own in enumerate(names) if (mask := truth.of(n).mask).data.any()}
        result = atlas.segment(
            image, {own: starts[own] for own in atlas.names if own in starts} if run.true_pose else None
        )
        with folder.replacing(Entry(file := _mask_file(name, case)), overwrite=True) as stage:
            write_volume(result.labels, stage / file, like=case.images[0])
        for n, own in enumerate(names):  # This fold's cases may have lacked a structure.
            found = result.structures.get(own) or Finding(result.labels, -1, None, "not_found")
            scores = score(found.mask, truth.of(n).mask, ignored=truth.ignored)
            outcomes.append(Outcome(name, index, case.name, found.status, found.confidence, scores, own))
        return outcomes

    return [each for own in for_each(test, held_out, f"Testing {name}, fold {index + 1}") for each in own]


def _begin(run: CrossValidation, folder: OutputFolder, data: ScanDataModule, folds: Sequence[Sequence[Case]]) -> None:
    """Write the manifest, unless the folder holds this same run, which then goes on."""
    configs = {name: {"data": job.data, "atlas": job.atlas} for name, job in run.jobs.items()}
    command = ["torchmpam", "crossval", data.config.dataset, "--folds", str(len(folds)), "--out", "repeat", "--config"]
    manifest: dict[str, Any] = {
        "repeat_with": command
        + [str(run.out / "configs" / f"{name}.yaml") for name in configs]
        + ["--true-pose"] * run.true_pose,
        "configs": configs,
        "folds": [[case.name for case in fold] for fold in folds],
        "data_sha256": _checksum(data.files),
        "versions": {package: version(package) for package in _PACKAGES},
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
    }
    path, text = run.out / _MANIFEST, json.dumps(msgspec.to_builtins(manifest), indent=2) + "\n"
    files = {name: f"configs/{name}.yaml" for name in configs}
    with folder.locked():
        if path.exists() and path.read_text(encoding="utf-8") == text:
            return
        masks = {file: [file] for name in configs for file in (_mask_file(name, case) for case in data.cases)}
        folder.check({_MANIFEST: [_MANIFEST, *files.values()], _TABLES: OUTPUTS, **masks}, run.overwrite, data.files)
        for name in (_TABLES, *masks):  # What shows these to be ours may be about to go.
            if entry := folder.entry(name):
                folder.amend(entry)
        for stale in run.out.glob("work/*/fold-*"):
            if stale.is_dir():
                with working_in(stale):
                    shutil.rmtree(stale)
            else:
                stale.unlink()
        with folder.replacing(Entry(_MANIFEST), run.overwrite) as stage:
            write_text(stage / _MANIFEST, text)
            for name, config in configs.items():
                write_text(stage / files[name], msgspec.yaml.encode(config).decode())


def _checksum(paths: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(bytes.fromhex(digest(path)) for path in paths)).hexdigest()


def _mask_file(config: str, case: Case) -> str:
    return f"masks/{config}/{case.name}.nii.gz"


def _fold_file(config: str, index: int) -> str:
    return f"work/{config}/fold-{index}.json"


def _adopted(out: Path, name: str) -> Entry | None:
    """Version 0.5.0 wrote a fold's scores after its masks, and the plots after the tables."""
    if name == _TABLES:
        return adoption.adopted(
            name, out, adoption.no_newer_than([out / OUTPUTS[-1]], [out / each for each in OUTPUTS])
        )
    if name == _MANIFEST:
        is_ours = (out / name).is_file() and b'"data_sha256"' in (out / name).read_bytes()
        return adoption.adopted(name, out, [out / name, *out.glob("configs/*.yaml")]) if is_ours else None
    config = Path(name).parent.name
    return adoption.adopted(name, out, adoption.no_newer_than((out / "work" / config).glob("*.json"), [out / name]))
