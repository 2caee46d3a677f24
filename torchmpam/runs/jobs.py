"""A training job, and how it is read from YAML files and command-line options."""

import argparse
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser
from pytorch_lightning import Trainer

from torchmpam.errors import InputError
from torchmpam.io.files import reading
from torchmpam.training import AtlasConfig, DataConfig


@dataclass(frozen=True)
class TrainingJob:
    """One training.

    Args:
        data: The labelled scans.
        atlas: How the atlas is made.
        out: The atlas file to write. Logs, checkpoints and cached work go into a folder of its name plus ``.run``.
        resume: Whether to go on from that folder's last checkpoint, which must be of the same data and settings.
        overwrite: Whether an existing atlas may be replaced, and a checkpoint of another job passed over.
        trainer: Arguments of Lightning's ``Trainer``.
    """

    data: DataConfig = field(default_factory=DataConfig)
    atlas: AtlasConfig = field(default_factory=AtlasConfig)
    out: str = "atlas.mpam"
    resume: bool = False
    overwrite: bool = False
    trainer: dict[str, Any] = field(default_factory=dict)


def parse_job(arguments: Sequence[str]) -> TrainingJob:
    """From ``--config FILE`` options and dotted ones such as ``--atlas.tuning.steps 500``; later ones win."""
    parser = ArgumentParser(prog="train.py", description="Train an atlas with Lightning.", exit_on_error=False)
    parser.add_argument("--config", action="config", help="A YAML file of these options; may be given more than once.")
    parser.add_class_arguments(TrainingJob, skip={"trainer"})
    parser.add_class_arguments(Trainer, "trainer", instantiate=False)
    defaults = parser.get_defaults()
    files = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    files.add_argument("--config", type=Path, action="append", default=[])
    for path in files.parse_known_args(arguments)[0].config:
        _check_keys(path, list(defaults.keys()))
    try:
        options = parser.instantiate(parser.parse_args(arguments))
    except (ArgumentError, ValueError) as error:
        raise InputError(re.sub(r"\s+", " ", str(error))) from None
    changed = {key: value for key, value in vars(options.trainer).items() if value != defaults.trainer[key]}
    return TrainingJob(options.data, options.atlas, options.out, options.resume, options.overwrite, changed)


def _check_keys(path: Path, known: list[str]) -> None:
    """Name a mistyped key, and the nearest right one."""

    def check(section: dict[str, Any], prefix: str) -> None:
        for name, value in section.items():
            key = f"{prefix}{name}"
            if any(option.startswith(f"{key}.") for option in known):
                check(value if isinstance(value, dict) else {}, f"{key}.")
            elif key not in known:
                (close,) = difflib.get_close_matches(key.lower(), choices, n=1, cutoff=0)
                raise InputError(f"there is no setting {key!r}; did you mean {close!r}?")

    choices = {option.rsplit(".", depth)[0] for option in known for depth in range(4)}
    with reading(path, "a YAML config"):
        check(yaml.safe_load(path.read_bytes()) or {}, "")
