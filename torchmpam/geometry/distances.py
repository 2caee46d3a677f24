"""From points to the closest places on a surface."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.surface import Surface

_POINTS = 2**14  # At a time.


def closest_points(points: Tensor, surface: Surface) -> tuple[Tensor, Tensor]:
    """The ``(N, 3)`` place on a single surface that is closest to each point, and the unit normal of its face.

    It is sought on the faces that touch the one with the nearest centre. A place moves with its
    face's vertices, which gives the distance to it the right gradient.
    """
    with torch.no_grad():
        (centres, normals), found = surface.face_elements(), []
        triangles, around = surface.vertices[surface.faces], surface.topology.vertex_faces
        for part in points.split(_POINTS):
            candidates = around[surface.faces[nearest(part, centres)]].flatten(1)
            corners = triangles[candidates] - part[:, None, None]
            weights = _closest_to_origin(corners)
            best = (weights[..., None] * corners).sum(-2).square().sum(-1).argmin(1, keepdim=True)
            found.append((candidates.gather(1, best)[:, 0], weights.take_along_dim(best[..., None], 1)[:, 0]))
        faces, weights = map(torch.cat, zip(*found, strict=True))
    return (weights[..., None] * surface.vertices[surface.faces[faces]]).sum(-2), F.normalize(normals[faces], dim=-1)


def surface_distance(first: Surface, second: Surface) -> Tensor:
    """The mean of each surface's vertices' distances to the other, over both directions."""
    pairs = (first.vertices, second), (second.vertices, first)
    return torch.stack([(own - closest_points(own, other)[0]).norm(dim=-1).mean() for own, other in pairs]).mean()


def _closest_to_origin(corners: Tensor) -> Tensor:
    """``(..., 3)`` barycentric weights of the point of each ``(..., 3, 3)`` triangle that is closest to the origin."""
    after = corners.roll(-1, -2)
    edges, spokes = after - corners, torch.linalg.cross(corners, after)
    areas = (spokes * spokes.sum(-2, keepdim=True)).sum(-1).roll(-1, -1)
    along = (-(corners * edges).sum(-1) / edges.square().sum(-1).clamp_min(1e-12)).clamp(0, 1)
    edge = (corners + along[..., None] * edges).square().sum(-1).argmin(-1, keepdim=True)
    along = along.gather(-1, edge)
    on_edge = torch.zeros_like(areas).scatter(-1, edge, 1 - along).scatter(-1, (edge + 1) % 3, along)
    return (areas / areas.sum(-1, keepdim=True)).where((areas > 0).all(-1, keepdim=True), on_edge)
