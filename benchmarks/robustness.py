"""How an atlas copes with changed CT scans, and whether it says so when it does not.

    python benchmarks/accuracy.py liver:5 && python benchmarks/robustness.py liver:5

It uses the test scans, or with --spare the training scans that the atlas did not see, which are the ones to tune on.
"""

import argparse
import json
from statistics import fmean

import shifts
from common import OUT, TASKS, print_table

from torchmpam import Atlas, read_volume
from torchmpam.io import Organ, read_mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("row", help="ORGAN:SCANS, as trained by accuracy.py")
    parser.add_argument("--spare", action="store_true")
    parser.add_argument("--ordinary", action="store_true", help="only the changes that an atlas should cope with")
    options = parser.parse_args()
    organ, count = options.row.split(":")
    task, atlas = TASKS[organ], Atlas.load(OUT / f"{organ}-{count}-0/atlas.mpam")
    description = json.loads((task.folder / "dataset.json").read_text())
    paths = [case["image"] for case in description["training"][int(count) :]] if options.spare else description["test"]

    groups = shifts.ORDINARY if options.ordinary else shifts.ORDINARY | shifts.DEGRADED | shifts.WITHOUT
    outcomes: dict[str, list[tuple[float, str]]] = {name: [] for name in groups}
    for path in paths:
        pair = (
            read_volume(task.folder / path),
            read_mask(task.folder / path.replace("images", "labels"), Organ(task.labels)),
        )
        for name, shift in groups.items():
            scan, truth = shift(*pair)
            result = atlas.segment(scan)
            sizes = int(result.mask.data.count_nonzero() + truth.data.count_nonzero())
            overlap = int((result.mask.data & truth.data).count_nonzero())
            outcomes[name].append((2 * overlap / sizes if sizes else 1.0, result.status))

    rows = [
        [name, f"{fmean(dice for dice, _ in each):.3f}", f"{min(each)[0]:.3f}"]
        + [sum(status == wanted for _, status in each) for wanted in ("ok", "doubtful", "not_found")]
        for name, each in outcomes.items()
    ]
    print_table(["Change", "Dice", "Worst", "ok", "doubtful", "not_found"], rows)
    present = [outcome for name, each in outcomes.items() if name not in shifts.WITHOUT for outcome in each]
    bad = [status != "ok" for dice, status in present if dice < 0.8]
    good = [status != "ok" for dice, status in present if dice > 0.9]
    print(f"\nFlagged: {sum(bad)} of {len(bad)} below Dice 0.8, and {sum(good)} of {len(good)} above 0.9.")


if __name__ == "__main__":
    main()
