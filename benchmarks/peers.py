"""Run a peer on the test scans, and score it as accuracy.py scores torchmpam. Needs MONAI, or antspyx.

    OMP_NUM_THREADS=1 python benchmarks/peers.py unet liver:5 hippocampus:1
    python benchmarks/peers.py multiatlas hippocampus:5

With --spare, the U-Net also predicts the training scans, of which those that it did not see are the ones to tune on.
"""

import argparse
import json
import runpy
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from common import OUT, SHARED, TASKS, independent_scores, print_table

CT = ["--window", -125, 275, "--patch", 56, 56, 48, "--seconds", 600]
UNET = {
    "liver": ["--spacing", 4, *CT],
    "left-kidney": ["--spacing", 3, *CT],
    "right-kidney": ["--spacing", 3, *CT],
    "hippocampus": ["--seconds", 240],
    "heart": ["--spacing", 2, 2, 10, "--patch", 80, 80, 8, "--seconds", 400],
}


def measure(peer: str, row: str, spare: bool) -> list[object]:
    organ, count = row.split(":")
    task, folder = TASKS[organ], OUT / f"{peer}-{organ}-{count}"
    # The U-Net asks for bfloat16, which a CPU without it emulates at a tenth of float32's speed.
    precision = nullcontext() if torch.cpu._is_avx512_bf16_supported() else patch("torch.autocast")
    with tempfile.TemporaryDirectory() as name, precision:
        dataset = Path(name)
        (dataset / "imagesTs").mkdir()
        for part in ("dataset.json", "imagesTr", "labelsTr"):
            (dataset / part).symlink_to((task.folder / part).resolve())
        for scan in task.folder.glob("imagesT?/*" if spare else "imagesTs/*"):
            (dataset / "imagesTs" / scan.name).symlink_to(scan.resolve())
        words = [dataset, folder / "predictions", "--cases", count, *(task.options or ["--each"])]
        sys.argv[1:] = map(str, words + (UNET[organ] if peer == "unet" else []))
        runpy.run_path(str(SHARED / f"tools/peer_{peer}.py"), run_name="__main__")
    for scan in task.folder.glob("imagesTr/*") if spare else ():
        (folder / "spare").mkdir(exist_ok=True)
        (folder / "predictions" / scan.name).replace(folder / "spare" / scan.name)
    scores = independent_scores(folder / "predictions", task)
    (folder / "scores.json").write_text(json.dumps(scores))
    return [row, f"{scores['mean']['dice']:.4f}", f"{scores['mean']['assd']:.3f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", choices=["unet", "multiatlas"])
    parser.add_argument("rows", nargs="+", metavar="ORGAN:SCANS")
    parser.add_argument("--spare", action="store_true")
    options = parser.parse_args()
    print_table(
        ["Organ:scans", "Dice", "ASSD (mm)"], [measure(options.peer, row, options.spare) for row in options.rows]
    )
