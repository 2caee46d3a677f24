"""The whole job on synthetic scans."""

from dataclasses import replace
from pathlib import Path

from torchmpam.errors import InputError
from torchmpam.io.files import write_text
from torchmpam.priors import AppearanceConfig, ContextConfig, ShapeConfig
from torchmpam.priors.appearance.region import RegionConfig
from torchmpam.progress import ForEach, silently
from torchmpam.registration import CurrentsConfig, ReferenceConfig
from torchmpam.runs.evaluation import Row, evaluate, pair_cases
from torchmpam.runs.inputs import SegmentingJob
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.segmenting import segment_scans
from torchmpam.runs.synthetic import write_synthetic_dataset
from torchmpam.runs.training import train
from torchmpam.segmentation import SegmentationConfig
from torchmpam.training import AtlasConfig, DataConfig, TuningConfig

SMALL = AtlasConfig(
    reference=ReferenceConfig(vertices=1000, rounds=1, currents=CurrentsConfig(widths=(0.6, 0.3, 0.15), iterations=12)),
    shape=ShapeConfig(smooth_modes=60),
    clustered_cases=2,
    appearance=AppearanceConfig(modes=16),
    context=ContextConfig(cell=0.06, levels=5, probes=32, hidden=128),
    tuning=TuningConfig(steps=300, cases=3, rays=40, points=160),
    segmentation=SegmentationConfig(region=RegionConfig(first_points=9000)),
)
"""Enough for the synthetic anatomy, in a fraction of the time."""

_MARKER = ".torchmpam-demo"
_NAMES = (
    "anatomy",
    "anatomy.mpam",
    "data",
    "organ.mpam",
    "results.json",
    "report.html",
    "report",
    "volumes.csv",
    "meshes",
)


def run_demo(out: Path, for_each: ForEach = silently) -> list[Row]:
    """Learn three structures from five scans, and score them in three others. An earlier demo in ``out`` is replaced.

    It also learns one of them alone, as ``organ.mpam`` from ``data``, for the manual's examples.
    """
    taken = [out / name for name in _NAMES if (out / name).exists()]
    if not (out / _MARKER).exists() and (taken := [*taken, *out.glob("case*.nii.gz")]):
        raise InputError(f"{taken[0]}: exists already, and is not the demo's; choose another --out")
    write_text(out / _MARKER, "")
    for data, atlas, steps in (("data", "organ.mpam", 300), ("anatomy", "anatomy.mpam", 600)):
        write_synthetic_dataset(out / data, training=5, test=3, whole=data == "anatomy")
        config = replace(SMALL, tuning=replace(SMALL.tuning, steps=steps))
        train(TrainingJob(DataConfig(str(out / data)), config, str(out / atlas), overwrite=True), for_each)
    scans, references = out / "anatomy/imagesTs", out / "anatomy/labelsTs"
    segment_scans(SegmentingJob(out / "anatomy.mpam", [scans], out, references=references, overwrite=True), for_each)
    return evaluate(pair_cases(out, references))
