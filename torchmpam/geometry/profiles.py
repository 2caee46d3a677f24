"""Intensity profiles along surface normals."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.volume import Field


def sample_profiles(volume: Field, points: Tensor, normals: Tensor, offsets: Tensor) -> Tensor:
    """Sample intensities along each point's normal; differentiable in the voxels, points and normals.

    Args:
        volume: The scan.
        points: ``(..., V, 3)`` positions, RAS mm.
        normals: ``(..., V, 3)`` outward unit vectors.
        offsets: ``(D,)`` signed distances in mm; negative is inside.

    Returns:
        ``(..., V, D)`` intensities, or ``(..., V, D, C)`` if the volume has channels.
    """
    return volume.sample(along(points, normals, offsets))


def along(points: Tensor, directions: Tensor, offsets: Tensor) -> Tensor:
    """``(..., D, 3)`` places at ``(D,)`` offsets from ``(..., 3)`` points, in memory as sampling reads them."""
    points, directions = (each.movedim(-1, 0).contiguous() for each in torch.broadcast_tensors(points, directions))
    return (directions[..., None] * offsets).add_(points[..., None]).movedim(0, -1)


def parallel_rays(points: Tensor, normals: Tensor, distance: float, up: Tensor | None = None) -> Tensor:
    """``(..., 5, 3)`` origins: each of ``(..., 3)`` points, and four around it, ``distance`` mm away across the normal.

    The first pair lies in the axial plane and the second across it, so a ray keeps its anatomical meaning from scan
    to scan. The frame turns quickly only where the normal points straight up or down. ``(..., 3)`` ``up`` is the
    way to the patient's head, if that is not S.
    """
    x, y, _ = normals.unbind(-1)
    level = torch.stack([-y, x, torch.zeros_like(x)], -1) if up is None else up.expand_as(normals).cross(normals, -1)
    across = F.normalize(level, dim=-1, eps=1e-3)
    along = torch.linalg.cross(normals, across)
    return points[..., None, :] + distance * torch.stack([torch.zeros_like(along), across, -across, along, -along], -2)
