"""Cross-validate over all 22 CT scans, the test scans included, to find the worst case. Nothing is tuned on this.

python benchmarks/all_cases.py liver left-kidney --folds loo
"""

import argparse
import csv
from statistics import fmean

from common import OUT, TASKS, print_table, timed


def measure(organ: str, folds: str) -> list[object]:
    task, folder = TASKS[organ], OUT / f"all-{organ}-{folds}"
    images = sorted(task.folder.resolve().glob("imagesT?/*.nii*"))
    pairs = [(path, path.parents[1] / path.parent.name.replace("images", "labels") / path.name) for path in images]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "label"), *pairs])
    timed(
        "-m", "torchmpam", "crossval", folder / "pairs.csv", "--folds", folds, "--out", folder, "--label", *task.labels
    )
    cases = list(csv.DictReader((folder / "cases.csv").read_text().splitlines()))
    dice, assd = ([float(case[metric]) for case in cases] for metric in ("dice", "assd"))
    ok = sum(case["status"] == "ok" for case in cases)
    return [organ, f"{fmean(dice):.3f}", f"{fmean(assd):.2f}", f"{min(dice):.3f}", f"{ok}/{len(cases)}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("organs", nargs="+")
    parser.add_argument("--folds", default="2")
    options = parser.parse_args()
    print_table(
        ["Organ", "Dice", "ASSD (mm)", "Worst Dice", "ok"], [measure(each, options.folds) for each in options.organs]
    )
