"""How best to spend labelling effort, on the hippocampus, with a third of the usual tuning.

    python benchmarks/labelling.py slices   # every fifth slice of five scans, against one whole scan
    python benchmarks/labelling.py choice   # one scan, and then the two least confident of twenty, or a random two

Both are scored on the last twenty training scans.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from common import TASKS, print_table

from torchmpam import Atlas, Volume, read_volume, write_volume
from torchmpam.metrics import dice
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.training import train
from torchmpam.training import AtlasConfig, DataConfig, TuningConfig

type Case = tuple[Volume, Volume]

FOLDER, CONFIG = TASKS["hippocampus"].folder, AtlasConfig(tuning=TuningConfig(steps=400))


def read_cases() -> list[Case]:
    listed = json.loads((FOLDER / "dataset.json").read_text())["training"]
    pairs = ((read_volume(FOLDER / each["image"]), read_volume(FOLDER / each["label"])) for each in listed)
    return [(scan, label.with_data((label.data > 0).byte())) for scan, label in pairs]


def trained(cases: list[Case]) -> Atlas:
    description = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "hippocampus": 1, "ignore": 2}}
    with tempfile.TemporaryDirectory() as folder:
        for index, (scan, label) in enumerate(cases):
            write_volume(scan, Path(folder, f"imagesTr/case{index}_0000.nii.gz"))
            write_volume(label, Path(folder, f"labelsTr/case{index}.nii.gz"))
        Path(folder, "dataset.json").write_text(json.dumps(description))
        return train(TrainingJob(DataConfig(folder), CONFIG, f"{folder}/out/atlas.mpam"))


def score(cases: list[Case], held_out: list[Case]) -> str:
    atlas = trained(cases)
    return f"{fmean(dice(atlas.segment(scan).mask, label) for scan, label in held_out):.3f}"


def slices(pool: list[Case], held_out: list[Case]) -> None:
    def sparse(label: Volume) -> Volume:
        return label.with_data(label.data.masked_fill((torch.arange(label.shape[1]) % 5 > 0)[:, None], 2))

    choices = {"One whole scan": pool[:1], "Every fifth of five": [(scan, sparse(label)) for scan, label in pool[:5]]}
    print_table(["Labelled", "Dice"], ([name, score(cases, held_out)] for name, cases in choices.items()))


def choice(pool: list[Case], held_out: list[Case]) -> None:
    def row(seed: int) -> list[object]:
        first, *others = random.Random(seed).sample(pool, 21)
        atlas = trained([first])
        ranked = sorted(others, key=lambda case: atlas.segment(case[0]).confidence)
        return [seed, *(score([first, *chosen[:2]], held_out) for chosen in (ranked, others))]

    print_table(["Seed", "Least confident", "Random"], map(row, range(3)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", choices=["slices", "choice"])
    every = read_cases()
    {"slices": slices, "choice": choice}[parser.parse_args().experiment](every[:-20], every[-20:])
