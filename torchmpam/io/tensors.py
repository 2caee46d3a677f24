"""Files of tensors with a versioned JSON description. Nothing is pickled, so opening one runs no code."""

import json
from collections.abc import Mapping
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.io.files import AnyPath, replacing

_KEY = "torchmpam"


def write_tensors(path: AnyPath, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    """Write a safetensors file, whole or not at all."""
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        scratch.write_bytes(save(plain, {_KEY: json.dumps(description)}))


def read_tensors(path: AnyPath) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, on the CPU, and the description."""
    with safe_open(path, "pt") as file:
        if _KEY not in (metadata := file.metadata() or {}):
            raise InputError("is a safetensors file of another program; give an atlas from `torchmpam train`")
        return {name: file.get_tensor(name).clone() for name in file.keys()}, json.loads(metadata[_KEY])  # noqa: SIM118
