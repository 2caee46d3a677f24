"""Whether a label can be learned from."""

import logging

from torchmpam.errors import InputError
from torchmpam.geometry.meshing import largest_piece
from torchmpam.geometry.volume import Volume

logger = logging.getLogger(__name__)

# Only a label's largest piece is learned. Shares of the label outside it that are worth a warning, and a refusal:
_STRAY_WARNING, _STRAY_LIMIT = 0.03, 0.3
_LEAST_VOXELS = 50


def check_label(mask: Volume, name: str) -> None:
    """Refuse a label that no closed surface can stand for."""
    if (count := int(mask.data.count_nonzero())) < _LEAST_VOXELS:
        found = f"has only {count} voxels of" if count else "does not contain"
        raise InputError(f"{found} the chosen label; check --label, or leave this case out")
    stray = 1 - largest_piece(mask.trimmed().data.numpy(force=True)).sum() / count
    if stray > _STRAY_LIMIT:
        raise InputError(f"is in large pieces ({stray:.0%} is outside the largest); choose one organ with --label")
    if stray > _STRAY_WARNING:
        logger.warning("%s: %.0f%% of the label is outside its largest piece, and is left out", name, 100 * stray)
