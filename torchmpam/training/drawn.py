"""What the ``ignore`` label means in a case: parts of the scan that nobody drew on, or structures that nobody drew."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.geometry.completion import completed
from torchmpam.geometry.transforms import homogeneous
from torchmpam.geometry.volume import Volume
from torchmpam.io.anatomy import LabelMap


class Drawn(NamedTuple):
    """A scan and its labels, as training takes them."""

    image: Volume
    labels: LabelMap
    """With each structure filled in between its drawn parts. What they ignore may be anything."""
    undrawn: Volume | None = None
    """What is either background, or a structure that the case lacks."""

    @classmethod
    def of(cls, image: Volume, labels: LabelMap, structures: int) -> Drawn:
        """Where a structure is lacking, it explains all that is ignored, except whole slices."""
        (classes, ignored), undrawn = labels, None
        if ignored is None:
            return cls(image, labels)
        is_drawn = classes.data > 0
        has_background = not (is_drawn | ignored.data).all()
        if len(classes.data[is_drawn].unique()) < structures or not has_background:
            slices = _whole_slices(classes.data, ignored.data, has_background)
            undrawn, ignored = ignored.with_data(ignored.data & ~slices), ignored.with_data(slices)
            if not slices.any():
                return cls(image, LabelMap(classes), undrawn)
        whole = classes.data.clone()
        for index in range(int(whole.max())):
            whole.masked_fill_(completed(LabelMap(classes).of(index).mask, ignored).data, index + 1)
        return cls(image, LabelMap(classes.with_data(whole), ignored), undrawn)

    def turned(self, turn: Tensor) -> Drawn:
        """By a ``(3, 3)`` rotation about the origin."""
        matrix = homogeneous(turn.double().cpu(), torch.zeros(3, dtype=torch.float64))
        image, classes, ignored, undrawn = (
            each and Volume(each.data, matrix @ each.affine) for each in (self.image, *self.labels, self.undrawn)
        )
        assert image and classes
        return Drawn(image, LabelMap(classes, ignored), undrawn)


def _whole_slices(classes: Tensor, ignored: Tensor, has_background: bool) -> Tensor:
    """With no background drawn at all, those count only along an axis on which a structure is drawn here and there."""
    slices = torch.zeros_like(ignored)
    for across in ((1, 2), (0, 2), (0, 1)):
        starts = ((classes == value).any(across).int().diff() > 0 for value in classes.unique()[1:])
        if has_background or any(each.sum() > 2 for each in starts):
            slices |= ignored.all(across, keepdim=True)
    return slices
