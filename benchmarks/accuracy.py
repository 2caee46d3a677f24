"""Train with the defaults, segment the test scans automatically, and score them with the independent scorer.

    python benchmarks/accuracy.py                            # the headline rows
    python benchmarks/accuracy.py liver:5 liver:5:2          # ORGAN:SCANS, or ORGAN:SCANS:DRAW for other training scans

Draw 0 is the data set's first cases; any other is a seeded random choice. Needs pymeshlab, which checks the meshes.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

import pymeshlab
import trimesh
from common import OUT, TASKS, Task, independent_scores, print_table, timed

HEADLINE = ["liver:14", "left-kidney:14", "hippocampus:5"]
HEADER = ["Organ:scans", "Dice", "ASSD (mm)", "Worst Dice", "ok", "Sound meshes", "Training", "A scan", "Fitting"]


def training_set(task: Task, count: int, draw: int, folder: Path) -> Path:
    description = json.loads((task.folder / "dataset.json").read_text())
    cases = random.Random(draw).sample(description["training"], count) if draw else description["training"][:count]
    description["training"] = [{key: str(task.folder.resolve() / path) for key, path in case.items()} for case in cases]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "dataset.json").write_text(json.dumps(description))
    return folder


def is_sound(path: Path) -> bool:
    """Closed, manifold, outward-wound, and free of self-intersections."""
    meshes = pymeshlab.MeshSet()
    meshes.load_new_mesh(str(path))
    meshes.compute_selection_by_self_intersections_per_face()
    crossing = meshes.current_mesh().selected_face_number()
    return not crossing and meshes.get_topological_measures()["is_mesh_two_manifold"] and trimesh.load(path).is_volume


def measure(row: str, config: list[str]) -> list[object]:
    organ, count, draw = [*row.split(":"), "0"][:3]
    task, folder = TASKS[organ], OUT / f"{organ}-{count}-{draw}"
    atlas, predictions = folder / "atlas.mpam", folder / "predictions"
    for cached in folder.glob("atlas.mpam.run/cache/*"):
        cached.unlink()
    dataset = training_set(task, int(count), int(draw), folder)
    training = timed(
        "-m", "torchmpam", "train", dataset, "--out", atlas, "--overwrite", *config, "--label", *task.labels
    )
    scans = task.folder / "imagesTs"
    segmenting = timed("-m", "torchmpam", "segment", atlas, scans, "--out", predictions, "--overwrite")
    scores, results = independent_scores(predictions, task), json.loads((predictions / "results.json").read_text())
    (folder / "scores.json").write_text(json.dumps(scores))
    return [
        row,
        f"{scores['mean']['dice']:.4f}",
        f"{scores['mean']['assd']:.3f}",
        f"{min(case['dice'] for case in scores['cases'].values()):.3f}",
        f"{sum(result['status'] == 'ok' for result in results.values())}/{len(results)}",
        f"{sum(map(is_sound, predictions.glob('meshes/*.ply')))}/{len(results)}",
        f"{training.seconds:.0f} s, {training.cpu_seconds:.0f} CPU s, {training.gigabytes:.1f} GB",
        f"{segmenting.seconds / len(results):.2f} s, {segmenting.gigabytes:.1f} GB",
        f"{fmean(result['seconds'] for result in results.values()):.2f} s",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=HEADLINE)
    parser.add_argument("--config", help="in place of the defaults")
    options = parser.parse_args()
    print_table(HEADER, [measure(row, ["--config", options.config] if options.config else []) for row in options.rows])
