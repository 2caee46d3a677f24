"""Draw docs/images/learning-curve.png from the scores that accuracy.py and peers.py have left in benchmarks/out."""

import json
from pathlib import Path

from common import OUT
from matplotlib.figure import Figure

COUNTS = {"liver": (1, 5, 14), "left-kidney": (1, 5, 14), "hippocampus": (1, 5, 20)}
PEERS = {"unet": ("U-Net", "tab:orange"), "multiatlas": ("ANTs multi-atlas", "tab:green")}
# The same peers' Dice on the same scans, from separate runs with bfloat16. The better of two figures is drawn.
ELSEWHERE = {
    ("unet", "liver"): {5: 0.924, 14: 0.926},
    ("unet", "left-kidney"): {5: 0.886, 14: 0.922},
    ("unet", "hippocampus"): {1: 0.854, 5: 0.870, 20: 0.887},
    ("multiatlas", "hippocampus"): {1: 0.798, 5: 0.830},
}


def dice(folders: str) -> list[float]:
    return [json.loads(path.read_text())["mean"]["dice"] for path in sorted(OUT.glob(f"{folders}/scores.json"))]


figure = Figure(figsize=(11, 3.6), layout="constrained")
for axes, (organ, counts) in zip(figure.subplots(1, 3), COUNTS.items(), strict=True):
    axes.plot(counts, [dice(f"{organ}-{count}-0")[0] for count in counts], "o-", label="torchmpam")
    if others := [(count, value) for count in counts for value in dice(f"{organ}-{count}-[1-9]")]:
        axes.plot(*zip(*others, strict=True), "x", color="tab:blue", label="other training scans")
    for peer, (name, colour) in PEERS.items():
        known = ELSEWHERE.get((peer, organ), {})
        best = {n: max([*dice(f"{peer}-{organ}-{n}"), known.get(n, 0)]) for n in counts}
        if any(best.values()):
            axes.plot(*zip(*[pair for pair in best.items() if pair[1]], strict=True), "s-", color=colour, label=name)
    axes.set(title=organ.replace("-", " ").capitalize(), xlabel="Training scans", ylabel="Dice", xscale="log")
    axes.set_xticks(counts, counts)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
figure.savefig(Path(__file__).parents[1] / "docs/images/learning-curve.png", dpi=90)
