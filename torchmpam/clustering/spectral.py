"""Spectral embedding of profiles (Ng, Jordan and Weiss 2001), through landmarks when there are many."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchmpam.errors import InputError

Graph = Literal["nearest", "epsilon", "full"]

_ROWS = 2048  # Profiles that are extended from the landmarks at a time.
_LANCZOS_FROM = 20  # Rows for each eigenvector that is wanted.


class Embedding(NamedTuple):
    """The top of the spectrum of the normalised affinity D^-1/2 A D^-1/2."""

    eigenvalues: Tensor
    """``(K,)``, largest first, from the trivial 1."""
    eigenvectors: Tensor
    """``(N, K)`` columns of unit length, each signed so that its cubes have a positive sum."""


@torch.no_grad()
def spectral_embedding(
    profiles: Tensor,
    sigma: float,
    n_components: int = 20,
    neighbours: float = 0.14,
    edges: Tensor | None = None,
    neighbour_weight: float = 0.8,
    landmarks: int | None = 1000,
    graph: Graph = "nearest",
) -> Embedding:
    """Embed profiles by their nearest-neighbour graph, with affinity exp(-distance² / 2σ²).

    Two profiles are joined if either is among the other's nearest. As those are a fixed share of all, the spectrum
    hardly depends on N: it is found on a sample of landmarks, and extended to the rest by Nyström's formula.

    Args:
        profiles: ``(N, D)``.
        sigma: The affinity's width, in the profiles' units.
        n_components: How many eigenvectors to return.
        neighbours: The share of the profiles that count as each one's nearest.
        edges: ``(E, 2)`` pairs of profiles that are neighbours on the mesh.
        neighbour_weight: What the distance between such a pair is multiplied by (ω).
        landmarks: The size of the sample. With ``None``, or no more profiles than this, the result is exact.
        graph: In place of the nearest, ``"epsilon"`` joins all pairs within one distance, which gives the median
            profile that share of neighbours; and ``"full"`` joins every pair.
    """
    profiles = torch.as_tensor(profiles)
    if profiles.ndim != 2 or len(profiles) < 3 or not profiles.isfinite().all():
        raise InputError(f"profiles must be finite and (N, D) with N >= 3, got shape {tuple(profiles.shape)}")
    points = (profiles - profiles.mean(0)) / (sigma * 2**0.5)
    chosen = _stratified_sample(points, landmarks or len(points))
    rank = max(1, round(neighbours * len(chosen)))
    pairs = points.new_zeros(0, 2, dtype=torch.long) if edges is None else torch.cat([edges, edges.flip(1)])

    def squared_distances(rows: Tensor) -> Tensor:
        """From some profiles to the landmarks; infinite from a profile to itself."""
        table = torch.cdist(points[rows], points[chosen]).square_()
        table[_places(pairs, rows, chosen, len(points))] *= neighbour_weight**2
        table[_places(chosen[:, None].expand(-1, 2), rows, chosen, len(points))] = torch.inf
        return table

    def affinity(table: Tensor, reach: Tensor) -> Tensor:
        if graph == "nearest":
            limit = reach.maximum(landmark_reach.mT)
        elif graph == "epsilon":  # A profile that this leaves alone keeps its closest, or it could not be embedded.
            limit = table.amin(1, keepdim=True).maximum(landmark_table.amin(0)).maximum(landmark_reach.median())
        else:
            limit = table.new_full((), torch.finfo(table.dtype).max)
        return table.clamp_max(40).neg_().exp_().mul_(table <= limit)

    landmark_table = squared_distances(chosen)
    landmark_reach = landmark_table.kthvalue(rank, keepdim=True).values
    weights = affinity(landmark_table, landmark_reach)
    scaling = weights.sum(1, keepdim=True).rsqrt()
    values, vectors = _top_eigenpairs(weights * scaling * scaling.mT, min(n_components, len(chosen)))
    if len(chosen) < len(points):
        extension, parts = vectors * scaling, []
        for rows in torch.arange(len(points), device=points.device).split(_ROWS):
            table = squared_distances(rows)
            weights = affinity(table, table[:, ::2].kthvalue((rank + 1) // 2, keepdim=True).values)
            parts.append(weights @ extension * weights.sum(1, keepdim=True).rsqrt())
        vectors = torch.nn.functional.normalize(torch.cat(parts), dim=0)
    return Embedding(values, vectors * torch.where(vectors.pow(3).sum(0) < 0, -1, 1))


def eigengap(eigenvalues: Tensor, gap: float = 0.15, least: int = 2) -> int:
    """How many modes the spectrum shows: the last place where it drops by more than ``gap``, else its largest drop."""
    drops = -eigenvalues.diff()[least - 1 :]
    wide = (drops > gap).nonzero()
    return least + int(wide[-1] if len(wide) else drops.argmax())


def _stratified_sample(points: Tensor, count: int) -> Tensor:
    """Indices spaced evenly along the first principal axis, which has less variance than a random sample."""
    if count >= len(points):
        return torch.arange(len(points), device=points.device)
    order = (points @ torch.linalg.eigh(points.mT @ points).eigenvectors[:, -1]).argsort()
    return order[((torch.arange(count, device=points.device) + 0.5) * len(points) / count).long()]


def _places(pairs: Tensor, rows: Tensor, columns: Tensor, size: int) -> tuple[Tensor, ...]:
    """Where ``(E, 2)`` pairs of indices fall in a table that has only some rows and columns."""
    lookup = pairs.new_full((2, size), -1)
    for axis, kept in enumerate((rows, columns)):
        lookup[axis, kept] = torch.arange(len(kept), device=kept.device)
    places = lookup.gather(1, pairs.mT)
    return places[:, (places >= 0).all(0)].unbind()


def _top_eigenpairs(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of a symmetric matrix, largest first. On a large one, Lanczos's method is faster than finding all."""
    from scipy.sparse.linalg import eigsh

    if len(matrix) > _LANCZOS_FROM * count:
        values, vectors = (
            torch.from_numpy(each) for each in eigsh(matrix.numpy(force=True), count, which="LA", tol=1e-5, rng=0)
        )
    else:
        values, vectors = torch.linalg.eigh(matrix)
    return values.flip(0)[:count].to(matrix), vectors.flip(1)[:, :count].to(matrix)
