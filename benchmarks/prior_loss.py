"""One small U-Net, with one augmentation and one CPU time, with and without the priors. Needs MONAI.

    python benchmarks/accuracy.py heart:6 hippocampus:2
    OMP_NUM_THREADS=1 python benchmarks/prior_loss.py heart:6 hippocampus:2

The atlas is made from the same labelled scans; its training is not counted. The other training scans are the unlabelled
ones. With --spare, the last ten of those are held out and scored in place of the test scans, for tuning.
"""

import argparse
import json
import time
from copy import deepcopy
from statistics import fmean, stdev

import torch
import torch.nn.functional as F
from common import OUT, TASKS, print_table
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from torchmpam import Atlas, Volume, nn, read_volume
from torchmpam.geometry.meshing import ranked_pieces
from torchmpam.geometry.resampling import downsample, resample_mask
from torchmpam.geometry.transforms import homogeneous, rotation_matrix
from torchmpam.metrics import score

GRIDS = {"heart": (2.8, (56, 56, 6)), "hippocampus": (1.0, (32, 48, 32))}  # mm, and a patch's voxels.
ARMS = {"Alone": "", "Mean teacher": "teacher", "Prior loss": "loss", "Shape augmentation": "warp", "Both": "loss warp"}
TESTS = 16  # The first so many test scans are scored.
EVERY = 3  # The prior loss costs several steps, so it is in only one of so many.
FIELD_MM = 190.0  # The network sees only the middle of a scan.
WARM_UP, WORST_MM = 0.4, 100.0  # The share of the time without unlabelled scans; the HD95 of an empty result.


class Network(torch.nn.Module):
    """Thick slices are segmented one at a time."""

    def __init__(self, classes: int, is_flat: bool) -> None:
        super().__init__()
        widths, self.is_flat = (8, 16, 32, 64) if is_flat else (8, 16, 32), is_flat
        self.body = UNet(3 - is_flat, 1, 8, widths, [2] * (len(widths) - 1), num_res_units=1, norm="batch", act="relu")
        self.head = torch.nn.Linear(8, classes)
        self.head.bias.data[0] = 3  # Most is background.

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.is_flat:
            features = self.body(images.movedim(-1, 1).flatten(0, 1)).unflatten(0, (len(images), -1)).movedim(1, -1)
        else:
            features = self.body(images.contiguous(memory_format=torch.channels_last_3d))
        return self.head(features.movedim(1, -1)).movedim(-1, 1)


