"""The multimodal prior appearance model (MPAM), in the form that is tuned by gradient."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from torchmpam.clustering.mixture import merge_gaussians
from torchmpam.geometry.harmonics import surface_harmonics
from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.volume import Field
from torchmpam.priors.appearance.examples import Example, clustered, modes_of
from torchmpam.priors.appearance.modes import ProfileModes
from torchmpam.priors.appearance.prior import AppearancePrior, Rays, Sampling
from torchmpam.priors.appearance.rays import RayConfig, cast_rays, cut_profiles

# Neighbouring profiles overlap, so each counts for only part of a vote between inside and outside.
_REGION_WEIGHT = 0.25
# What a boundary beyond a ray's end scores. Its value is arbitrary: tuning sets the modes' weights against it.
_BEYOND_SCORE = -4.5
_STARTING_RIDGE = 0.04  # Added to the modes' variances, as a share of the profiles' own.


class MPAM(AppearancePrior):
    """Says how probable the boundary is at each offset along each normal, at several scales.

    Args:
        sampling: How it reads a scan.
        vertices: ``(V, 3)`` the reference surface.
        faces: ``(F, 3)``.
        harmonics: ``(V, H)`` smooth functions on it.
        scales: The modes of each scale.
    """

    kinds = clustered_kinds = ("tuned",)
    harmonics: Tensor
    scales: list[ProfileModes]

    def __init__(
        self, sampling: Sampling, vertices: Tensor, faces: Tensor, harmonics: Tensor, scales: Sequence[ProfileModes]
    ) -> None:
        super().__init__(sampling, vertices, faces, harmonics=harmonics)
        self.scales = nn.ModuleList(scales)  # type: ignore[assignment]

    @classmethod
    def build(cls, sampling: Sampling, reference: Surface, examples: Sequence[Example]) -> Self:
        """The clusters of all cases, merged."""
        config, (examples, posteriors) = sampling.config, clustered(examples)
        harmonics, scales = surface_harmonics(reference, config.harmonics), []
        for scale, step in enumerate(sampling.steps):
            profiles = [_profiles(each, scale, step, config.rays) for each in examples]
            modes = modes_of(profiles, [each.posteriors for each in examples], _STARTING_RIDGE)
            modes, membership = merge_gaussians(modes, config.modes)
            merged = F.normalize(posteriors @ membership, p=1, dim=1)
            scales.append(ProfileModes.from_clusters(modes, merged, harmonics, config.rank))
        return cls(sampling, reference.vertices, reference.faces, harmonics, scales)

    @classmethod
    def restore(cls, sampling: Sampling, tensors: Mapping[str, Tensor]) -> Self:
        parts = "means", "diagonals", "factors", "weights"
        scales = [ProfileModes(*(tensors[f"scales.{n}.{part}"] for part in parts)) for n in range(len(sampling.steps))]
        return cls(sampling, tensors["vertices"], tensors["faces"], tensors["harmonics"], scales)

    def probabilities(self, level: Field, scale: int, rays: Rays, reach: int) -> Tensor:
        step, layout = self.sampling.steps[scale], self.sampling.config.rays
        intensities = level.sample(cast_rays(rays.points, rays.normals, step, reach, layout, rays.up))
        return self(scale, intensities - rays.organ[..., None, None, :], rays.vertex).exp()

    def forward(self, scale: int, intensities: Tensor, index: Tensor) -> Tensor:
        """``(..., N, T + 2)`` log-probabilities that the boundary is at each offset, or beyond either end.

        An offset is likely if its own profile looks like the boundary, those before it like the inside, and those after
        it like the outside.

        Args:
            scale: Which modes to use.
            intensities: ``(..., N, 5, L, C)`` along the rays, relative to the organ's own.
            index: ``(N,)`` the reference vertex of each.
        """
        profiles = cut_profiles(intensities, self.sampling.config.rays)
        boundary, inside, outside = self.scales[scale](profiles, self.harmonics[index]).unbind(-1)
        odds = F.pad((inside - outside) * _REGION_WEIGHT, (1, 1))
        scores = F.pad(boundary, (1, 1), value=_BEYOND_SCORE) + odds.cumsum(-1) - odds / 2
        return scores.log_softmax(-1).clamp_min(-30)


def _profiles(example: Example, scale: int, step: float, config: RayConfig) -> Tensor:
    """``(M, D)`` on the label's own mesh."""
    mesh = example.mesh
    organ = example.organ[nearest(mesh.vertices, example.surface.vertices), None, None]
    rays = example.levels[scale].sample(cast_rays(mesh.vertices, mesh.normals(), step, 0, config))
    return cut_profiles(rays - organ, config)[:, 0]
