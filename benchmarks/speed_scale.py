"""The rows of speed.py for ten times the usual number of cases, and of structures."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from common import TASKS
from timing import Timing, command

from torchmpam import Volume, read_volume, write_volume

STRUCTURES = 130


def _training(copies: int) -> Timing:
    """Each copy of a scan has another origin, so that none finds its work in the cache."""
    folder = TASKS["liver"].folder
    cases = json.loads((folder / "dataset.json").read_text())["training"]
    with tempfile.TemporaryDirectory() as name:
        for index, case in enumerate(cases * copies):
            for kind, path in case.items():
                volume = read_volume(folder / path, dtype=torch.int16)
                volume.affine[:3, 3] += index
                write_volume(volume, Path(name, f"{kind}s/{index}.nii.gz"))
        ours = command(f"`train`, {14 * copies} livers", "train", name, "--label", 1, "--out", Path(name, "a.mpam"))
    ours.note = f"{ours.result.cpu_seconds:.0f} CPU s"
    return ours


def training(device: str) -> Iterator[Timing]:
    yield _training(1)


def large_training(device: str) -> Iterator[Timing]:
    yield _training(10)


def crowd(seed: int) -> tuple[Volume, Volume]:
    """A made-up CT of ellipsoids, each with a usual place, size and intensity of its own, and its labels."""
    usual, own = (torch.Generator().manual_seed(each) for each in (0, 1 + seed))

    def varied(columns: int, between: float, within: float) -> torch.Tensor:
        first, second = (2 * torch.rand(STRUCTURES, columns, generator=each) - 1 for each in (usual, own))
        return between * first + within * second

    cells = torch.cartesian_prod(*map(torch.arange, (6, 5, 5)))[:STRUCTURES]
    centres, radii = 40 + 30 * cells + varied(3, 5, 2), 12 + varied(3, 4, 1)
    grid = Volume(torch.zeros(115, 100, 100), torch.tensor([2.0, 2, 2, 1]).diag())
    depths = torch.stack([((grid.points() - at) / size).norm(dim=-1) for at, size in zip(centres, radii, strict=True)])
    least, nearest = depths.min(0)
    voxels = (100 + varied(1, 80, 10))[nearest, 0].where(least < 1, -90) + 15 * torch.randn(grid.shape, generator=own)
    return grid.with_data(voxels.short()), grid.with_data(((nearest + 1) * (least < 1)).byte())


def many_structures(device: str) -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for seed in range(2):
            for kind, volume in zip(("images", "labels"), crowd(seed), strict=True):
                write_volume(volume, folder / f"data/{kind}/{seed}.nii.gz")
        write_volume(crowd(2)[0], scan := folder / "scan.nii.gz")
        (config := folder / "short.yaml").write_text("atlas: {tuning: {steps: 1300}}")
        atlas, title = folder / "a.mpam", f"{STRUCTURES} made-up structures"
        yield command(
            f"`train`, {title}, 2 scans, 1,300 steps", "train", folder / "data", "--config", config, "--out", atlas
        )
        yield command(f"`segment`, {title}", "segment", atlas, scan, "--out", folder / "out")


SLOW_ROWS = (training, large_training, many_structures)
