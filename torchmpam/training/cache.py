"""Results of slow per-case work, kept on disk by the content of their inputs."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume
from torchmpam.io.tensors import read_tensors, write_tensors


@dataclass(frozen=True)
class Cache:
    """A changed scan, label or setting has another key, so an entry is never stale. With no folder, nothing is kept."""

    folder: Path | None = None

    def __call__[Result: (Tensor, Surface)](
        self, work: Callable[..., Result], *arguments: Any, **unkeyed: Any
    ) -> Result:
        """``work(*arguments, **unkeyed)``. Arguments are volumes, surfaces, lists, or fully shown by ``repr``."""
        if self.folder is None:
            return work(*arguments, **unkeyed)
        key = hashlib.blake2b(b"".join(map(_digest, (version("torchmpam"), *arguments))), digest_size=16)
        path = self.folder / f"{work.__name__}-{key.hexdigest()}.safetensors"
        if not path.exists():
            result = work(*arguments, **unkeyed)
            parts = (
                {"values": result} if isinstance(result, Tensor) else {"values": result.vertices, "faces": result.faces}
            )
            write_tensors(path, parts, {})
        parts = read_tensors(path)[0]
        values = parts["values"]
        return cast(Result, Surface(values, parts["faces"]) if "faces" in parts else values)


def _digest(value: Any) -> bytes:
    if isinstance(value, Volume):
        value = [value.data, value.affine]
    elif isinstance(value, Surface):
        value = [value.vertices, value.faces]
    if isinstance(value, list):
        content = b"".join(map(_digest, value))
    elif isinstance(value, Tensor):
        content = repr((value.shape, value.dtype)).encode() + value.numpy(force=True).tobytes()
    else:
        content = repr(value).encode()
    return hashlib.blake2b(content).digest()
