"""Learn the shape and boundary appearance of anatomy from a few labelled scans, and segment new ones.

Names are imported on first use, so that ``torchmpam --help`` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchmpam.atlas import Atlas as Atlas
    from torchmpam.errors import InputError as InputError
    from torchmpam.geometry import Surface as Surface
    from torchmpam.geometry import Volume as Volume
    from torchmpam.io import read_surface as read_surface
    from torchmpam.io import read_volume as read_volume
    from torchmpam.io import write_surface as write_surface
    from torchmpam.io import write_volume as write_volume
    from torchmpam.priors import ShapeModel as ShapeModel
    from torchmpam.runs.study import compare as compare

_PACKAGES = (
    "clustering",
    "geometry",
    "io",
    "metrics",
    "nn",
    "priors",
    "registration",
    "runs",
    "segmentation",
    "study",
    "training",
)
_HOMES = {
    "Atlas": "atlas",
    "InputError": "errors",
    "ShapeModel": "priors",
    "compare": "runs.study",
    "Surface": "geometry",
    "Volume": "geometry",
    "read_surface": "io",
    "read_volume": "io",
    "write_surface": "io",
    "write_volume": "io",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"torchmpam.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return import_module(f"torchmpam.{name}")
    raise AttributeError(f"module 'torchmpam' has no attribute {name!r}")
