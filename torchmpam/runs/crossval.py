"""Cross-validation of one or several configs on the same folds."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import torch

from torchmpam.errors import InputError
from torchmpam.io import Case, write_volume
from torchmpam.io.files import check_outputs, write_text
from torchmpam.metrics import score
from torchmpam.progress import ForEach, silently
from torchmpam.runs import default_device
from torchmpam.runs.comparison import OUTPUTS, Outcome, write_comparison
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.records import share_of
from torchmpam.runs.training import fit
from torchmpam.training import ScanDataModule

_PACKAGES = ("torchmpam", "torch", "pytorch-lightning", "numpy", "scipy", "scikit-image", "gpytoolbox")


@dataclass(frozen=True)
class CrossValidation:
    """Each fold's atlas, reference surface included, is made from the other folds' cases alone."""

    jobs: Mapping[str, TrainingJob]
    """By name. They must share their data."""
    out: Path
    folds: int | None = 5
    """``None`` leaves one case out at a time. Case n is in fold n modulo this."""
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
    data = ScanDataModule(first.data)
    count = len(data.cases) if run.folds is None else run.folds
    if not 2 <= count <= len(data.cases):
        raise InputError(
            f"{len(data.cases)} case(s) cannot make {count} fold(s); use from 2 folds to one for each case"
        )
    tasks = {run.out / "work" / name / f"fold-{k}.json": (name, k) for name in run.jobs for k in range(count)}
    own = share_of(list(tasks.items()), run.shard)
    data.check(for_each)
    folds = [data.cases[index::count] for index in range(count)]
    _begin(run, data, folds)

    for path, (name, index) in own:
        if not path.exists():
            outcomes = _run_fold(run, name, index, data, folds[index], path.with_suffix(""), for_each)
            write_text(path, json.dumps(outcomes))
            shutil.rmtree(path.with_suffix(""), ignore_errors=True)
    if not all(path.exists() for path in tasks):
        return None
    outcomes = [each for path in tasks for each in msgspec.convert(json.loads(path.read_bytes()), list[Outcome])]
    write_comparison(run.out, outcomes, "from the true pose" if run.true_pose else "automatic")
    return outcomes


def _run_fold(
    run: CrossValidation,
    name: str,
    index: int,
    data: ScanDataModule,
    held_out: Sequence[Case],
    folder: Path,
    for_each: ForEach,
) -> list[Outcome]:
    training = replace(data.dataset, cases=tuple(case for case in data.cases if case not in held_out))
    job = replace(run.jobs[name], resume=True)
    module = fit(job, ScanDataModule(replace(data.config, cases=None), training), folder, run.out / "cache", for_each)
    atlas = module.atlas.to(default_device())

    def test(case: Case) -> Outcome:
        image, truth = data.read(case)
        result = atlas.segment(image, truth if run.true_pose else None)
        write_volume(result.mask, run.out / "masks" / name / f"{case.name}.nii.gz", like=case.images[0])
        return Outcome(name, index, case.name, result.status, result.confidence, score(result.mask, truth))

    return for_each(test, held_out, f"Testing {name}, fold {index + 1}")


def _begin(run: CrossValidation, data: ScanDataModule, folds: Sequence[Sequence[Case]]) -> None:
    """Write the manifest, unless the folder holds this same run, which then goes on."""
    inputs = [path for case in data.cases for path in (*case.images, case.label)]
    configs = {name: {"data": job.data, "atlas": job.atlas} for name, job in run.jobs.items()}
    command = ["torchmpam", "crossval", data.config.dataset, "--folds", str(len(folds)), "--out", "repeat", "--config"]
    manifest: dict[str, Any] = {
        "repeat_with": command
        + [str(run.out / "configs" / f"{name}.yaml") for name in configs]
        + ["--true-pose"] * run.true_pose,
        "configs": configs,
        "folds": [[case.name for case in fold] for fold in folds],
        "data_sha256": _checksum(inputs),
        "versions": {package: version(package) for package in _PACKAGES},
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
    }
    path, text = run.out / "manifest.json", json.dumps(msgspec.to_builtins(manifest), indent=2) + "\n"
    if path.exists() and path.read_text(encoding="utf-8") == text:
        return
    check_outputs([path, *(run.out / name for name in OUTPUTS)], inputs, run.overwrite)
    for stale in run.out.glob("work/*/fold-*"):
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
    write_text(path, text)
    for name, config in configs.items():
        write_text(run.out / "configs" / f"{name}.yaml", msgspec.yaml.encode(config).decode())


def _checksum(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        for file in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
