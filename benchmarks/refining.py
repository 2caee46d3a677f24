"""What `refine` makes of a U-Net's masks, of true labels, and of one organ's with an island, a hole and a leak.

python benchmarks/accuracy.py liver:5 && python benchmarks/peers.py unet liver:5
python benchmarks/refining.py liver:5
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from common import OUT, TASKS, independent_scores, print_table, timed

from torchmpam import Volume, write_volume
from torchmpam.io import Organ, read_mask


def spoiled(mask: Volume) -> Volume:
    """Balls of half the organ's radius: one added at its surface, one taken out there, and a smaller one afloat."""
    points, generator = mask.points(), torch.Generator().manual_seed(0)
    inside, radius = points[mask.data], (mask.millilitres() * 750 / torch.pi) ** (1 / 3)
    directions = torch.nn.functional.normalize(torch.randn(3, 3, generator=generator), dim=1)
    leak, hole, island = inside[(inside @ directions.mT).argmax(0)]

    def ball(centre: torch.Tensor, size: float) -> torch.Tensor:
        return (points - centre).norm(dim=-1) < size * radius

    added = ball(leak, 0.5) | ball(island + 0.8 * radius * directions[2], 0.3)
    return mask.with_data((mask.data | added) & ~ball(hole, 0.5) & ~ball(inside.mean(0), 0.2))


def measure(row: str) -> list[list[object]]:
    organ, count = row.split(":")
    task, rows = TASKS[organ], []
    with tempfile.TemporaryDirectory() as name:
        folders = {"U-Net": OUT / f"unet-{organ}-{count}/predictions", "true": Path(name, "true")}
        folders["spoiled"] = Path(name, "spoiled")
        if not task.labels:  # An anatomy's labels are taken as they are.
            folders["true"] = task.folder / "labelsTs"
        for path in sorted((task.folder / "labelsTs").glob("*.nii*")) if task.labels else ():
            truth = read_mask(path, Organ(task.labels))
            write_volume(truth, folders["true"] / path.name)
            write_volume(spoiled(truth), folders["spoiled"] / path.name)
        for kind, folder in folders.items():
            if folder.exists():
                out, atlas = OUT / f"refined-{organ}-{count}-{kind}", OUT / f"{organ}-{count}-0/atlas.mpam"
                timed("-m", "torchmpam", "refine", atlas, task.folder / "imagesTs", folder, "--out", out, "--overwrite")
                before, after = (independent_scores(each, task)["mean"] for each in (folder, out))
                seconds = [case["seconds"] for case in json.loads((out / "results.json").read_text()).values()]
                scores = [f"{each['dice']:.3f} / {each['assd']:.2f}" for each in (before, after)]
                rows.append([row, kind, *scores, f"{sum(seconds) / len(seconds):.1f} s"])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="+", metavar="ORGAN:SCANS")
    header = ["Atlas", "Prediction", "Before: Dice / ASSD (mm)", "After", "A scan"]
    print_table(header, [each for row in parser.parse_args().rows for each in measure(row)])
