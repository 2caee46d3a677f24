"""A result as a label to learn from, when only some of its structures can be trusted."""

from collections.abc import Sequence

import torch

from torchmpam.geometry.volume import Volume
from torchmpam.io.anatomy import LabelMap


def trusted_labels(classes: Volume, trusted: Sequence[bool]) -> LabelMap:
    """Wherever a distrusted structure may truly be is ignored, so that none of it is taken for background.

    That is within its own radius of the box in which it was found, or anywhere if it was not found.

    Args:
        classes: Each voxel's structure, numbered from 1.
        trusted: For each structure.
    """
    kept = classes.data * torch.tensor([False, *trusted], device=classes.data.device)[classes.data.int()]
    ignored = classes.with_data(torch.zeros_like(kept, dtype=torch.bool))
    for number in (number for number, is_trusted in enumerate(trusted, 1) if not is_trusted):
        own = classes.with_data(classes.data == number)
        radius = (750 * own.millilitres() / torch.pi) ** (1 / 3)
        (ignored.around(own.trimmed().corners, radius) if radius else ignored).data.fill_(True)
    return LabelMap(classes.with_data(kept), None if all(trusted) else ignored.with_data(ignored.data & (kept == 0)))