class Experiment:
    def __init__(self, row: str, spare: bool) -> None:
        name, count = row.split(":")
        (self.spacing, self.size), self.task = GRIDS[name], TASKS[name]
        self.atlas, self.is_flat = Atlas.load(OUT / f"{name}-{count}-0/atlas.mpam"), self.size[2] < 16
        description = json.loads((self.task.folder / "dataset.json").read_text())
        paths = [case["image"] for case in description["training"]]
        tests = sorted(f"imagesTs/{path.name}" for path in self.task.folder.glob("imagesTs/*.nii*"))
        self.tests = list(map(self.read, paths[-10:] if spare else tests[:TESTS]))
        cases = [self.prepared(*self.read(path)) for path in paths[: -10 if spare else None]]
        self.labelled, self.unlabelled = cases[: int(count)], [{**each, "label": None} for each in cases[int(count) :]]

    def read(self, path: str) -> tuple[Volume, Volume]:
        scan, labels = (read_volume(self.task.folder / each) for each in (path, path.replace("images", "labels")))
        return scan, labels.with_data((labels.data > 0 if self.task.labels else labels.data).byte())

    def prepared(self, scan: Volume, labels: Volume) -> dict:
        scan = downsample(scan.around(scan.corners.mean(0), FIELD_MM / 2), self.spacing).in_world_order()
        image = (scan.channels - scan.data.mean()) / scan.data.std()
        return {"image": image, "label": resample_mask(labels, scan).channels, "affine": scan.affine}

    def patch(self, case: dict) -> tuple[torch.Tensor, ...]:
        """Near the scan's middle, under a random affine and elastic warp: the image, any label, and the affine."""
        size, whole = torch.tensor(self.size).float(), torch.tensor(case["image"].shape[1:]).float()
        free = torch.tensor([1.0, 1.0, 1.0 - self.is_flat])
        turn = torch.randn(3) * (torch.tensor([0, 0, 0.3]) if self.is_flat else 0.1)
        change = (0.08 * torch.randn(()) * torch.eye(3) + 0.04 * torch.randn(3, 3)) * free * free[:, None]
        linear = rotation_matrix(turn) @ (torch.eye(3) + change)
        start = (whole / 2 + (1 + (whole - size).relu() / 4) * torch.randn(3) - linear @ size / 2).round()
        ripple = F.interpolate(torch.randn(1, 3, 5, 5, 5), self.size, mode="trilinear")[0].movedim(0, -1) * free
        voxels = Volume(torch.zeros(self.size), matrix := homogeneous(linear, start)).points() + ripple
        image, label = (
            None if each is None else Volume(each, torch.eye(4)).sample(voxels, mode).movedim(-1, 0)[None]
            for each, mode in ((case["image"], "bilinear"), (case["label"], "nearest"))
        )
        return image, label, case["affine"] @ matrix.double()

    def train(self, aids: str, seconds: float) -> tuple[Network, int]:
        network = Network(1 + len(self.atlas.structures), self.is_flat)
        teacher, optimiser = deepcopy(network).eval(), torch.optim.AdamW(network.parameters())
        supervised = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
        prior, warp = nn.ShapePriorLoss(self.atlas), nn.RandAtlasWarpd(self.atlas, prob=0.5)
        began, steps = time.process_time(), 0
        while (done := (time.process_time() - began) / seconds) < 1:
            optimiser.param_groups[0]["lr"], steps = 1e-2 * (1 - done) ** 0.9, steps + 1
            cases = (self.labelled[n] for n in torch.randint(len(self.labelled), (2,)))
            images, labels, _ = zip(
                *(self.patch(warp(each) if "warp" in aids else each) for each in cases), strict=True
            )
            other, _, affine = self.patch(self.unlabelled[torch.randint(len(self.unlabelled), ())])
            uses_other = done > WARM_UP and ("teacher" in aids or ("loss" in aids and steps % EVERY == 0))
            logits = network(distorted(torch.cat([*images, *[other] * uses_other])))
            loss = supervised(logits[:2], torch.cat(labels))
            if uses_other and "loss" in aids:
                loss = loss + prior(logits[2:], affine, other) / 2
            elif uses_other:
                with torch.no_grad():
                    target = teacher(other).max(1, keepdim=True).indices
                loss = loss + supervised(logits[2:], target) / 2
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            if "teacher" in aids:
                for mean, own in zip(teacher.state_dict().values(), network.state_dict().values(), strict=True):
                    mean.lerp_(own, 0.05) if mean.is_floating_point() else None
        return network.eval(), steps

    @torch.no_grad()
    def predicted(self, network: Network, scan: Volume, truth: Volume) -> Volume:
        case = self.prepared(scan, truth)
        padding = [each for size in reversed(case["image"].shape[1:]) for each in (0, -size % 8)]
        logits = F.pad(network(F.pad(case["image"][None], padding, "replicate"))[0], [-each for each in padding])
        return scan.with_data(
            Volume(logits, case["affine"]).sample(scan.points(), padding="zeros").max(-1).indices.byte()
        )

    def scores(self, predictions: list[Volume]) -> tuple[float, float]:
        """The mean Dice and HD95."""
        each = [
            score(*(labels.with_data(labels.data == value) for labels in (predicted, truth)))
            for predicted, (_, truth) in zip(predictions, self.tests, strict=True)
            for value in self.atlas.values.values()
        ]
        return fmean(one.dice for one in each), fmean(min(one.hd95, WORST_MM) for one in each)


def distorted(images: torch.Tensor) -> torch.Tensor:
    gain, bias = 0.25 * torch.randn(2, len(images), 1, 1, 1, 1)
    return images * gain.exp() + bias + 0.1 * torch.rand_like(gain) * torch.randn_like(images)


def largest_pieces(labels: Volume) -> Volume:
    kept = [torch.from_numpy(ranked_pieces((labels.data == n).numpy())[0] == 1) for n in labels.data.unique()[1:]]
    return labels.with_data(labels.data * sum(kept))


def measure(row: str, options: argparse.Namespace) -> list[list[object]]:
    experiment, results = Experiment(row, options.spare), {}
    scans = [scan for scan, _ in experiment.tests]

    def add(name: str, steps: int, predictions: list[Volume]) -> None:
        results.setdefault(name, []).append((*experiment.scores(predictions), steps))
        print(row, name, results[name][-1], flush=True)

    for seed in options.seeds:
        for name in options.arms:
            torch.manual_seed(seed)
            network, steps = experiment.train(ARMS[name], options.seconds)
            add(name, steps, predictions := [experiment.predicted(network, *case) for case in experiment.tests])
            if name in ("Alone", "Mean teacher"):
                add(f"{name}, largest piece", steps, list(map(largest_pieces, predictions)))
            if name == "Both":
                add(
                    "Both, refined",
                    steps,
                    [each.labels for each in map(experiment.atlas.refine, scans, predictions, strict=True)],
                )

    def spread(values: tuple[float, ...], digits: int) -> str:
        return f"{fmean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")

    if not options.spare:
        add("The atlas alone", 0, [experiment.atlas.segment(scan).labels for scan in scans])
    return [[row, name, *map(spread, zip(*own, strict=True), (3, 1, 0), strict=True)] for name, own in results.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="+", metavar="TASK:SCANS")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--spare", action="store_true")
    options = parser.parse_args()
    header = ["Task:scans", "Training", "Dice", "HD95 (mm)", "Steps"]
    print_table(header, [line for row in options.rows for line in measure(row, options)])
