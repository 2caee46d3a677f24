"""How the structures of an anatomy lie among each other, and how much that varies."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmpam.geometry.surface import Surface, split_pieces
from torchmpam.geometry.transforms import fit_transform, homogeneous, transform_points
from torchmpam.geometry.volume import world_grid
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.settings import Settings

_POINTS = 128  # That stand for a body's inside, and for its shell.
_CELL, _SHELL = 1 / 8, 0.4  # In a body's radii: the grid from which those are drawn, and the shell's thickness.
# Neighbours in a row differ by at most this factor along each axis, and are at most so many radii apart. The step from
# one to the next changes by at most this share of its length.
_LIKENESS, _LONGEST_STEP, _BEND = 1.25, 4.0, 0.5


@dataclass(frozen=True)
class ArrangementConfig(Settings):
    """Standard deviations of an arrangement, beside those learned from the training cases.

    Args:
        strain: Of each entry of an affine distortion of the whole anatomy.
        drift: Of a shift that neighbours share, in the anatomy's radii.
        drift_width: Over what distance they share it, in those radii.
        shift: Of a body's own shift, in its own radii.
        growth: Of its log size.
        distortion: Of each entry of its own affine distortion.
    """

    strain: float = 0.08
    drift: float = 0.08
    drift_width: float = 0.6
    shift: float = 0.2
    growth: float = 0.12
    distortion: float = 0.08

    may_be_zero = ("strain", "drift", "shift", "growth", "distortion")


class Arrangement(nn.Module):
    """A Gaussian over the affine poses of B *bodies*: the connected pieces of S structures. Coefficients are whitened.

    Args:
        config: The settings.
        references: Each structure's mean shape.
        poses: ``(S, 4, 4)`` their mean places in the anatomy's frame, which is in mm about its centre.
        modes: ``(P, B, 3, 4)`` learned changes to each body's affine map about its own centre.
        touching: ``(S, S)`` which structures leave no gap where they meet.
    """

    poses: Tensor
    modes: Tensor
    touching: Tensor
    owners: Tensor
    """``(B,)`` each body's structure."""
    points: Tensor
    """``(B, 2, N, 3)`` even samples of each body's inside, and of a shell around it, in the anatomy's frame."""
    volumes: Tensor
    """``(B, 2)`` mm³ of those two."""
    rows: Tensor
    """``(S, S)`` which structures are in one row of three or more like ones. Each is in a row with itself."""

    def __init__(
        self, config: ArrangementConfig, references: Sequence[Surface], poses: Tensor, modes: Tensor, touching: Tensor
    ) -> None:
        super().__init__()
        self.config = config
        for name, tensor in {"poses": poses, "modes": modes, "touching": touching}.items():
            self.register_buffer(name, tensor)
        pieces = [split_pieces(each.transformed(pose).to("cpu")) for each, pose in zip(references, poses, strict=True)]
        owners = torch.tensor([index for index, own in enumerate(pieces) for _ in own], device=poses.device)
        points, volumes = zip(*(_samples(body) for own in pieces for body in own), strict=True)
        self.register_buffer("owners", owners, persistent=False)
        self.register_buffer("points", torch.stack(points).to(poses), persistent=False)
        self.register_buffer("volumes", torch.tensor(volumes).to(poses), persistent=False)
        self.register_buffer("rows", self._rows(), persistent=False)
        self.radius = float((self.centres.square().sum(1).mean() / 0.6 + self.radii.square().mean()).sqrt())
        """Of the ball that has the bodies' spread, in mm; for one body, the ball of its volume."""

    @classmethod
    def learn(
        cls, config: ArrangementConfig, references: Sequence[Surface], registered: Tensor, touching: Tensor
    ) -> Arrangement:
        """From ``(K, V, 3)`` vertices of all the references in turn, on each case; NaN where one is missing."""
        sizes = [len(each.vertices) for each in references]
        weights = torch.cat([registered.new_full((size,), 1 / size) for size in sizes])
        aligned = _aligned(registered, weights)
        means = aligned.nanmean(0).split(sizes)
        poses = torch.stack([fit_transform(each.vertices, mean) for each, mean in zip(references, means, strict=True)])
        changes = []
        for reference, pose, cases in zip(references, poses, aligned.split(sizes, 1), strict=True):
            for piece in reference.topology.pieces:
                own = transform_points(pose, reference.vertices[piece])
                maps = fit_transform(own - own.mean(0), cases[:, piece].nan_to_num(), "affine")[:, :3]
                maps = maps.where(cases[:, :1, :1].isfinite(), torch.nan)
                changes.append((maps - maps.nanmean(0)).nan_to_num())
        return cls(config, references, poses, torch.stack(changes, 1) / len(registered) ** 0.5, touching)

    @property
    def centres(self) -> Tensor:
        """``(B, 3)``"""
        return self.points[:, 0].mean(1)

    @property
    def radii(self) -> Tensor:
        """``(B,)`` of the balls of the bodies' volumes."""
        return (self.volumes[:, 0] * 3 / (4 * torch.pi)) ** (1 / 3)

    @property
    def sizes(self) -> Tensor:
        """``(S,)`` the radius of each structure's largest body."""
        return self.poses.new_zeros(len(self.poses)).scatter_reduce(0, self.owners, self.radii, "amax")

    @property
    def in_row(self) -> Tensor:
        """``(S,)`` whether each structure has a row."""
        return self.rows.sum(1) > 1

    @property
    def n_coefficients(self) -> int:
        return 12 + len(self.modes) + 16 * len(self.owners)

    def forward(self, coefficients: Tensor, pose: Tensor) -> Tensor:
        """``(..., B, 4, 4)`` maps of each body from the anatomy's frame, given the anatomy's ``(..., 4, 4)`` pose."""
        config, centres, identity = self.config, self.centres, torch.eye(3, dtype=pose.dtype, device=pose.device)
        whole, learned, own = coefficients.split([12, len(self.modes), 16 * len(centres)], -1)
        drift, shift, growth, distortion = own.unflatten(-1, (-1, 16)).split([3, 3, 1, 9], -1)
        changes = torch.tensordot(learned, self.modes, 1)
        distances = (centres[:, None] - centres).norm(dim=-1) / (config.drift_width * self.radius)
        shared = F.normalize((-distances.square()).exp(), dim=1) @ drift
        moves = changes[..., 3] + config.drift * self.radius * shared + config.shift * self.radii[:, None] * shift
        linear = identity + changes[..., :3] + config.distortion * distortion.unflatten(-1, (3, 3))
        linear = linear * (config.growth * growth[..., None]).exp()
        bodies = homogeneous(linear, centres + moves - (linear @ centres[..., None])[..., 0])
        # The anatomy's place is free, so its shift is given only a scale that suits the optimiser.
        strain, place = config.strain * whole[..., :9].unflatten(-1, (3, 3)), self.radius / 5 * whole[..., 9:]
        return (pose @ homogeneous(identity + strain, place))[..., None, :, :] @ bodies

    def surfaces(self, references: Sequence[Surface], maps: Tensor) -> list[Surface]:
        """The structures' shapes, from their own frames, with each body carried by its of ``(..., B, 4, 4)`` maps."""
        surfaces, remaining = [], iter(maps.unbind(-3))
        for reference, pose in zip(references, self.poses, strict=True):
            vertices = reference.vertices.new_empty(*maps.shape[:-3], *reference.vertices.shape[-2:])
            for piece in reference.topology.pieces:
                vertices[..., piece, :] = transform_points(next(remaining) @ pose, reference.vertices[..., piece, :])
            surfaces.append(reference.with_vertices(vertices))
        return surfaces

    def maps(self, references: Sequence[Surface], surfaces: Sequence[Surface]) -> Tensor:
        """``(B, 4, 4)`` that come closest to giving these surfaces."""
        return torch.stack([
            fit_transform(transform_points(pose, reference.vertices[piece]), surface.vertices[piece], "affine")
            for reference, pose, surface in zip(references, self.poses, surfaces, strict=True)
            for piece in reference.topology.pieces
        ])  # fmt: skip

    def _rows(self) -> Tensor:
        centres, centred = self.centres, self.points[:, 0] - self.centres[:, None]
        extents, steps = torch.linalg.svdvals(centred), centres - centres[:, None]
        is_like = (extents.maximum(extents[:, None]) < _LIKENESS * extents.minimum(extents[:, None])).all(-1)
        is_next = is_like & (steps.norm(dim=-1) < _LONGEST_STEP * self.radii) & (self.owners != self.owners[:, None])
        middle, after = is_next.nonzero().unbind(1)
        onward = steps[middle, after, None]
        goes_on = (is_next[middle] & ((steps[middle] + onward).norm(dim=-1) < _BEND * onward.norm(dim=-1))).any(1)
        links = torch.eye(len(self.poses)).to(centres)
        links[self.owners[middle[goes_on]], self.owners[after[goes_on]]] = 1
        for _ in range(len(links).bit_length()):
            links = ((links + links.mT) @ (links + links.mT)).sign()
        return links.bool()


