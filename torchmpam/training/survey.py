"""The first look at the training cases: meshes and clusters, which do not depend on any other case."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from torchmpam.geometry.meshing import mask_to_surface, resolved_vertices
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume
from torchmpam.io.labels import Label
from torchmpam.priors import AppearancePrior
from torchmpam.priors.appearance.examples import cluster_case
from torchmpam.priors.intensity import Normalisation, Scan
from torchmpam.training.cache import Cache
from torchmpam.training.config import AtlasConfig

_CUT_SHARE = 0.015
_FEWEST_VERTICES = 1000  # That a structure may have, however small beside the others.


@dataclass(frozen=True)
class Survey:
    """One structure of one case, by itself."""

    surface: Surface
    """The label's own mesh."""
    posteriors: Tensor
    """``(V, K)`` of its profiles, from boosted clustering."""
    normalisation: Normalisation
    voxel: float
    """The scan's finest spacing, in mm."""
    is_cut: bool
    """Whether the edge of the scan, or of what was drawn, cuts the organ."""


def survey_case(
    image: Volume,
    label: Label,
    pieces: int,
    share: float,
    by_scan: bool,
    may_cluster: bool,
    config: AtlasConfig,
    cache: Cache,
) -> Survey:
    """Mesh a label, and cluster the profiles across that mesh. ``share`` is its radius over the largest label's."""
    organ, most = label.mask.trimmed(), config.reference.vertices
    most = min(most, max(round(share * most), _FEWEST_VERTICES))
    surface = cache(mask_to_surface, organ, resolved_vertices(organ, most), pieces)
    normalisation, voxel = Normalisation.of_case(image, surface, by_scan), float(image.spacing.min())
    steps, rays = config.appearance.steps(float(surface.radius()), voxel), config.appearance.rays
    step = steps[len(steps) // 2]
    kind, posteriors = config.appearance.kind, surface.vertices[:, :0]
    if kind in AppearancePrior.of_kind(kind).clustered_kinds and may_cluster:
        (level,) = Scan(image, normalisation).pyramid([step], surface.vertices, (rays.length + rays.reach) * step)
        posteriors = cache(cluster_case, level, surface, step, rays, config.clustering)
    return Survey(surface, posteriors, normalisation, voxel, _cut_area(label) > _CUT_SHARE * float(surface.area()))


def _cut_area(label: Label) -> float:
    """The mm² in which the label meets the scan's six faces, or a stretch that was not drawn."""
    mask, ignored = label
    counts = [int(mask.data.select(axis, 0).sum() + mask.data.select(axis, -1).sum()) for axis in range(3)]
    if ignored is not None:
        drawn, beyond = mask.data & ~ignored.data, ignored.data & ~mask.data
        for axis, step in product(range(3), (-1, 1)):
            counts[axis] += int((drawn & beyond.roll(step, axis) & beyond.roll(2 * step, axis)).sum())
    return float((torch.tensor(counts) * mask.voxel_volume / mask.spacing).sum())
