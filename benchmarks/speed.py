"""The numerical core beside its peers, in one run, on a real liver. Needs scikit-learn, pycpd and MONAI.

python benchmarks/speed.py [--device cuda]
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pycpd
import torch
from common import TASKS, print_table
from monai import metrics as peer_metrics
from scipy import sparse
from scipy.sparse.linalg import eigsh
from sklearn.neighbors import kneighbors_graph

from torchmpam import Surface, Volume
from torchmpam.clustering import spectral_embedding
from torchmpam.geometry import mask_to_surface, remesh, sample_profiles
from torchmpam.geometry.transforms import homogeneous, rotation_matrix, transform_points
from torchmpam.metrics import score
from torchmpam.registration import em_icp
from torchmpam.training import DataConfig, ScanDataModule


def best_of(repeats: int, work: Callable[[], Any]) -> tuple[float, Any]:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times), result


def row(name: str, ours: float, peer: str, theirs: float, quality: str) -> list[object]:
    return [name, f"{ours:.3f} s", f"{peer}: {theirs:.2f} s", f"{theirs / ours:.1f}x", quality]


def embedding(scan: Volume, surface: Surface) -> list[object]:
    surface = remesh(surface, 7900)
    profiles = sample_profiles(scan, surface.vertices, surface.normals(), torch.arange(-9.0, 7).to(surface.vertices))[
        :7586
    ]

    def peer() -> np.ndarray:
        graph = kneighbors_graph(profiles.cpu().numpy(), round(0.14 * len(profiles)), mode="distance", n_jobs=-1)
        graph.data = np.exp(-(graph.data**2) / (2 * 960**2))
        graph = graph.maximum(graph.T)
        scaling = sparse.diags(np.asarray(graph.sum(1)).ravel() ** -0.5)
        return eigsh(scaling @ graph @ scaling, 20, which="LA")[1][:, -3:]

    (ours, result), (theirs, exact) = best_of(5, lambda: spectral_embedding(profiles, 960)), best_of(2, peer)
    cosine = np.linalg.svd(np.linalg.qr(result.eigenvectors[:, :3].cpu())[0].T @ exact)[1].min()
    return row(
        f"`spectral_embedding`, {len(profiles):,} profiles",
        ours,
        "scikit-learn and SciPy",
        theirs,
        f"cosine {cosine:.4f}",
    )


def registration(surface: Surface) -> list[object]:
    dense = remesh(surface, 20000).vertices
    linear = rotation_matrix(torch.tensor([0.15, -0.1, 0.2])) @ torch.tensor(
        [[1.1, 0.08, 0], [0, 0.92, 0.05], [0, 0, 1.05]]
    )
    truth, (source, other) = (
        homogeneous(linear, torch.tensor([20.0, -10, 30])).to(dense),
        dense[torch.randperm(len(dense))[:6000]].chunk(2),
    )
    target, true = transform_points(truth, other), transform_points(truth, source)
    ours, result = best_of(5, lambda: em_icp(source, target, "affine"))
    centre = target.mean(0).cpu().double().numpy()
    points = {"X": target.cpu().double().numpy() - centre, "Y": source.cpu().double().numpy() - centre}
    theirs, moved = best_of(1, lambda: pycpd.AffineRegistration(**points).register()[0] + centre)
    errors = [
        float((each - true).norm(dim=1).mean())
        for each in (transform_points(result.matrix, source), torch.tensor(moved).to(true))
    ]
    return row(
        "`em_icp`, affine, 3,000 points", ours, "pycpd", theirs, f"error {errors[0]:.2f} mm against {errors[1]:.2f}"
    )


def scoring(mask: Volume) -> list[object]:
    voxels = torch.nn.functional.interpolate(mask.data[None, None].float(), (512, 512, 120)).bool()
    spacing = (mask.spacing * torch.tensor(mask.shape) / torch.tensor([512, 512, 120])).tolist()
    pair, affine = (voxels.roll((3, -2, 1), (2, 3, 4)), voxels), torch.tensor([*spacing, 1]).diag()

    def peer() -> None:
        peer_metrics.compute_dice(*pair)
        peer_metrics.compute_surface_dice(*pair, [2.0], spacing=spacing)
        peer_metrics.compute_average_surface_distance(*pair, symmetric=True, spacing=spacing)
        peer_metrics.compute_hausdorff_distance(*pair, percentile=95, spacing=spacing)
        peer_metrics.compute_hausdorff_distance(*pair, spacing=spacing)

    ours = best_of(3, lambda: score(*(Volume(each[0, 0], affine) for each in pair)))[0]
    return row("All metrics, 512 x 512 x 120", ours, "MONAI", best_of(1, peer)[0], "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    data = ScanDataModule(DataConfig(str(TASKS["liver"].folder), labels=("liver",)))
    scan, mask = (volume.to(device) for volume in data.read(data.cases[0]))
    surface = mask_to_surface(mask)
    print_table(
        ["Work", "torchmpam", "Peer", "Ratio", "Quality"],
        [embedding(scan, surface), registration(surface), scoring(mask)],
    )