def _aligned(shapes: Tensor, weights: Tensor) -> Tensor:
    """``(K, V, 3)`` shapes with gaps, each moved onto their mean by a similarity that keeps the mean size."""
    weights, known, shapes = weights * shapes[..., 0].isfinite(), shapes[..., :1].isfinite(), shapes.nan_to_num()
    centres = (weights[..., None] * shapes).sum(1, keepdim=True) / weights.sum(1)[:, None, None]
    aligned = (shapes - centres).where(known, torch.nan)
    for _ in range(4):
        maps = fit_transform(shapes, aligned.nanmean(0), "similarity", weights)
        scales = maps[:, :3, 0].norm(dim=1)
        aligned = transform_points(maps, shapes).where(known, torch.nan) * (1 / scales).mean()
    return aligned - F.normalize(weights.amax(0), p=1, dim=0) @ aligned.nanmean(0)


def _samples(body: Surface) -> tuple[Tensor, list[float]]:
    from scipy.ndimage import distance_transform_edt

    radius = float(body.radius())
    grid = world_grid(body.vertices.detach(), _CELL * radius, _SHELL * radius)
    inside = surface_to_mask(body, grid).data
    shell = torch.from_numpy(distance_transform_edt(~inside) <= _SHELL / _CELL) & ~inside
    generator, points = torch.Generator().manual_seed(0), grid.points()
    # One from each of as many stretches of the voxels, which is more even than a free draw.
    shares = (torch.arange(_POINTS) + torch.rand(_POINTS, generator=generator)) / _POINTS
    samples = [points[part][(shares * (part.sum() - 1)).long()] for part in (inside, shell)]
    return torch.stack(samples), [float(body.volume()), int(shell.sum()) * grid.voxel_volume]
