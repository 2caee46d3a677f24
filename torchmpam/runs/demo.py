"""The whole job on synthetic scans."""

from pathlib import Path

from torchmpam.errors import InputError
from torchmpam.io.files import write_text
from torchmpam.progress import ForEach, silently
from torchmpam.registration import ReferenceConfig
from torchmpam.runs.evaluation import Row, evaluate, pair_cases
from torchmpam.runs.inputs import SegmentingJob
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.segmenting import segment_scans
from torchmpam.runs.synthetic import write_synthetic_dataset
from torchmpam.runs.training import train
from torchmpam.training import AtlasConfig, DataConfig, TuningConfig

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
        config = AtlasConfig(reference=ReferenceConfig(vertices=1500, rounds=1), tuning=TuningConfig(steps, rays=48))
        train(TrainingJob(DataConfig(str(out / data)), config, str(out / atlas), overwrite=True), for_each)
    scans, references = out / "anatomy/imagesTs", out / "anatomy/labelsTs"
    segment_scans(SegmentingJob(out / "anatomy.mpam", [scans], out, references=references, overwrite=True), for_each)
    return evaluate(pair_cases(out, references))
