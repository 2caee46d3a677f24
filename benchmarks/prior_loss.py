"""A U-Net on a few labelled hippocampi, with and without `ShapePriorLoss` on the other training scans, unlabelled.

    python benchmarks/accuracy.py hippocampus:1 hippocampus:5
    python benchmarks/prior_loss.py 1 5

The network, its augmentation and its schedule are the peer's. The atlas is made from the same labelled scans. With
--spare, 24 training scans are held out and scored in place of the test scans, for tuning. Needs MONAI.
"""

import argparse
import json
import time
from statistics import fmean

import torch
import torch.nn.functional as F
from common import OUT, TASKS, print_table
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from torchmpam import Atlas, read_volume
from torchmpam.geometry.meshing import largest_piece
from torchmpam.geometry.transforms import rotation_matrix
from torchmpam.nn import ShapePriorLoss

FOLDER, PATCH, WARM_UP, WEIGHT = TASKS["hippocampus"].folder, (40, 56, 40), 0.2, 1.0
SPARE = slice(20, 44)


def load(path: str) -> torch.Tensor:
    """The standardised image and its label. All these scans are stored in RAS, at 1 mm."""
    image, label = (read_volume(FOLDER / each).data for each in (path, path.replace("images", "labels")))
    return torch.stack([(image - image.mean()) / image.std(), (label > 0).float()])


def patches(cases: list[torch.Tensor]) -> torch.Tensor:
    """Two cases, each under a random affine and elastic warp."""
    drawn, lattice = [], torch.cartesian_prod(*(torch.arange(size) - size / 2 for size in PATCH)).view(*PATCH, 3)
    for index in torch.randint(len(cases), (2,)):
        size = torch.tensor(cases[index].shape[1:])
        strain = (1 + 0.07 * torch.randn(())) * torch.eye(3) + 0.04 * torch.randn(3, 3)
        ripple = F.interpolate(torch.randn(1, 3, 5, 5, 5), PATCH, mode="trilinear")[0].movedim(0, -1)
        voxels = lattice @ (rotation_matrix(0.085 * torch.randn(3)) @ strain) + ripple + size / 2 + 2 * torch.randn(3)
        grid = (2 * voxels / (size - 1) - 1).flip(-1)
        drawn.append(F.grid_sample(cases[index][None], grid[None], align_corners=True))
    return torch.cat(drawn)


def distorted(images: torch.Tensor) -> torch.Tensor:
    gain, bias = 0.15 * torch.randn(2, len(images), 1, 1, 1, 1)
    return images * (1 + gain) + bias + 0.1 * torch.rand_like(gain) * torch.randn_like(images)


def train(labelled: list, unlabelled: list, prior: ShapePriorLoss | None, steps: int, shape_only: bool) -> tuple:
    """The network, the CPU seconds of one of its later steps, and how many of those are spent in the prior's loss."""
    network = UNet(3, 1, 1, (16, 32, 64, 128), (2, 2, 2), num_res_units=2, norm="batch")
    network, supervised = network.to(memory_format=torch.channels_last_3d), DiceCELoss(sigmoid=True, batch=True)
    optimiser, totals, inside = torch.optim.AdamW(network.parameters(), 3e-3), [], [0.0]
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimiser, steps, 0.9)
    for step in range(steps):
        began, (images, labels) = time.process_time(), patches(labelled).chunk(2, 1)
        if prior is None or step < WARM_UP * steps:
            loss = supervised(network(distorted(images)), labels)
        else:
            others = patches(unlabelled)[:, :1]
            logits, other_logits = network(distorted(torch.cat([images, others]))).chunk(2)
            entered = time.process_time()
            loss = prior(other_logits, torch.eye(4), None if shape_only else others)
            inside.append(time.process_time() - entered)
            loss = WEIGHT * loss + supervised(logits, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        totals.append(time.process_time() - began)
    return network.eval(), fmean(totals[steps // 2 :]), fmean(inside[-steps // 2 :])


@torch.no_grad()
def dice(network: UNet, case: torch.Tensor) -> float:
    image, label = case
    padding = [each for size in reversed(image.shape) for each in (4, 4 + -size % 8)]
    logits = F.pad(network(F.pad(image, padding)[None, None])[0, 0], [-each for each in padding])
    mask = torch.from_numpy(largest_piece((logits > 0).numpy())) if (logits > 0).any() else logits > 0
    return float(2 * label[mask].sum() / (mask.sum() + label.sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", type=int, nargs="+", help="of labelled scans")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--shape-only", action="store_true", help="give the loss no images")
    parser.add_argument("--spare", action="store_true")
    options = parser.parse_args()
    description = json.loads((FOLDER / "dataset.json").read_text())
    cases = [load(case["image"]) for case in description["training"]]
    tests = cases[SPARE] if options.spare else list(map(load, description["test"]))
    if options.spare:
        del cases[SPARE]
    rows = []
    for count in options.counts:
        prior, errors = ShapePriorLoss(Atlas.load(OUT / f"hippocampus-{count}-0/atlas.mpam")), []
        for loss in (None, prior):
            scores = []
            for seed in options.seeds:
                torch.manual_seed(seed)
                network, step, inside = train(cases[:count], cases[count:], loss, options.steps, options.shape_only)
                scores.append(fmean(dice(network, case) for case in tests))
            errors.append(1 - fmean(scores))
            each = ", ".join(f"{score:.4f}" for score in scores)
            times = f"{step:.2f} s", f"{inside:.2f} s"
            rows.append(
                [count, bool(loss), f"{fmean(scores):.4f} ({each})", f"{1 - errors[-1] / errors[0]:.1%}", *times]
            )
    print_table(["Labelled", "Prior", "Dice (each seed)", "Less error", "CPU a step", "Of that, the prior"], rows)


if __name__ == "__main__":
    main()
