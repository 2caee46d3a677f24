"""Closed triangle meshes, and their exchange with PyTorch3D."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.errors import InputError
from torchmpam.geometry.transforms import transform_points


def columns(table: Tensor, index: Tensor) -> Tensor:
    """``table[..., index]``, by the fastest way."""
    return table.gather(-1, index.expand(*table.shape[:-1], -1))


class Topology:
    """The connectivity of ``(F, 3)`` faces, worked out once and shared by every surface that uses them."""

    def __init__(self, faces: Tensor) -> None:
        self.faces = faces

    @cached_property
    def corners(self) -> Tensor:
        """``(3F,)`` every face's first vertex, then every face's second, and then its third."""
        return self.faces.mT.flatten()

    @cached_property
    def half_edges(self) -> Tensor:
        """``(3F, 2)`` each face's edges, in its winding order."""
        return torch.stack([self.faces, self.faces.roll(-1, 1)], -1).flatten(0, 1)

    @cached_property
    def edges(self) -> Tensor:
        """``(E, 2)`` each edge once, lower vertex first."""
        keys = self._keys(self.half_edges.sort(-1).values).unique()
        return torch.stack([keys >> 32, keys & 0xFFFFFFFF], -1)

    @cached_property
    def degrees(self) -> Tensor:
        """``(V, 1)`` how many faces, and on a closed surface how many neighbours, each vertex has."""
        return self.faces.flatten().bincount()[:, None]

    @cached_property
    def vertex_faces(self) -> Tensor:
        """``(V, D)`` the faces around each vertex; where there are fewer than D, the last is repeated."""
        return self._spokes // 3

    @cached_property
    def neighbours(self) -> Tensor:
        """``(D, V)`` those of each vertex of a closed surface; where there are fewer than D, the rest are itself."""
        start, end = self.half_edges[self._spokes].unbind(-1)
        return end.where(torch.arange(end.shape[1], device=end.device) < self.degrees, start).mT.contiguous()

    @cached_property
    def _spokes(self) -> Tensor:
        """``(V, D)`` the half edges that leave each vertex, with the last repeated."""
        places = torch.arange(int(self.degrees.max()), device=self.faces.device).minimum(self.degrees - 1)
        return self.faces.flatten().argsort(stable=True)[self.degrees.cumsum(0) - self.degrees + places]

    @cached_property
    def face_neighbours(self) -> Tensor:
        """``(F, 3)`` the face across each edge of a closed surface: the edges of its dual, the simplex mesh."""
        keys, order = self._keys(self.half_edges).sort()
        return (order[torch.searchsorted(keys, self._keys(self.half_edges.flip(-1)))] // 3).view(-1, 3)

    @cached_property
    def is_closed(self) -> bool:
        """Whether every edge has exactly two faces, which are wound the same way."""
        forward, backward = self._keys(self.half_edges), self._keys(self.half_edges.flip(-1))
        return torch.equal(forward.unique(), backward.sort().values)

    @property
    def is_watertight(self) -> bool:
        """Whether it encloses a solid. Unlike on a closed surface, four faces may meet at an edge, as voxels' do."""
        forward, backward = self._keys(self.half_edges), self._keys(self.half_edges.flip(-1))
        return torch.equal(forward.sort().values, backward.sort().values)

    @cached_property
    def pieces(self) -> list[Tensor]:
        """The vertices of each connected piece."""
        from scipy import sparse

        start, end = self.half_edges.numpy(force=True).T
        graph = sparse.coo_array((start >= 0, (start, end)), (start.max() + 1,) * 2)
        count, labels = sparse.csgraph.connected_components(graph, directed=False)
        return [torch.from_numpy(labels == piece).nonzero()[:, 0].to(self.faces.device) for piece in range(count)]

    @property
    def genus(self) -> int:
        """The number of handles of a closed surface."""
        return len(self.pieces) - (len(self.faces.unique()) - len(self.edges) + len(self.faces)) // 2

    def laplacian(self, values: Tensor) -> Tensor:
        """The :meth:`differences` of ``(..., V, C)`` values."""
        return self.differences(values.mT).mT

    def differences(self, values: Tensor) -> Tensor:
        """Σ over neighbours of (own value - neighbour's), for ``(..., V)`` values on a closed surface."""
        around = columns(values, self.neighbours.flatten())
        return (values.unsqueeze(-2) - around.unflatten(-1, self.neighbours.shape)).sum(-2)

    def smoothed(self, values: Tensor, share: float | Tensor = 1.0) -> Tensor:
        """``(..., V, C)`` values, each moved a share of the way to the mean of its neighbours'."""
        return values - share * self.laplacian(values) / self.degrees

    @staticmethod
    def _keys(edges: Tensor) -> Tensor:
        return edges[:, 0] << 32 | edges[:, 1]


class Surface:
    """``(..., V, 3)`` vertices in RAS+ mm over one shared, outward-wound ``(F, 3)`` list of faces."""

    def __init__(self, vertices: Tensor, faces: Tensor | Topology) -> None:
        self.vertices = torch.as_tensor(vertices)
        if not isinstance(faces, Topology):
            faces = Topology(torch.as_tensor(faces, dtype=torch.long, device=self.vertices.device))
        self.topology = faces
        if self.vertices.ndim < 2 or self.vertices.shape[-1] != 3 or self.faces.shape[1:] != (3,):
            shapes = tuple(self.vertices.shape), tuple(self.faces.shape)
            raise InputError(f"vertices must be (..., V, 3) and faces (F, 3), got {shapes[0]} and {shapes[1]}")

    def __repr__(self) -> str:
        return f"Surface(vertices={tuple(self.vertices.shape)}, faces={tuple(self.faces.shape)})"

    @property
    def faces(self) -> Tensor:
        return self.topology.faces

    def with_vertices(self, vertices: Tensor) -> Surface:
        """Other vertices over the same faces."""
        return Surface(vertices, self.topology)

    def to(self, *args: Any, **kwargs: Any) -> Surface:
        """Move or cast the vertices, as ``Tensor.to`` does; the faces follow."""
        vertices = self.vertices.to(*args, **kwargs)
        return Surface(vertices, self.topology if vertices.device == self.vertices.device else self.faces)

    def transformed(self, matrix: Tensor) -> Surface:
        """The surface moved by ``(..., 4, 4)`` transforms that do not reflect."""
        return self.with_vertices(transform_points(matrix, self.vertices))

    def mirrored(self) -> Surface:
        """Flipped from left to right, and still wound outward."""
        return Surface(torch.cat([-self.vertices[..., :1], self.vertices[..., 1:]], -1), self.faces.flip(-1))

    def corresponds_to(self, other: Surface) -> bool:
        """Whether the two have the same faces, so that their vertices match one to one."""
        return self.faces is other.faces or torch.equal(self.faces, other.faces.to(self.faces.device))

    def face_elements(self) -> tuple[Tensor, Tensor]:
        """Each face's ``(..., F, 3)`` centre, and its ``(..., F, 3)`` normal, whose length is its area."""
        a, b, c = columns(self.vertices.mT, self.topology.corners).chunk(3, -1)
        return ((a + b + c) / 3).mT, (torch.linalg.cross(b - a, c - a, dim=-2) / 2).mT

    def normals(self) -> Tensor:
        """``(..., V, 3)`` outward unit normals, each the mean of its faces' by area."""
        return F.normalize(self._spans().mT.contiguous(), dim=-1)

    def _spans(self) -> Tensor:
        """``(..., 3, V)`` the sum of the normals of each vertex's faces, each as long as twice its area."""
        corners, rows = self.topology.corners, self.vertices.mT
        a, b, c = columns(rows, corners).chunk(3, -1)
        spread = torch.linalg.cross(b - a, c - a, dim=-2).tile(3)
        return rows.new_zeros(rows.shape).scatter_add(-1, corners.expand_as(spread), spread)

    def edge_lengths(self) -> Tensor:
        """``(..., E)`` mm."""
        start, end = (columns(self.vertices.mT, index) for index in self.topology.edges.unbind(-1))
        return (end - start).square().sum(-2).sqrt()

    def area(self) -> Tensor:
        """``(...,)`` mm²."""
        return self.face_elements()[1].norm(dim=-1).sum(-1)

    def volume(self) -> Tensor:
        """``(...,)`` mm³ enclosed; negative if the faces are wound inward."""
        rows = self.vertices.mT
        return ((rows - rows.mean(-1, keepdim=True)) * self._spans()).sum((-1, -2)) / 18

    def radius(self) -> Tensor:
        """``(...,)`` radius of the ball of equal volume: the unit of most default lengths."""
        return (self.volume().abs() * 3 / (4 * torch.pi)) ** (1 / 3)


class Still(Surface):
    """A surface that several terms look at before it moves, and whose normals are therefore kept."""

    def __init__(self, surface: Surface) -> None:
        super().__init__(surface.vertices, surface.topology)
        self._kept_spans = surface._spans()
        self._normals = super().normals()

    def normals(self) -> Tensor:
        return self._normals

    def _spans(self) -> Tensor:
        return self._kept_spans


class Meshes(Protocol):
    """The part of ``pytorch3d.structures.Meshes`` that is used here, so that PyTorch3D is never imported."""

    def __init__(self, verts: list[Tensor], faces: list[Tensor]) -> None: ...
    def verts_list(self) -> list[Tensor]: ...
    def faces_list(self) -> list[Tensor]: ...


type AnyMesh = Surface | Meshes | list[Surface]


def unbatched(mesh: AnyMesh) -> list[Surface]:
    """Each single surface of a batch, still attached to its gradient."""
    if isinstance(mesh, Surface):
        return [mesh.with_vertices(vertices) for vertices in mesh.vertices.reshape(-1, *mesh.vertices.shape[-2:])]
    if isinstance(mesh, list):
        return [surface for item in mesh for surface in unbatched(item)]
    if not hasattr(mesh, "verts_list"):
        raise InputError(f"a mesh must be a Surface, a PyTorch3D Meshes or a list of those, got {type(mesh).__name__}")
    return [Surface(*pair) for pair in zip(mesh.verts_list(), mesh.faces_list(), strict=True)]


def single(mesh: AnyMesh) -> Surface:
    """The one surface of a batch of one."""
    surfaces = unbatched(mesh)
    if len(surfaces) != 1:
        raise InputError(f"one mesh is needed here, got a batch of {len(surfaces)}")
    return surfaces[0]


def stacked(surfaces: Sequence[Surface]) -> Surface:
    """One batch of surfaces that share a topology."""
    return surfaces[0].with_vertices(torch.stack([surface.vertices for surface in surfaces]))


def joined(surfaces: Sequence[Surface]) -> Surface:
    """One surface of which single surfaces are the pieces."""
    starts = accumulate((len(surface.vertices) for surface in surfaces), initial=0)
    faces = [surface.faces + start for surface, start in zip(surfaces, starts, strict=False)]
    return Surface(torch.cat([surface.vertices for surface in surfaces]), torch.cat(faces))


def split_pieces(surface: Surface) -> list[Surface]:
    """Each connected piece of a single surface, with its vertices in the order of :attr:`Topology.pieces`."""
    return [
        Surface(
            surface.vertices[piece], torch.searchsorted(piece, surface.faces[torch.isin(surface.faces[:, 0], piece)])
        )
        for piece in surface.topology.pieces
    ]


def batched_like(surfaces: list[Surface], mesh: AnyMesh) -> Any:
    """Undo :func:`unbatched`: surfaces of one topology, with the type and the batch shape of ``mesh``."""
    if isinstance(mesh, Surface):
        vertices = stacked(surfaces).vertices
        return surfaces[0].with_vertices(vertices.view(*mesh.vertices.shape[:-2], *vertices.shape[1:]))
    if isinstance(mesh, list):
        return surfaces
    return type(mesh)(verts=[surface.vertices for surface in surfaces], faces=[surface.faces for surface in surfaces])


def stacked_like(values: Sequence[Tensor], mesh: AnyMesh) -> Tensor:
    """Stack a value for each single surface of a batch, in the batch's shape."""
    stack = torch.stack(list(values)) if len(values) > 1 else values[0][None]  # A mask is too large to copy idly.
    return stack.view(mesh.vertices.shape[:-2] + stack.shape[1:]) if isinstance(mesh, Surface) else stack


def map_meshes(function: Callable[[Surface], Tensor], mesh: AnyMesh) -> Tensor:
    """A function's value for each single surface of a batch."""
    return stacked_like([function(surface) for surface in unbatched(mesh)], mesh)
