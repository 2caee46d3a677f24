"""From a mask to a clean, closed, even surface. This runs on the CPU, in scikit-image and gpytoolbox."""

import numpy as np
import torch

from torchmpam.errors import InputError
from torchmpam.geometry.resampling import downsample
from torchmpam.geometry.surface import AnyMesh, Surface, batched_like, joined, single
from torchmpam.geometry.volume import Volume, world_grid

# Tunnels are plugged by closings of these radii in turn, in cells of half an edge. A wider hole is part of the shape.
_PLUG_RADII = (1.5, 2.5, 4.0, 6.0, 9.0)
# The area of a typical organ over that of the ball of equal volume. It only sets the fineness of the meshing grid.
_AREA_RATIO = 1.5


def mask_to_surface(mask: Volume, vertices: int = 4000, pieces: int = 1) -> Surface:
    """Mesh the largest pieces of a mask, with their cavities filled and their tunnels plugged.

    Args:
        mask: Non-zero inside, on any grid.
        vertices: About how many vertices the surface gets.
        pieces: How many pieces it has, at most.

    Returns:
        A closed, outward-wound surface with near-equal edges, on the mask's device.
    """
    if not mask.data.any():
        raise InputError("the mask is empty, so it has no surface")
    box = mask.to("cpu", torch.bool).trimmed()
    ranks, sizes = ranked_pieces(box.data.numpy())
    shares = sizes[:pieces] ** (2 / 3) / (sizes[:pieces] ** (2 / 3)).sum()
    surfaces = [
        _meshed(box.with_data(torch.from_numpy(ranks == rank)).trimmed(), round(share * vertices))
        for rank, share in enumerate(shares, 1)
    ]
    return joined(surfaces).to(mask.data.device, torch.float32)


def _meshed(organ: Volume, vertices: int) -> Surface:
    from scipy import ndimage

    radius = (int(organ.data.sum()) * organ.voxel_volume * 3 / (4 * np.pi)) ** (1 / 3)
    cell = _edge_length(_AREA_RATIO * 4 * np.pi * radius**2, max(vertices, 2000)) / 2
    grid = world_grid(organ.corners, cell, margin=float(organ.spacing.max()) + 3 * cell)
    smooth = downsample(organ.padded(int(3 * cell / organ.spacing.min()) + 1), cell).sample(
        grid.points(), padding="zeros"
    )
    field = ndimage.gaussian_filter(smooth.numpy(), 0.5)
    field -= min(0.5, field.max() / 2)

    solid = solid_piece(field > 0)
    surface = _contour(field, solid)
    for plug_radius in _PLUG_RADII:
        if not surface.topology.genus:
            break
        solid = solid_piece(_plug_tunnels(solid, plug_radius))
        surface = _contour(field, solid)
    return remesh(surface.transformed(grid.affine), vertices)


def resolved_vertices(mask: Volume, most: int) -> int:
    """How many vertices a mask's surface can have, up to ``most``, before an edge is shorter than a voxel."""
    # An organ's area is about 7 times its volume to the power of 2/3.
    return min(most, max(500, round(6.5 * int(mask.data.count_nonzero()) ** (2 / 3))))


def remesh(mesh: AnyMesh, vertices: int) -> Surface:
    """The same closed shape, with near-equilateral faces and about so many vertices (Botsch and Kobbelt 2004)."""
    from gpytoolbox import remesh_botsch

    surface = single(mesh)
    if not surface.topology.is_closed:
        raise InputError("only a closed, consistently wound mesh can be remeshed")
    points, faces = remesh_botsch(
        surface.vertices.double().numpy(force=True),
        surface.faces.int().numpy(force=True),
        i=5,
        h=_edge_length(float(surface.area()), vertices),
        project=True,
    )
    return batched_like([Surface(torch.tensor(points).contiguous().to(surface.vertices), faces.copy())], mesh)


def _edge_length(area: float, vertices: int) -> float:
    """A closed mesh has two faces for each vertex."""
    return (area / vertices / (3**0.5 / 2)) ** 0.5


def ranked_pieces(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mask's connected pieces, numbered from 1 for the largest, and how many voxels each has."""
    from scipy import ndimage

    pieces, _ = ndimage.label(mask)
    sizes = np.bincount(pieces.ravel())[1:]
    order = np.argsort(-sizes, kind="stable")
    return np.append(0, 1 + order.argsort()).astype(pieces.dtype)[pieces], sizes[order]


def solid_piece(mask: np.ndarray) -> np.ndarray:
    """One piece without cavities; the mask must not touch the array's faces."""
    from scipy import ndimage

    gaps, _ = ndimage.label(ranked_pieces(mask)[0] != 1)
    return gaps != gaps[0, 0, 0]


def _plug_tunnels(solid: np.ndarray, radius: float) -> np.ndarray:
    """Add those pieces of a morphological closing that remove a tunnel, and leave other hollows as they are."""
    from scipy import ndimage
    from skimage.measure import euler_number
    from skimage.morphology import isotropic_closing

    def euler(mask: np.ndarray) -> int:  # Marching cubes may join diagonal voxels or not, so both readings count.
        return euler_number(mask, connectivity=1) + euler_number(mask, connectivity=3)

    margin = int(radius) + 2
    solid = np.pad(solid, margin)
    plugs, _ = ndimage.label(isotropic_closing(solid, radius) & ~solid, np.ones((3, 3, 3)))
    for index, box in enumerate(ndimage.find_objects(plugs), 1):
        box = tuple(slice(axis.start - 1, axis.stop + 1) for axis in box)
        plugged = solid[box] | (plugs[box] == index)
        if euler(plugged) > euler(solid[box]):
            solid[box] = plugged
    return solid[(slice(margin, -margin),) * 3]


def _contour(field: np.ndarray, solid: np.ndarray) -> Surface:
    """The boundary of ``solid`` in voxel coordinates, placed between the voxels by the zero level of ``field``."""
    from skimage.measure import marching_cubes

    field = np.where(solid, np.where(field > 0, field.clip(min=0.02), 0.5), field.clip(max=-0.02))
    points, faces, _, _ = marching_cubes(field, 0.0, gradient_direction="ascent")
    return Surface(torch.tensor(points.copy(), dtype=torch.float64), torch.tensor(faces.copy()))
