"""Energy terms that carry a user's own knowledge."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.surface import Surface, map_meshes
from torchmpam.geometry.volume import Volume
from torchmpam.priors.intensity import Scan
from torchmpam.priors.terms import BoundTerm, EnergyTerm, LocalEnergy, Search

# In organ radii: how far the surface may pass from a point, and how wide a patch a close point holds.
_SLACK, _FOOTPRINT = 0.002, 0.08


class BoundaryPoints(EnergyTerm):
    """Draws the surface through ``(N, 3)`` points, in RAS mm.

    Each point moves the patch of surface that is nearest to it as a whole, so it leaves no spike.
    """

    points: Tensor

    def __init__(self, points: Tensor) -> None:
        super().__init__()
        points = torch.as_tensor(points)
        if points.ndim != 2 or points.shape[1] != 3 or not len(points) or not points.isfinite().all():
            raise InputError(f"boundary points must be finite and (N, 3), got shape {tuple(points.shape)}")
        self.register_buffer("points", points)

    def energy(self, mesh: Surface, volume: Volume) -> Tensor:
        return map_meshes(lambda surface: self._near(surface, len(surface.vertices)).value(surface), mesh)

    def bind(self, scan: Scan, start: Surface) -> BoundTerm:
        def term(surface: Surface, search: Search) -> LocalEnergy:
            return self._near(surface, search.vertices)

        return term

    def _near(self, surface: Surface, count: int) -> LocalEnergy:
        points, radius = self.points.to(surface.vertices), surface.radius()
        closest, normals = nearest(points, surface.vertices), surface.normals()
        gaps = ((points - surface.vertices[closest]) * normals[closest]).sum(-1)
        vertices, facing = surface.vertices[:count], normals[closest] @ normals[:count].mT
        widths = _FOOTPRINT * radius + gaps.abs()[:, None] / 2
        # A patch keeps to its own side of a thin organ.
        patches = (2 * facing - (torch.cdist(surface.vertices[closest], vertices) / widths).square() / 2).softmax(1)
        springs = patches / (_SLACK * radius) ** 2

        def value(moved: Surface) -> Tensor:
            moves = ((moved.vertices[..., :count, :] - vertices) * normals[:count]).sum(-1)
            return (springs * (moves[..., None, :] - gaps[:, None]).square()).sum((-1, -2)) / 2

        return LocalEnergy(value, springs.sum(0))


class MeshesLoss(EnergyTerm):
    """A PyTorch3D loss as an energy term, such as ``MeshesLoss(pytorch3d.loss.mesh_edge_loss, 10.0)``.

    Args:
        loss: Gives one number for a ``Meshes``.
        weight: Multiplies it. One standard deviation along a shape mode costs 1/2.
    """

    def __init__(self, loss: Callable[[Any], Tensor], weight: float = 1.0) -> None:
        super().__init__()
        self.loss, self.weight = loss, weight

    def energy(self, mesh: Surface, volume: Volume) -> Tensor:
        from pytorch3d.structures import Meshes

        return self.weight * map_meshes(lambda one: self.loss(Meshes([one.vertices], [one.faces])), mesh)
