"""The whole job on synthetic scans."""

from pathlib import Path

from torchmpam.errors import InputError
from torchmpam.io.files import write_text
from torchmpam.metrics import Scores
from torchmpam.progress import ForEach, silently
from torchmpam.runs.evaluation import evaluate, pair_cases
from torchmpam.runs.inputs import SegmentingJob
from torchmpam.runs.jobs import TrainingJob
from torchmpam.runs.segmenting import segment_scans
from torchmpam.runs.synthetic import write_synthetic_dataset
from torchmpam.runs.training import train
from torchmpam.training import AtlasConfig, DataConfig, TuningConfig

_MARKER = ".torchmpam-demo"


def run_demo(out: Path, for_each: ForEach = silently, steps: int = 400) -> dict[str, Scores]:
    """Train on five scans, segment three others, and score them. An earlier demo in ``out`` is replaced."""
    data, atlas, marker = out / "data", out / "organ.mpam", out / _MARKER
    taken = [path for path in (data, atlas, out / "results.json", out / "report.html", out / "meshes") if path.exists()]
    if not marker.exists() and (taken := [*taken, *out.glob("case*.nii.gz")]):
        raise InputError(f"{taken[0]}: exists already, and is not the demo's; choose another --out")
    write_text(marker, "")
    write_synthetic_dataset(data, training=5, test=3)
    config = AtlasConfig(tuning=TuningConfig(steps=steps))
    train(TrainingJob(DataConfig(str(data)), config, str(atlas), overwrite=True), for_each)
    segment_scans(
        SegmentingJob(atlas, [data / "imagesTs"], out, references=data / "labelsTs", overwrite=True), for_each
    )
    return evaluate(pair_cases(out, data / "labelsTs"))
