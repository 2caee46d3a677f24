"""Homogeneous ``(..., 4, 4)`` transforms, and their least-squares fits to matched points."""

from itertools import permutations, product
from typing import Literal

import torch
from torch import Tensor

TransformKind = Literal["rigid", "similarity", "affine"]


def transform_points(matrix: Tensor, points: Tensor) -> Tensor:
    """Apply ``(..., 4, 4)`` transforms to ``(..., N, 3)`` points."""
    return points @ matrix[..., :3, :3].mT + matrix[..., None, :3, 3]


def homogeneous(linear: Tensor, translation: Tensor) -> Tensor:
    """Join ``(..., 3, 3)`` and ``(..., 3)`` into ``(..., 4, 4)``."""
    top = torch.cat([linear.expand(*translation.shape, 3), translation[..., None]], -1)
    bottom = torch.eye(4, dtype=top.dtype, device=top.device)[3:]
    return torch.cat([top, bottom.expand(*top.shape[:-2], 1, 4)], -2)


def rotation_matrix(axis_angle: Tensor) -> Tensor:
    """``(..., 3, 3)`` rotations about ``(..., 3)`` axes, by each axis's length in radians (Rodrigues)."""
    x, y, z = axis_angle.unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    half_turns = axis_angle.norm(dim=-1)[..., None, None] / torch.pi
    identity = torch.eye(3, dtype=x.dtype, device=x.device)
    return identity + half_turns.sinc() * cross + (half_turns / 2).sinc().square() / 2 * cross @ cross


def quarter_turns() -> Tensor:
    """``(24, 3, 3)`` the rotations of a cube onto itself, from the identity on."""
    axes = torch.eye(3)[list(permutations(range(3))), :]
    turns = (axes[:, None] * torch.tensor(list(product((1, -1), repeat=3)))[..., None]).flatten(0, 1)
    return turns[torch.linalg.det(turns) > 0]


def scale_of(matrix: Tensor) -> Tensor:
    """``(...,)`` cube root of the factor by which transforms change a volume."""
    return torch.linalg.det(matrix[..., :3, :3]).abs() ** (1 / 3)


def fit_transform(
    source: Tensor, target: Tensor, kind: TransformKind = "similarity", weights: Tensor | None = None
) -> Tensor:
    """The transform T that minimises Σ w |T source - target|². Only an affine one may reflect.

    Args:
        source: ``(..., N, 3)`` points.
        target: ``(..., N, 3)`` their matches.
        kind: The family of T.
        weights: ``(..., N)`` non-negative weights; equal by default.

    Returns:
        ``(..., 4, 4)`` transforms.
    """
    source, target = torch.broadcast_tensors(source, target)
    weights = torch.ones_like(source[..., 0]) if weights is None else weights
    weights = (weights / weights.sum(-1, keepdim=True))[..., None]
    source_centre, target_centre = (weights * source).sum(-2), (weights * target).sum(-2)
    source, target = source - source_centre[..., None, :], target - target_centre[..., None, :]
    covariance = (weights * target).mT @ source
    if kind == "affine":
        linear = torch.linalg.solve((weights * source).mT @ source, covariance, left=False)
    else:
        left, singular, right = torch.linalg.svd(covariance)
        handedness = torch.linalg.det(left @ right).sign()[..., None]
        signs = torch.cat([torch.ones_like(singular[..., :2]), handedness], -1)
        linear = (left * signs[..., None, :]) @ right
        if kind == "similarity":
            scale = (singular * signs).sum(-1) / (weights * source.square()).sum((-1, -2))
            linear = linear * scale[..., None, None]
    return homogeneous(linear, target_centre - (linear @ source_centre[..., None])[..., 0])
