"""Finding where a surface passes through itself, and undoing it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface

_SMOOTHING_ROUNDS = 6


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

    Small folds are smoothed out. Where that is not enough, the vertices go back along their path, in an ever wider
    neighbourhood. This always succeeds if the first surface is free of self-intersections.
    """
    surface, history = path[-1], torch.stack([each.vertices for each in path])
    topology, indices = surface.topology, torch.arange(len(surface.vertices), device=history.device)
    time, moved = torch.full_like(surface.vertices[:, :1], len(path) - 1), None
    for attempt in range(_SMOOTHING_ROUNDS + 3 * len(path)):
        crossing = crossing_faces(surface, moved)
        if not crossing.any():
            return surface
        share = torch.zeros_like(time).index_fill(0, surface.faces[crossing].flatten(), 1)
        for _ in range(2 + attempt):
            share = share.maximum(topology.smoothed(share))
        vertices = surface.vertices
        if attempt >= _SMOOTHING_ROUNDS:
            before, time = _at(history, time, indices), (time - 2 * share).clamp_min(0)
            vertices = vertices + _at(history, time, indices) - before
        for _ in range(2):
            vertices = topology.smoothed(vertices, 0.6 * share)
        surface, moved = surface.with_vertices(vertices), (share[surface.faces, 0] > 0).any(1)
    return path[0]


def _at(history: Tensor, time: Tensor, indices: Tensor) -> Tensor:
    """Each vertex at its own fractional time."""
    return history[time[:, 0].floor().long(), indices].lerp(history[time[:, 0].ceil().long(), indices], time.frac())
