"""Finding where a surface passes through itself, and undoing it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface

_ROUNDS, _STEPS_BACK = 24, 2
_PATIENCE = 5  # Rounds with no fewer crossings, after which a repair is given up.
_IRONINGS, _IRONED_VOLUME = 12, 0.03  # The most rounds, and the share of the volume that they may change.
_PUSH = 0.3  # In edges, at each round.


def crossing_faces(surface: Surface, near: Tensor | None = None) -> Tensor:
    """``(F,)`` whether each face of a single surface cuts another. ``near`` marks the only faces worth checking."""
    from scipy.spatial import KDTree

    faces, triangles = surface.faces.cpu(), surface.vertices.detach().to("cpu", torch.float64)[surface.faces.cpu()]
    centres, (low, high) = triangles.mean(1), triangles.aminmax(dim=1)
    radii = (triangles - centres[:, None]).norm(dim=-1).amax(1)
    chosen = torch.arange(len(faces)) if near is None else near.cpu().nonzero()[:, 0]
    # Of two faces that meet, the larger finds the other within twice its own radius.
    tree, typical, found = KDTree(centres), float(radii.quantile(0.9)), []
    small = KDTree(centres[chosen]).sparse_distance_matrix(tree, 2 * typical, output_type="ndarray")
    found.append(torch.stack([chosen[small["i"].copy()], torch.from_numpy(small["j"].copy())]))
    large = (radii > typical).nonzero()[:, 0]
    for face, others in zip(large.tolist(), tree.query_ball_point(centres[large], 2 * radii[large]), strict=True):
        found.append(torch.tensor([[face] * len(others), others]))
    first, second = torch.cat(found, 1)
    close = ((low[first] <= high[second]) & (low[second] <= high[first])).all(1) & (first != second)
    first, second = first[close], second[close]
    cut = _pierces(triangles, faces, first, second) | _pierces(triangles, faces, second, first)
    crossing = torch.zeros(len(faces), dtype=torch.bool)
    crossing[torch.cat([first[cut], second[cut]])] = True
    return crossing.to(surface.faces.device)


def _pierces(triangles: Tensor, faces: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Whether an edge of each first face passes through its second face, not counting edges that touch it."""
    ends, corners = triangles[first], triangles[second]
    normals = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    heights = ((ends - corners[:, :1]) * normals[:, None]).sum(-1) * (faces[first, :, None] != faces[second, None]).all(
        -1
    )
    pair, edge = (heights * heights.roll(-1, 1) < 0).nonzero().unbind(1)
    start, stop = ends[pair, edge, None], ends[pair, (edge + 1) % 3, None]
    spokes = corners[pair] - start
    turns = (torch.linalg.cross(spokes, spokes.roll(-1, 1)) * (stop - start)).sum(-1)
    return torch.zeros_like(first, dtype=torch.bool).index_fill(
        0, pair[(turns >= 0).all(1) | (turns <= 0).all(1)], True
    )


def untangle(path: Sequence[Surface]) -> Surface:
    """The last of a sequence of surfaces, freed of self-intersections by changes close to them.

    Should that fail, an earlier one is, and at worst the first is returned as it is.
    """
    surfaces = (surface.to("cpu") for surface in path[:0:-_STEPS_BACK] or path)
    repairs = (_repaired(surface) or _ironed(surface) for surface in surfaces)
    return path[0].with_vertices(next(filter(None, repairs), path[0]).vertices.to(path[0].vertices))


def _repaired(surface: Surface) -> Surface | None:
    """Smoothing flattens small folds. Sheets that have passed through each other must also be pushed back."""
    topology, moved, push = surface.topology, None, _PUSH * surface.edge_lengths().mean()
    counts = []
    for attempt in range(_ROUNDS):
        crossing = crossing_faces(surface, moved)
        counts.append(int(crossing.sum()))
        if not counts[-1]:
            return surface
        if min(counts) not in counts[-_PATIENCE:]:
            break
        share = _around(surface, crossing, 2 + attempt // 4)
        normals, near = surface.normals(), share[:, 0] > 0
        # Just outside the surface, this is 0 where it is sound, -1 where it is inside out, and 1 where it overlaps.
        winding = torch.zeros_like(share)
        winding[near, 0] = (
            _winding_numbers((surface.vertices + 1e-2 * push * normals)[near], surface).round().clamp(-1, 1)
        )
        vertices = surface.vertices - push * topology.smoothed(winding * normals, 0.6) * near[:, None]
        if not attempt % 2:
            vertices = topology.smoothed(topology.smoothed(vertices, share / 2), share / 2)
        surface, moved = surface.with_vertices(vertices), near[surface.faces].any(1)
    return None


def _ironed(surface: Surface) -> Surface | None:
    """Smooth ever harder and wider at the crossings. A crumpled groove loses its detail, but the rest stays put."""
    volume, moved = surface.volume(), None
    for attempt in range(_IRONINGS):
        if not (crossing := crossing_faces(surface, moved)).any():
            return surface
        share, vertices = _around(surface, crossing, 3 + attempt), surface.vertices
        for _ in range(8 * (attempt + 1)):
            vertices = surface.topology.smoothed(vertices, 0.8 * share)
        surface, moved = surface.with_vertices(vertices), (share[surface.faces, 0] > 0).any(1)
        if (surface.volume() / volume - 1).abs() > _IRONED_VOLUME:
            break
    return None


def _around(surface: Surface, faces: Tensor, rings: int) -> Tensor:
    """``(V, 1)`` 1 on the faces that an ``(F,)`` mask marks, fading to 0 beyond so many rings of vertices."""
    share = torch.zeros_like(surface.vertices[:, :1]).index_fill(0, surface.faces[faces].flatten(), 1)
    for _ in range(rings):
        share = share.maximum(surface.topology.smoothed(share))
    return share


def _winding_numbers(points: Tensor, surface: Surface) -> Tensor:
    """``(N,)`` sums of the faces' solid angles, over 4π (van Oosterom and Strackee 1983)."""
    corners, numbers = surface.vertices[surface.faces].permute(1, 2, 0).contiguous(), []
    for part in points.split(16):
        a, b, c = spokes = corners[:, :, None] - part.mT[..., None]
        la, lb, lc = spokes.square().sum(1).sqrt()
        across = la * lb * lc + (a * b).sum(0) * lc + (b * c).sum(0) * la + (c * a).sum(0) * lb
        numbers.append((a * torch.linalg.cross(b, c, dim=0)).sum(0).atan2(across).sum(-1))
    return torch.cat(numbers) / (2 * torch.pi)
