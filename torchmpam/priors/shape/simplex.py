"""Shape memory on a simplex mesh (Delingette 1999), the internal force of the MPAM paper."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import fit_transform


class _Frames(NamedTuple):
    """Each simplex vertex's three neighbours, and the circle through them."""

    neighbours: Tensor
    normals: Tensor
    centres: Tensor
    squared_radii: Tensor


class ShapeMemory:
    """Draws a surface towards the local shape of another that has its faces, whatever their poses and sizes.

    The simplex mesh is the dual: a vertex for each face, with three neighbours. A vertex is described by the weights of
    its foot among those, and by its simplex angle, which measures how far it stands out of their plane.

    Args:
        reference: The shape to remember.
        rigidity: The radius, in edges, over which a vertex is held to its neighbourhood's remembered shape.
    """

    def __init__(self, reference: Surface, rigidity: int) -> None:
        self.reference, self.topology = reference, reference.topology
        self.smoothings = round(rigidity**2 / 6)  # These spread a value as widely as a mean over that radius does.
        points = reference.face_elements()[0]
        frames = self._frames(points)
        heights = ((points - frames.centres) * frames.normals).sum(-1)
        feet = points - heights[:, None] * frames.normals
        spokes = frames.neighbours - feet[:, None]
        areas = (torch.linalg.cross(spokes.roll(-1, 1), spokes.roll(1, 1)) * frames.normals[:, None]).sum(-1)
        self.weights = areas / areas.sum(1, keepdim=True)
        # The sphere through all four points meets the neighbours' plane at the simplex angle.
        room = frames.squared_radii - (feet - frames.centres).square().sum(-1)
        self.angles = torch.atan2(2 * heights * frames.squared_radii.sqrt(), room - heights.square())

    def targets(self, surface: Surface) -> Tensor:
        """``(V, 3)`` halfway between where a vertex's simplex vertices and its wider neighbourhood would have it."""
        shares = self.forces(surface).repeat_interleave(3, 0)
        local = torch.zeros_like(surface.vertices).index_add(0, surface.faces.flatten(), shares) / self.topology.degrees
        posed = self.reference.transformed(fit_transform(self.reference.vertices, surface.vertices)).vertices
        departure = surface.vertices - posed
        for _ in range(self.smoothings):
            departure = self.topology.smoothed(departure)
        return (surface.vertices + local + posed + departure) / 2

    def forces(self, surface: Surface) -> Tensor:
        """``(F, 3)`` from each simplex vertex to where its neighbours and its remembered shape place it."""
        points = surface.face_elements()[0]
        frames = self._frames(points)
        feet = (self.weights[..., None] * frames.neighbours).sum(1)
        room = (frames.squared_radii - (feet - frames.centres).square().sum(-1)).clamp_min(0)
        sine, radial = self.angles.sin(), frames.squared_radii.sqrt() * self.angles.cos()
        heights = room * sine / (radial + (radial.square() + room * sine.square()).sqrt() + 1e-12)
        return feet + heights[:, None] * frames.normals - points

    def _frames(self, points: Tensor) -> _Frames:
        neighbours = points[self.topology.face_neighbours]
        first, second = neighbours[:, 1] - neighbours[:, 0], neighbours[:, 2] - neighbours[:, 0]
        across = torch.linalg.cross(first, second)
        towards = first.square().sum(-1, keepdim=True) * second - second.square().sum(-1, keepdim=True) * first
        to_centre = torch.linalg.cross(towards, across) / (2 * across.square().sum(-1, keepdim=True) + 1e-12)
        return _Frames(
            neighbours, F.normalize(across, dim=-1), neighbours[:, 0] + to_centre, to_centre.square().sum(-1)
        )
