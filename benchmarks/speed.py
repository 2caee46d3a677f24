"""Time every feature, in Python and by its command, beside its peer where it has one.

    python benchmarks/accuracy.py liver:5 hippocampus:5 abdomen:4  # the atlases that the rows use
    python benchmarks/speed.py [--device cuda] [ROW ...]

Each row runs in a process of its own, whose peak memory is read before the peer starts. The rows that train take up
to half an hour, and run only when named. The rows segmenting, prior_loss and metrics need the `monai` extra,
and the other peers the `dev` extra.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import speed_core
import speed_features
import speed_scale
import torch
from common import print_table

SLOW_ROWS = (*speed_features.SLOW_ROWS, *speed_scale.SLOW_ROWS)
ROWS = {row.__name__: row for row in (*speed_core.ROWS, *speed_features.ROWS, *SLOW_ROWS)}


def measure(name: str, device: str) -> list[list[object]]:
    torch.manual_seed(0)
    return [timing.cells() for timing in ROWS[name](device)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    names = options.rows or [name for name, row in ROWS.items() if row not in SLOW_ROWS]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = pool.map(measure, names, [options.device] * len(names))
        print_table(["Work", "Time", "Peak", "Peer", "Ratio", "Result"], (row for each in results for row in each))
