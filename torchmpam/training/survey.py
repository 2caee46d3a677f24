"""The first look at the training cases: meshes and clusters, which do not depend on any other case."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import median

import torch
from torch import Tensor

from torchmpam.geometry.meshing import mask_to_surface, resolved_vertices
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Volume
from torchmpam.io.labels import Label
from torchmpam.priors.intensity import Normalisation, Scan
from torchmpam.training.appearance import cluster_case
from torchmpam.training.cache import Cache
from torchmpam.training.config import AtlasConfig

logger = logging.getLogger(__name__)

_CUT_SHARE = 0.015
# How many times larger, smaller, longer or flatter than the median a case may be before it is pointed out.
_ODD_VOLUME, _ODD_PROPORTION = 2.5, 1.7


@dataclass(frozen=True)
class Survey:
    """One case, by itself."""

    surface: Surface
    """The label's own mesh."""
    posteriors: Tensor
    """``(V, K)`` of its profiles, from boosted clustering."""
    normalisation: Normalisation
    voxel: float
    """The scan's finest spacing, in mm."""
    is_cut: bool
    """Whether the edge of the scan, or of what was drawn, cuts the organ."""

    def to(self, device: torch.device | str) -> Survey:
        return replace(self, surface=self.surface.to(device), posteriors=self.posteriors.to(device))


def survey_case(image: Volume, label: Label, by_scan: bool, config: AtlasConfig, cache: Cache) -> Survey:
    """Mesh a case's label, and cluster the profiles across that mesh."""
    organ = label.mask.trimmed()
    surface = cache(mask_to_surface, organ, resolved_vertices(organ, config.reference.vertices))
    normalisation, voxel = Normalisation.of_case(image, surface, by_scan), float(image.spacing.min())
    steps, rays = config.appearance.steps(float(surface.radius()), voxel), config.appearance.rays
    step = steps[len(steps) // 2]
    (level,) = Scan(image, normalisation).pyramid([step], surface.vertices, (rays.length + rays.reach) * step)
    is_clustered = config.appearance.kind in ("tuned", "mpam")
    posteriors = (
        cache(cluster_case, level, surface, step, rays, config.clustering) if is_clustered else surface.vertices[:, :0]
    )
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


def point_out_odd_cases(surveys: Sequence[Survey], names: Sequence[str]) -> None:
    """Warn of labels far from the others in size or proportions, which are often mistakes."""
    volumes = [float(survey.surface.volume()) / 1000 for survey in surveys]
    axes = torch.stack([torch.linalg.eigvalsh(survey.surface.vertices.mT.cov()).log() / 2 for survey in surveys])
    axes = axes - axes.mean(1, keepdim=True)
    proportions = (axes - axes.median(0).values).abs().amax(1).exp().tolist()
    for name, volume, proportion in zip(names, volumes, proportions, strict=True):
        if not 1 / _ODD_VOLUME < volume / median(volumes) < _ODD_VOLUME:
            logger.warning(
                "%s: the label has %.4g ml, against a median of %.4g; check it", name, volume, median(volumes)
            )
        elif proportion > _ODD_PROPORTION:
            logger.warning("%s: the label's proportions are far from the other cases'; check it", name)
