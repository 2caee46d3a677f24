"""The papers' tables on our CT scans.

    python benchmarks/papers.py [clustering] [livers] [kidneys] [ablation]

Each part prints Markdown. Figure 7 goes to docs/images/eigenvalues.png.
"""

import argparse
import copy
import csv
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
import torch
import yaml
from common import OUT, TASKS, print_table, timed
from matplotlib.figure import Figure

from torchmpam import Atlas, read_volume
from torchmpam.clustering import spectral_embedding
from torchmpam.geometry import mask_to_surface, remesh, sample_profiles
from torchmpam.io import Organ, read_mask
from torchmpam.metrics import Scores, score
from torchmpam.priors import Normalisation, Scan
from torchmpam.priors.appearance.examples import cluster_case
from torchmpam.progress import with_progress
from torchmpam.runs.jobs import TrainingJob, parse_job
from torchmpam.runs.training import fit
from torchmpam.segmentation import SegmentationConfig, Stage
from torchmpam.training import AtlasConfig, DataConfig, ScanDataModule

ROOT, DATASET = Path(__file__).parents[1], TASKS["liver"].folder
SIZES = (3856, 7586, 11760, 35280)
# From the true pose, nothing is asked of the context model, so its tuning is skipped.
UNTUNED = {"tuning": {"steps": 1}}


def published(name: str) -> AtlasConfig:
    return parse_job(["--config", str(ROOT / f"configs/paper-{name}.yaml")]).atlas


def changed(config: AtlasConfig, *changes: dict[str, Any]) -> AtlasConfig:
    def merge(old: Any, new: Any) -> Any:
        return old | {key: merge(old[key], new[key]) for key in new} if isinstance(old, dict) else copy.deepcopy(new)

    values = msgspec.to_builtins(config)
    for change in changes:
        values = merge(values, change)
    return msgspec.convert(values, AtlasConfig)


def spread(values: Any) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}"


def clustering() -> None:
    """Their table 1 and figure 7, on the 14 training livers."""
    data, config = ScanDataModule(DataConfig(str(DATASET), labels=("liver",))), published("mpam")
    results: dict[str, list[list[tuple[float, int]]]] = {name: [] for name in ("single", "cascade", "hierarchical")}
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    plots = list(figure.subplots(1, 2, sharey=True))
    for number, case in enumerate(data.cases):
        image, (mask, _) = data.read(case)
        base = mask_to_surface(mask, SIZES[1])
        surfaces = [remesh(base, round(1.04 * size)) for size in SIZES]
        (level,) = Scan(image, Normalisation.of_case(image, base, by_scan=False)).pyramid([1.0], base.vertices, 25)
        for variant, rows in results.items():
            settings = config.appearance.rays, replace(config.clustering, variant=variant)
            posteriors = [cluster_case(level, surface, 1.0, *settings) for surface in surfaces]
            rows.append([(float(each.any(1).float().mean()), each.shape[1]) for each in posteriors])
        if number < len(plots):
            for surface in surfaces:
                profiles = sample_profiles(image, surface.vertices, surface.normals(), torch.arange(-9.0, 7))
                values = spectral_embedding(profiles, sigma=960, edges=surface.topology.edges).eigenvalues
                plots[number].plot(range(1, 21), values, ".-", label=f"{len(profiles):,} vertices")
            plots[number].set(title=f"Liver {number + 1}", xlabel="Rank", xticks=[1, 5, 10, 15, 20])
    plots[0].set(ylabel="Eigenvalue")
    plots[1].legend()
    figure.savefig(ROOT / "docs/images/eigenvalues.png", dpi=90)
    rows = [
        [name, *(f"{100 * kept:.0f} %, {modes:.0f}" for kept, modes in np.mean(each, 0))]
        for name, each in results.items()
    ]
    print_table(["Profiles kept, modes", *(f"{size:,}" for size in SIZES)], rows)


