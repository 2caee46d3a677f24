"""Finding where a surface passes through itself, and undoing it."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface, columns
from torchmpam.geometry.voxelising import winding_numbers

_ROUNDS, _STEPS_BACK = 24, 2
_PATIENCE = 5  # Rounds with no fewer crossings, after which a repair is given up.
_IRONINGS, _IRONED_VOLUME = 12, 0.03  # The most rounds, and the share of the volume that they may change.
_PUSH = 0.3  # In edges, at each round.


def crossing_faces(surface: Surface, near: Tensor | None = None) -> Tensor:
    """``(F,)`` whether each face of a single surface cuts another. ``near`` marks the only faces worth checking."""
    faces = surface.faces.cpu().mT
    # The faces come last throughout, as long rows are what a CPU is fast at.
    triangles = surface.vertices.detach().to("cpu", torch.float64).mT[:, faces]
    normals = torch.linalg.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0], dim=0)
    planes = torch.cat([normals, (normals * triangles[:, 0]).sum(0, keepdim=True)])

    def pierces(first: Tensor, second: Tensor) -> Tensor:
        """``(2, N)`` the pairs in which an edge of the first passes through the second, and does not touch it."""
        (x, y, z), (a, b, c, d) = columns(triangles, first), columns(planes, second)
        own, (i, j, k) = columns(faces, first), columns(faces, second)
        heights = (x * a + y * b + z * c - d) * ((own != i) & (own != j) & (own != k))
        edge, pair = (heights * heights.roll(-1, 0) < 0).nonzero().unbind(1)
        first, second = first[pair], second[pair]
        start, stop = triangles[:, edge, first][:, None], triangles[:, (edge + 1) % 3, first][:, None]
        spokes = triangles[..., second] - start
        turns = (torch.linalg.cross(spokes, spokes.roll(-1, 1), dim=0) * (stop - start)).sum(0)
        return torch.stack([first, second])[:, (turns.amin(0) >= 0) | (turns.amax(0) <= 0)]

    first, second = _close_pairs(triangles, None if near is None else near.cpu())
    cut = torch.cat([pierces(first, second), pierces(second, first)], 1).flatten()
    return torch.zeros_like(faces[0], dtype=torch.bool).index_fill(0, cut, True).to(surface.faces.device)


def _close_pairs(triangles: Tensor, near: Tensor | None) -> Tensor:
    """``(2, N)`` of ``(xyz, 3, F)`` triangles, those whose boxes overlap."""
    from scipy.spatial import KDTree

    centres, low, high = triangles.mean(1), triangles.amin(1), triangles.amax(1)
    radii = (triangles - centres[:, None]).square().sum(0).amax(0).sqrt()
    chosen = np.arange(len(radii))
    if near is not None:
        (lowest, _), (_, highest) = low[:, near].aminmax(dim=1), high[:, near].aminmax(dim=1)
        chosen = chosen[((low <= highest[:, None]) & (high >= lowest[:, None])).all(0).numpy()]
    # Of two faces that meet, the larger finds the other within twice its own radius.
    tree, reach = KDTree(centres.mT[chosen], balanced_tree=False, compact_nodes=False), 2 * radii.numpy()[chosen]
    large = np.flatnonzero(reach > (typical := np.quantile(reach, 0.95)))
    others = tree.query_ball_point(tree.data[large], reach[large])
    far = large.repeat([len(each) for each in others]), np.fromiter(chain.from_iterable(others), int)
    pairs = torch.from_numpy(chosen[np.hstack([tree.query_pairs(typical, output_type="ndarray").T, far])])
    first, second = pairs = pairs if near is None else pairs[:, near[pairs[0]] | near[pairs[1]]]
    gaps = (columns(low, first) - columns(high, second)).maximum(columns(low, second) - columns(high, first))
    return columns(pairs, (gaps.amax(0) <= 0).nonzero()[:, 0])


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
        outside = (surface.vertices + 1e-2 * push * normals)[near]
        winding[near, 0] = winding_numbers(outside, surface).clamp(-1, 1).to(share)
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
