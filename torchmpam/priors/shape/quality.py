"""The usual three curves by which a shape model's correspondences are judged (Davies 2002)."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.priors.shape.basis import standard_normal

_MOST_LEFT_OUT, _SAMPLES, _VERTICES = 60, 200, 500


class Curves(NamedTuple):
    """Each is ``(M,)``, for the first 1 to M principal modes. Distances are means over corresponding points."""

    compactness: Tensor
    """The share of the variance that the modes explain."""
    generalisation: Tensor
    """The mm between a shape that was left out and its reconstruction from the others."""
    specificity: Tensor
    """The mm between a random shape and the training shape that is most like it."""


def shape_curves(shapes: Tensor, modes: int, generator: torch.Generator | None = None) -> Curves:
    """From ``(K, V, 3)`` aligned shapes in correspondence, for up to K - 2 modes. At most 60 are left out, in turn."""
    if len(shapes) < 3:
        raise InputError(f"the curves need 3 shapes or more, got {len(shapes)}")
    modes = min(modes, len(shapes) - 2)
    mean, spreads, axes = _principal_axes(shapes)
    left_out = torch.linspace(0, len(shapes) - 1, min(len(shapes), _MOST_LEFT_OUT)).round().long().tolist()
    errors = [(reconstructions(shapes, k, modes) - shapes[k]).norm(dim=-1).mean(-1) for k in left_out]

    some = slice(None, None, max(1, shapes.shape[1] // _VERTICES))
    samples, distances = mean[some], []
    for mode, draws in enumerate(standard_normal(modes, _SAMPLES, generator, shapes)):
        samples = samples + spreads[mode] * draws[:, None, None] * axes[mode, some]
        distances.append(torch.cdist(samples.transpose(0, 1), shapes[:, some].transpose(0, 1)).mean(0).amin(1).mean())
    explained = spreads.square().cumsum(0)[:modes] / spreads.square().sum().clamp_min(1e-12)
    return Curves(explained, torch.stack(errors).mean(0), torch.stack(distances))


def reconstructions(shapes: Tensor, left_out: int, modes: int) -> Tensor:
    """``(modes, V, 3)`` one of ``(K, V, 3)`` shapes, from the first 1, 2 and more principal modes of the others."""
    mean, _, axes = _principal_axes(torch.cat([shapes[:left_out], shapes[left_out + 1 :]]))
    weights = axes[:modes].flatten(1) @ (shapes[left_out] - mean).flatten()
    return mean + (weights[:, None, None] * axes[:modes]).cumsum(0)


def _principal_axes(shapes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean = shapes.mean(0)
    left, singular, _ = torch.linalg.svd((shapes - mean).flatten(1).mT, full_matrices=False)
    return mean, singular / len(shapes) ** 0.5, left.mT.unflatten(1, (-1, 3))