def livers() -> None:
    """Their table 2, by leave-one-out over the 14 training livers, from the true pose."""
    configs = {"mpam": published("mpam")}
    for measure in ("absolute", "linear", "mahalanobis"):
        configs[f"pcap-{measure}"] = changed(published("pcap"), {"appearance": {"measure": measure}})
    linear = {"measure": "linear"}
    configs["mpam-linear"] = changed(published("mpam"), {"appearance": linear, "clustering": linear})
    (folder := OUT / "papers").mkdir(parents=True, exist_ok=True)
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"atlas": msgspec.to_builtins(changed(config, UNTUNED))}))
    options = "--label", "liver", "--folds", "loo", "--true-pose", "--overwrite"
    timed(
        "-m",
        "torchmpam",
        "crossval",
        DATASET,
        "--out",
        folder / "livers",
        *options,
        "--config",
        *(folder / f"{name}.yaml" for name in configs),
    )
    cases = list(csv.DictReader((folder / "livers/cases.csv").read_text(encoding="utf-8").splitlines()))
    metrics = ("assd", "voe", "msd", "srvd")
    rows = [
        [name, *(spread([float(case[key]) for case in cases if case["config"] == name]) for key in metrics)]
        for name in configs
    ]
    print_table(["Prior", "ASSD (mm)", "VOE (%)", "MSD (mm)", "SRVD (%)"], rows)


def trained(config: AtlasConfig, label: str, cases: int) -> Atlas:
    job = TrainingJob(atlas=config, trainer={"logger": False, "enable_checkpointing": False})
    data = ScanDataModule(DataConfig(str(DATASET), labels=(label,), cases=cases))
    return fit(job, data, OUT / "papers", OUT / "papers/cache", with_progress).atlas


def tested(atlas: Atlas, label: str, true_pose: bool) -> list[Scores]:
    scores = []
    for path in sorted(DATASET.glob("imagesTs/*")):
        truth = read_mask(DATASET / "labelsTs" / path.name, Organ([label]))
        scores.append(score(atlas.segment(read_volume(path), truth if true_pose else None).mask, truth))
    return scores


def kidneys() -> None:
    """Hufnagel's table: 10 training scans, automatic, on the 8 test scans."""
    atlas, rows = trained(published("ssm"), "2", 10), []
    for name, more in {"Deformable model": (), "ASM": (Stage(0, 10, moves="asm"),)}.items():
        atlas.config = replace(atlas.config, stages=atlas.config.stages + more)
        scores = tested(atlas, "2", true_pose=False)
        for title, values in (("mean", [each.assd for each in scores]), ("maximum", [each.msd for each in scores])):
            rows.append([f"{name}, {title}", *(f"{value:.2f}" for value in (*values, fmean(values)))])
    print_table(["Distance (mm)", *map(str, range(1, 9)), "Mean"], rows)


def ablation() -> None:
    """From the paper's MPAM to the default, a change a row: 14 training livers, 8 test scans, from the true pose."""
    default, rows = AtlasConfig(), []
    within_model = SegmentationConfig(
        stages=tuple(stage for stage in default.segmentation.stages if stage.moves == "model")
    )

    def row(name: str, atlas: Atlas, segmentation: SegmentationConfig) -> None:
        atlas.config = segmentation
        scores = tested(atlas, "1", true_pose=True)
        rows.append([name, f"{fmean(each.dice for each in scores):.3f}", spread([each.assd for each in scores])])

    paper = trained(changed(published("mpam"), UNTUNED), "1", 14)
    row("MPAM and simplex mesh, as published", paper, paper.config)
    row("+ the SSM and the robust energy in place of the simplex mesh", paper, within_model)
    one_scale = {"appearance": {"scales": 1}}
    one_ray = changed(default, one_scale, {"appearance": {"rays": {"side_distance": 0}}})
    row("+ modes merged and tuned", trained(one_ray, "1", 14), within_model)
    row("+ four side rays", trained(changed(default, one_scale), "1", 14), within_model)
    atlas = trained(default, "1", 14)
    row("+ three scales", atlas, within_model)
    row("+ free stages: the default", atlas, default.segmentation)
    k_means = changed(default, {"clustering": {"variant": "k-means"}})
    row("The default, tuned from k-means", trained(k_means, "1", 14), default.segmentation)
    print_table(["Method", "Dice", "ASSD (mm)"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (clustering, livers, kidneys, ablation)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
