"""From points to the closest places on a surface."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.surface import Surface

_CPU_POINTS = 2048  # At a time, so that the work stays in the cache.


def closest_points(points: Tensor, surface: Surface) -> tuple[Tensor, Tensor]:
    """The ``(N, 3)`` place on a single surface that is closest to each point, and the unit normal of its face.

    It is sought on the faces around the nearest vertex, which on an even mesh is all but always right. A place moves
    with its face's vertices, which gives the distance to it the right gradient.
    """
    with torch.no_grad():
        normals, triangles, found = surface.face_elements()[1], surface.vertices[surface.faces].permute(1, 2, 0), []
        around = surface.topology.vertex_faces
        for part in points.split(_CPU_POINTS if points.is_cpu else 2**20):
            candidates = around[nearest(part, surface.vertices[: len(around)])]
            corners = triangles[..., candidates].contiguous() - part.mT[..., None]
            weights = _closest_to_origin(corners)
            best = (weights[:, None] * corners).sum(0).square().sum(0).min(1, keepdim=True).indices
            found.append((candidates.gather(1, best)[:, 0], weights.take_along_dim(best[None], 2)[..., 0].mT))
        faces, weights = map(torch.cat, zip(*found, strict=True))
    return (weights[..., None] * surface.vertices[surface.faces[faces]]).sum(-2), F.normalize(normals[faces], dim=-1)


def distances_to(points: Tensor, surface: Surface) -> Tensor:
    """``(N,)`` mm from each point to a single surface."""
    return (points - closest_points(points, surface)[0]).norm(dim=-1)


def surface_distance(first: Surface, second: Surface) -> Tensor:
    """The mean of each surface's vertices' distances to the other, over both directions."""
    return (distances_to(first.vertices, second).mean() + distances_to(second.vertices, first).mean()) / 2


def _closest_to_origin(corners: Tensor) -> Tensor:
    """``(3, ...)`` barycentric weights of each triangle's point nearest the origin; corners are ``(3, xyz, ...)``."""
    after = corners.roll(-1, 0)
    edges, spokes = after - corners, torch.linalg.cross(corners, after, dim=1)
    areas = (spokes * spokes.sum(0)).sum(1).roll(-1, 0)
    along = (-(corners * edges).sum(1) / edges.square().sum(1).clamp_min(1e-12)).clamp(0, 1)
    edge = (corners + along[:, None] * edges).square().sum(1).min(0, keepdim=True).indices
    along = along.gather(0, edge)
    on_edge = torch.zeros_like(areas).scatter(0, edge, 1 - along).scatter(0, (edge + 1) % 3, along)
    return (areas / areas.sum(0)).where(areas.amin(0) > 0, on_edge)
