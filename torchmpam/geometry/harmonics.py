"""A basis of smooth functions on a surface."""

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
    graph = laplacian(sparse.csc_matrix((np.ones(len(start)), (start, end)), (size, size)))
    values, vectors = eigsh(graph.tocsc(), min(count, size - 2), sigma=-1e-6, v0=np.cos(np.arange(size)))
    return torch.from_numpy(vectors[:, values.argsort()] * size**0.5).to(surface.vertices).contiguous()
