"""What a scan's values show of its modality and units. Each function takes an ``(N,)`` sample of them."""

from torch import Tensor

FAT = -50.0
"""In HU; fat and air are below this."""

_OFFSETS = (1024, 32768)  # Scanners and converters add these to store HU unsigned.
_SMALL = 15.0  # In HU; any patch of real CT has larger values.
_BYTE = 255.5


def looks_like_ct(values: Tensor) -> bool:
    """Whether they are probably in Hounsfield units: only CT has much that is far below zero, as fat and air are."""
    return _share(values < FAT) > 0.02


def has_hounsfield_fat(values: Tensor) -> bool:
    """Stricter than :func:`looks_like_ct`, which MR that is shifted, or padded with a negative value, would pass."""
    values = values[values > values.nan_to_num(float("inf")).min()]
    fat, gap, tissue = (((values > low) & (values < low + 100)).sum() for low in (-150, -300, -10))
    return bool(fat > 0.02 * len(values) and min(fat, tissue) > 4 * gap)


def is_standardised(values: Tensor) -> bool:
    """Whether they are as small as a network's inputs are made."""
    return 0 < float(values.nan_to_num().abs().max()) < _SMALL


def other_units(values: Tensor) -> str | None:
    """How CT that is not in HU seems to have been changed; ``None`` for HU, and for what is no CT at all."""
    values = values[values.isfinite()]
    if not len(values) or values.min() == values.max() or _share((values > -950) & (values < FAT)) > 0.01:
        return None
    if is_standardised(values):
        return "scaled for a network"
    for offset in _OFFSETS:
        body = values[values > offset - 500]
        if len(body) > 0.05 * len(values) and _share((body > offset - 150) & (body < offset + 150)) > 0.6:
            return f"offset by about {offset}"
    if values.min() >= 0 and values.max() < _BYTE:
        # A narrow window clips air and bone. A wide one crowds all soft tissue into a few greys. MR has neither.
        body = values[values > values.min()]
        is_clipped = len(body) < 0.85 * len(values) and _share(body == body.max()) > 0.003
        body = body[body > _BYTE / 8]
        if is_clipped or (len(body) and _share((body - body.median()).abs() < _BYTE / 20) > 0.55):
            return "windowed to 0-255"
    return None


def _share(marked: Tensor) -> float:
    return float(marked.float().mean())
