"""What the benchmarks share: where the data are, the tasks, and how a command is timed."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

SHARED = Path(os.environ.get("TORCHMPAM_SHARED", Path(__file__).parents[2] / "shared"))
OUT = Path(__file__).parent / "out"
BYTES_A_UNIT = 1 if sys.platform == "darwin" else 1024  # Of ru_maxrss.


class Task(NamedTuple):
    folder: Path
    labels: tuple[str, ...] = ()
    """Their union is the one structure. With none, each label is one."""

    @property
    def options(self) -> list[str]:
        return ["--label", *self.labels] if self.labels else []


TASKS = {
    "abdomen": Task(SHARED / "data/abdomen-ct"),
    "heart": Task(SHARED / "data/heart-mr"),
    "brain": Task(SHARED / "data/brain-mr"),
    "spine": Task(SHARED / "data/spine-mr"),
    "liver": Task(SHARED / "data/abdomen-ct", ("1",)),
    "left-kidney": Task(SHARED / "data/abdomen-ct", ("2",)),
    "right-kidney": Task(SHARED / "data/abdomen-ct", ("3",)),
    "spleen": Task(SHARED / "data/abdomen-ct", ("4",)),
    "hippocampus": Task(SHARED / "data/hippocampus-mr", ("1", "2")),
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float


def timed(*words: object) -> Cost:
    """Run Python with some arguments, and measure the whole process, start-up included."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, words))}")
    peak = usage.ru_maxrss * BYTES_A_UNIT / 1e9
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak)


def independent_scores(predictions: Path, task: Task) -> dict[str, Any]:
    """On the test scans."""
    words = [SHARED / "tools/score.py", predictions, task.folder / "labelsTs", "--json", *(task.options or ["--each"])]
    return json.loads(subprocess.check_output([sys.executable, *words]))


def print_table(header: list[str], rows: Iterable[list[object]]) -> None:
    """In Markdown."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
