"""One row of the speed table, and the real liver that most rows work on."""

import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from common import BYTES_A_UNIT, TASKS, timed

from torchmpam import Volume, read_volume
from torchmpam.io import Organ, read_mask


@dataclass
class Timing:
    work: str
    seconds: float
    gigabytes: float
    result: Any = None
    peer: str = ""
    peer_seconds: float = 0.0
    note: str = ""

    def beside(self, peer: str, work: Callable[[], Any], repeats: int = 1) -> Any:
        """Time a peer, and return its result."""
        theirs = timing(peer, work, repeats)
        self.peer, self.peer_seconds = peer, theirs.seconds
        return theirs.result

    def cells(self) -> list[object]:
        ratio = f"{self.peer_seconds / self.seconds:.1f}x" if self.peer else ""
        peer = self.peer and f"{self.peer}: {self.peer_seconds:.3g} s"
        return [self.work, f"{self.seconds:.3g} s", f"{self.gigabytes:.2f} GB", peer, ratio, self.note]


def timing(name: str, work: Callable[[], Any], repeats: int = 3) -> Timing:
    """The best of some runs, and the process's peak memory so far."""
    times = []
    for _ in range(repeats):
        began, result = time.perf_counter(), work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return Timing(name, min(times), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * BYTES_A_UNIT / 1e9, result)


def command(name: str, *words: object) -> Timing:
    """One of ours, as a whole process."""
    cost = timed("-m", "torchmpam", *words)
    return Timing(name, cost.seconds, cost.gigabytes, cost)


def held_out(organ: str, index: int = 0, size: tuple[int, int, int] | None = None) -> tuple[Volume, Volume]:
    """A test scan and its mask, on a grid of any size over the same field of view."""
    task = TASKS[organ]
    path = sorted(task.folder.glob("imagesTs/*.nii*"))[index]
    pair = read_volume(path), read_mask(task.folder / "labelsTs" / path.name, Organ(task.labels))
    if size is None:
        return pair
    affine = pair[0].affine * torch.tensor([*(old / new for old, new in zip(pair[0].shape, size, strict=True)), 1])
    x, y, z = (((torch.arange(new) + 0.5) * old / new).long() for old, new in zip(pair[0].shape, size, strict=True))
    scan, mask = (Volume(data[x][:, y][..., z], affine) for data in (pair[0].data.short(), pair[1].data))
    return scan, mask
