"""What another method's output means: a label map, probabilities or logits, in one channel or in one for each class."""

import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io.files import AnyPath
from torchmpam.io.grids import Voxels, check_shape
from torchmpam.io.organ import Organ
from torchmpam.io.volumes import read_channels, to_volume

SUFFIXES = (".npz",)

_FIX = "save it as a label map, or as probabilities from 0 to 1"
_WHOLE = 0.01  # A label that went through floats is still this close to a whole number.
_FEW_VALUES, _MANY_VALUES = 8, 100


class Decision(NamedTuple):
    """An output's class at each voxel."""

    classes: Volume
    """Boolean, if the output could only be of one organ."""
    has_several: bool
    """Whether it is certainly of several. A map of 0 and 1 may be either."""


def read_prediction(path: AnyPath, organ: Organ, grid: Volume | None, orientation: str | None) -> Decision:
    """An ``.npz`` says nothing of its place, so it needs the ``grid`` that it was predicted on."""
    is_npz = Path(path).suffix.lower() in SUFFIXES
    return decide(_read_npz(Path(path), grid) if is_npz else read_channels(path, orientation), organ)


def decide(output: Volume, organ: Organ) -> Decision:
    """The likeliest class of each voxel. An output that could mean two things is refused."""
    values = output.channels.nan_to_num(0.0) if output.data.is_floating_point() else output.channels
    if len(values) > 1:
        classes = _of_channels(values)
        return Decision(output.with_data(classes if len(values) > 2 else classes.bool()), len(values) > 2)
    classes = _of_one_channel(values[0], organ)
    return Decision(output.with_data(classes), int(classes.max()) > 1)


def _of_channels(values: Tensor) -> Tensor:
    total = values.sum(0, dtype=torch.float32)
    if not (values.min() < -_WHOLE or any((total / whole - 1).abs().mean() < 0.02 for whole in (1, 100, 255))):
        raise InputError("has channels that are neither logits nor probabilities that sum to 1; save the organ's alone")
    return values.max(0).indices.int()


def _of_one_channel(values: Tensor, organ: Organ) -> Tensor:
    lowest, highest = map(float, values.aminmax()) if values.dtype != torch.bool else (0, 1)
    has_fractions = values.is_floating_point() and bool((values - values.round()).abs().max() > _WHOLE)
    span = f"has values from {lowest:.4g} to {highest:.4g}"
    if lowest < -_WHOLE and 2 * int((values < -_WHOLE).count_nonzero()) > values.numel():
        if lowest == -1 and highest > 1 and not has_fractions:
            raise InputError(f"{span}, which may be logits, or labels on a background of -1; {_FIX}")
        return values > 0
    if lowest < -0.5:
        # In a tight crop most logits are positive too, but not those on its faces. A signed distance's are.
        faces = torch.cat([values.select(axis, end).flatten() for axis in range(3) for end in (0, -1)])
        if faces.float().median() < 0:
            return values > 0
        raise InputError(f"{span}, mostly positive, which may be logits or signed distances; {_FIX}")
    if has_fractions and highest < 1.5:
        return values > 0.5
    if has_fractions or _is_graded(labels := values.round().int() if values.is_floating_point() else values):
        if not 100 < highest < 256:
            raise InputError(f"{span} in gradations, which may be probabilities or interpolated labels; {_FIX}")
        return values > 127
    return _of_labels(labels, organ, span) if highest > 1.5 else labels.byte()


def _of_labels(labels: Tensor, organ: Organ, span: str) -> Tensor:
    """Bytes that reach above 127 may be probabilities after all, unless something shows them to be labels."""
    highest = int(labels.max())
    if not 127 < highest < 256 or highest in {*organ.ignored, *organ.declared_values}:
        return labels
    present = labels.flatten().bincount().nonzero()[:, 0].tolist()
    if present == [0, highest] and (highest == 255 or not organ.labels):  # As many editors save a mask.
        return labels.bool()
    is_chosen = not set(organ.values()).isdisjoint(present) if organ.labels else highest < 254
    if present[0] or not is_chosen or (highest >= 254 and len(present) > _MANY_VALUES):
        raise InputError(f"{span}, which may be labels or probabilities; name its labels in a dataset.json, or {_FIX}")
    return labels


def _is_graded(labels: Tensor) -> bool:
    """Whether most values are scattered, or in thin shells. Most of a label's voxels have their like beside them."""
    if labels.dtype == torch.bool or not _FEW_VALUES < labels.max() < 2**16:
        return False
    box = Volume(labels, torch.eye(4)).trimmed().data
    counts = box.flatten().bincount()
    if counts.count_nonzero() <= _FEW_VALUES:
        return False
    pairs = [(box.narrow(axis, 1, size - 1), box.narrow(axis, 0, size - 1)) for axis, size in enumerate(box.shape)]
    alike = torch.stack([(here * (here == before)).flatten().bincount(minlength=len(counts)) for here, before in pairs])
    # The middle one of the three axes, as thick slices may cut any label thin.
    return bool((alike.median(0).values / counts)[1:].nanmedian() < 0.4)


def _read_npz(path: Path, grid: Volume | None) -> Volume:
    """nnU-Net's ``(C, Z, Y, X)``. Its ``.pkl`` has the geometry, but opening a pickle runs code."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in ("probabilities.npy", "softmax.npy") if name in archive.namelist()]
        if not names or grid is None:
            raise InputError(f"holds no `probabilities` from nnU-Net, or has no scan to lie on; {_FIX}")
        with archive.open(names[0]) as file:
            np.lib.format.read_magic(file)
            shape = np.lib.format.read_array_header_1_0(file)[0]
            if shape[:0:-1] != grid.shape:
                raise InputError(f"has shape {shape}, but this scan's would be (classes, *{grid.shape[::-1]}); {_FIX}")
            check_shape((shape[0] * shape[1], *shape[2:]))
            file.seek(0)
            return to_volume(Voxels(np.lib.format.read_array(file).transpose(0, 3, 2, 1), grid.affine.numpy()))
