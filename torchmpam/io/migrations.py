"""Atlases, shape models and checkpoints of earlier formats, as today's code would have stored them.

Formats 1 and 2 hold one structure. Their context network is today's, with one class and without its newer inputs.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchmpam.errors import InputError

FORMAT_VERSION = 3

type Stored = dict[str, Any]

_PRIORS = ("shape_prior.", "appearance_prior.")
_RESTARTS = ("convincing", "nearby", "elsewhere", "larger")


def current_atlas(tensors: Mapping[str, Tensor], description: Stored) -> tuple[dict[str, Tensor], Stored]:
    """An atlas or a shape model of any released format. One of a later format, or that diverged, is refused."""
    version = description["version"]
    if version > FORMAT_VERSION:
        raise InputError(f"has format {version}, newer than {FORMAT_VERSION}; upgrade torchmpam")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError("has values that are not finite; train it again")
    if version == FORMAT_VERSION or "appearance" not in description:
        return dict(tensors), description
    appearance, summary = description["appearance"], dict(description["summary"])
    summary |= {"name": summary.pop("organ"), "boundary": summary.pop("signs")[0]}
    reading = {"normalisation": appearance["normalisation"], "spacings": description["spacings"]}
    like = tensors["shape_prior.mean"]
    arrangement = {
        "arrangement.poses": torch.eye(4).to(like)[None],
        "arrangement.modes": like.new_zeros(0, 1, 3, 4),
        "arrangement.touching": torch.zeros(1, 1, dtype=torch.bool, device=like.device),
    }
    renamed = {"structures.0." * name.startswith(_PRIORS) + name: tensor for name, tensor in tensors.items()}
    return renamed | arrangement, {
        "version": FORMAT_VERSION,
        "structures": [{"shape": description["shape"], "appearance": appearance, "summary": summary}],
        "context": reading | {"config": _context(description["context"], version)},
        "arrangement": {},
        "segmentation": _segmentation(description["segmentation"], version),
        "summary": {"cases": summary["cases"]},
    }


def update_checkpoint(checkpoint: Stored) -> None:
    """Change a Lightning checkpoint in place. The parameters keep their order, so the optimiser's state holds."""
    state, stored = checkpoint["state_dict"], checkpoint["torchmpam"]
    version, config = stored["atlas"]["version"], stored["config"]
    tensors = {name.removeprefix("atlas."): tensor for name, tensor in state.items() if name != "registered"}
    tensors, stored["atlas"] = current_atlas(tensors, stored["atlas"])
    if version < FORMAT_VERSION:
        checkpoint["state_dict"] = {f"atlas.{name}": each for name, each in tensors.items()}
        checkpoint["state_dict"]["registered"] = state["registered"]
        config["context"] = _context(config["context"], version)
        config["segmentation"] = _segmentation(config["segmentation"], version)
        stored |= {"turns": [torch.eye(3).tolist()] * len(state["registered"]), "labels": [0]}


def _context(config: Stored, version: int) -> Stored:
    return {"standardised": version > 1} | config | {"likeness": False, "spread": 1.6}


def _segmentation(config: Stored, version: int) -> Stored:
    """Their network was never shown a patient the wrong way round, and is less sure of what is inside."""
    kept = {name: value for name, value in config.items() if name not in _RESTARTS}
    return kept | {"localisation": {"any_orientation": False}, "region": {"weight": 0.08 if version > 1 else 0.0}}
