"""What the benchmarks share: where the data are, the organs, and how a command is timed."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

SHARED = Path(os.environ.get("TORCHMPAM_SHARED", Path(__file__).parents[2] / "shared"))
OUT = Path(__file__).parent / "out"


class Task(NamedTuple):
    folder: Path
    labels: list[str]


TASKS = {
    "liver": Task(SHARED / "data/abdomen-ct", ["1"]),
    "left-kidney": Task(SHARED / "data/abdomen-ct", ["2"]),
    "right-kidney": Task(SHARED / "data/abdomen-ct", ["3"]),
    "hippocampus": Task(SHARED / "data/hippocampus-mr", ["1", "2"]),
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
    peak = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, peak)


def print_table(header: list[str], rows: list[list[object]]) -> None:
    """In Markdown."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
