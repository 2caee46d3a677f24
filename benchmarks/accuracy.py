"""Train with the defaults, segment the test scans automatically, and score them with the independent scorer.

    python benchmarks/accuracy.py                            # the headline rows
    python benchmarks/accuracy.py liver:5 liver:5:2          # TASK:SCANS, or TASK:SCANS:DRAW for other training scans
    python benchmarks/accuracy.py heart:6 --unlabelled       # with the other training scans, without their labels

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

HEADLINE = ["abdomen:4", "heart:6", "spine:5", "brain:5", "left-kidney:5", "hippocampus:5"]
HEADER = ["Task:scans", "Dice", "ASSD (mm)", "Lost", "ok", "Sound meshes", "Training", "A scan", "Fitting"]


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


def measure(row: str, config: list[str], unlabelled: bool) -> list[object]:
    organ, count, draw = [*row.split(":"), "0"][:3]
    task, folder = TASKS[organ], OUT / f"{organ}-{count}-{draw}{'-unlabelled' * unlabelled}"
    atlas, predictions = folder / "atlas.mpam", folder / "predictions"
    for cached in folder.glob("atlas.mpam.run/cache/*"):
        cached.unlink()
    dataset = training_set(task, int(count), int(draw), folder)
    more = [*config, *task.options, *["--unlabelled", task.folder / "imagesTr"] * unlabelled]
    training = timed("-m", "torchmpam", "train", dataset, "--out", atlas, "--overwrite", *more)
    scans = task.folder / "imagesTs"
    segmenting = timed("-m", "torchmpam", "segment", atlas, scans, "--out", predictions, "--overwrite")
    scores, results = independent_scores(predictions, task), json.loads((predictions / "results.json").read_text())
    (folder / "scores.json").write_text(json.dumps(scores))
    found = [each for result in results.values() for each in result.get("organs", {"": result}).values()]
    meshes = list(predictions.glob("meshes/*.ply"))
    return [
        row,
        f"{scores['mean']['dice']:.4f}",
        f"{scores['mean']['assd']:.3f}",
        f"{scores['mean'].get('lost', fmean(case['dice'] < 0.1 for case in scores['cases'].values())):.1%}",
        f"{sum(each['status'] == 'ok' for each in found)}/{len(found)}",
        f"{sum(map(is_sound, meshes))}/{len(meshes)}",
        f"{training.seconds:.0f} s, {training.cpu_seconds:.0f} CPU s, {training.gigabytes:.1f} GB",
        f"{segmenting.seconds / len(results):.2f} s, {segmenting.gigabytes:.1f} GB",
        f"{fmean(result['seconds'] for result in results.values()):.2f} s",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=HEADLINE)
    parser.add_argument("--config", help="in place of the defaults")
    parser.add_argument("--unlabelled", action="store_true")
    options = parser.parse_args()
    config = ["--config", options.config] if options.config else []
    print_table(HEADER, [measure(row, config, options.unlabelled) for row in options.rows])
