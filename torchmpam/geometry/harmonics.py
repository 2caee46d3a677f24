"""A basis of smooth functions on a surface."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface


def surface_harmonics(surface: Surface, count: int) -> Tensor:
    """The graph Laplacian's first eigenvectors: ``(V, count)``, from the constant on, each with a mean square of 1."""
    from scipy import sparse
    from scipy.sparse.csgraph import laplacian
    from scipy.sparse.linalg import eigsh

    size = len(surface.vertices)
    start, end = surface.topology.half_edges.numpy(force=True).T
    links = sparse.csc_matrix((np.ones(len(start)), (start, end)), (size, size))
    for first, second in pairwise(int(piece[0]) for piece in surface.topology.pieces):
        # Barely joined, the pieces have one constant harmonic, and then those that move them against each other.
        links += sparse.csc_matrix(([1e-3] * 2, ([first, second], [second, first])), (size, size))
    graph = laplacian(links)
    values, vectors = eigsh(graph.tocsc(), min(count, size - 2), sigma=-1e-6, v0=np.cos(np.arange(size)))
    return torch.from_numpy(vectors[:, values.argsort()] * size**0.5).to(surface.vertices).contiguous()
