"""Whether a label can be learned from."""

import logging
from collections.abc import Sequence

from torchmpam.errors import InputError
from torchmpam.geometry.meshing import ranked_pieces
from torchmpam.geometry.volume import Volume

logger = logging.getLogger(__name__)

MOST_PIECES = 8

# Only a label's largest pieces are learned. Shares of the label outside them that are worth a warning, and a refusal:
_STRAY_WARNING, _STRAY_LIMIT = 0.03, 0.3
_LEAST_VOXELS = 50
_LEAST_PIECE = 0.2  # As a share of the largest.


def piece_sizes(mask: Volume) -> list[int]:
    """The voxels in each of a mask's connected pieces, largest first."""
    return ranked_pieces(mask.trimmed().data.numpy(force=True))[1].tolist() if mask.data.any() else []


def large_pieces(sizes: Sequence[int]) -> int:
    return sum(size >= max(_LEAST_VOXELS, _LEAST_PIECE * sizes[0]) for size in sizes)


def fault(sizes: Sequence[int], pieces: int = 1) -> str | None:
    """Why a surface of so many pieces cannot stand for a label whose own have these sizes."""
    if sum(sizes) < _LEAST_VOXELS:
        found = f"has only {sum(sizes)} voxels of" if sizes else "does not contain"
        return f"{found} the chosen label; check --label, or leave this case out"
    if (stray := _stray(sizes, pieces)) > _STRAY_LIMIT:
        largest = "largest" if pieces == 1 else f"{pieces} largest"
        return f"is in large pieces ({stray:.0%} is outside the {largest}); choose one organ with --label"
    if pieces > 1 and large_pieces(sizes) < pieces:
        return f"has fewer than the other cases' {pieces} pieces; leave this case out"
    return None


def warn_of_strays(sizes: Sequence[int], pieces: int, name: str) -> None:
    if (stray := _stray(sizes, pieces)) > _STRAY_WARNING:
        logger.warning("%s: %.0f%% of the label is outside its largest piece, and is left out", name, 100 * stray)


def check_label(mask: Volume, name: str) -> None:
    """Refuse a label that no closed surface of one piece can stand for."""
    if why := fault(sizes := piece_sizes(mask)):
        raise InputError(why)
    warn_of_strays(sizes, 1, name)


def _stray(sizes: Sequence[int], pieces: int) -> float:
    return 1 - sum(sizes[:pieces]) / sum(sizes)
