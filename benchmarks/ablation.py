"""What each term is worth: the mean Dice on the test scans when one is left out of segmenting.

python benchmarks/accuracy.py abdomen:4 heart:6 && python benchmarks/ablation.py abdomen:4 heart:6
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from common import OUT, TASKS, independent_scores, print_table

from torchmpam import Atlas, read_volume, write_volume
from torchmpam.segmentation import SegmentationConfig


def variants(config: SegmentationConfig) -> dict[str, SegmentationConfig]:
    region, placement = config.region, config.placement
    return {
        "Region": replace(config, region=replace(region, weight=0)),
        "Arrangement": replace(
            config, region=replace(region, guidance=0), placement=replace(placement, steps=0, shifts=(), sizes=())
        ),
        "Contact": replace(config, contact=replace(config.contact, weight=0)),
        "MPAM": replace(config, region=replace(region, profiles=0)),
        "SSM": replace(config, stages=tuple(replace(each, moves="free") for each in config.stages)),
    }


def measure(row: str) -> list[object]:
    name, count = row.split(":")
    task, atlas, dices = TASKS[name], Atlas.load(OUT / f"{name}-{count}-0/atlas.mpam"), []
    for config in variants(atlas.config).values():
        atlas.config = config
        with tempfile.TemporaryDirectory() as folder:
            for path in task.folder.glob("imagesTs/*.nii*"):
                write_volume(atlas.segment(read_volume(path)).labels, Path(folder, path.name))
            dices.append(independent_scores(Path(folder), task)["mean"]["dice"])
    return [row, *(f"{dice:.3f}" for dice in dices)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="+", metavar="TASK:SCANS")
    print_table(["Without", *variants(SegmentationConfig())], map(measure, parser.parse_args().rows))
