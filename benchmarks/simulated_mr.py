"""Train and test on abdominal CT that is made to look like MR with 8 mm slices.

    python benchmarks/simulated_mr.py liver:5

Fat is bright and air and bone dark, and each scan has its own gain, tone curve, bias field and Rician noise. This tries
the path that normalises by scan; it is no stand-in for real MR's contrast and artefacts.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from accuracy import HEADER, measure
from common import TASKS, Task, print_table
from shifts import thick_slices

from torchmpam import Volume, read_volume, write_volume
from torchmpam.io import Organ, read_mask

HOUNSFIELD, SIGNAL = (-125, -115, -60, -10, 50, 200, 275), (0.0, 0.9, 0.9, 0.2, 0.3, 0.65, 0.1)


def like_mr(scan: Volume, mask: Volume) -> tuple[Volume, Volume]:
    signal = torch.from_numpy(np.interp(scan.data.numpy(), HOUNSFIELD, SIGNAL)).float()
    scan, mask = thick_slices(8)(scan.with_data(signal), mask)
    bias = F.interpolate(0.25 * torch.randn(1, 1, 3, 3, 3), scan.shape, mode="trilinear", align_corners=True)[0, 0]
    signal = scan.data ** (0.15 * torch.randn(())).exp() * bias.exp()
    noisy = (signal + 0.02 * torch.randn_like(signal)).hypot(0.02 * torch.randn_like(signal))
    return scan.with_data(noisy * 800 * torch.randn(()).exp()), mask


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("row", metavar="ORGAN:SCANS")
    row = parser.parse_args().row
    task = TASKS[row.split(":")[0]]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        for image in sorted(task.folder.glob("imagesT?/*.nii*")):
            label = task.folder / image.parent.name.replace("images", "labels") / image.name
            pair = like_mr(read_volume(image), read_mask(label, Organ(task.labels)))
            for volume, path in zip(pair, (image, label), strict=True):
                write_volume(volume, name / path.relative_to(task.folder))
        Path(name, "dataset.json").write_text((task.folder / "dataset.json").read_text().replace('"CT"', '"MR"'))
        TASKS[f"mr-{row.split(':')[0]}"] = Task(Path(name), ["1"])
        print_table(HEADER, [measure(f"mr-{row}", [])])
