"""A training case, reduced to what tuning needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchmpam.geometry.resampling import downsample
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import fit_transform
from torchmpam.geometry.volume import Volume
from torchmpam.io.labels import Label
from torchmpam.priors import ContextModel, Scan
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.priors.appearance.rays import organ_intensity


@dataclass(frozen=True)
class TuningCase:
    """Its size follows from the organ's, and not from the scan's number of voxels."""

    boundary_levels: list[Volume]
    """The appearance prior's pyramid around the organ, coarsest first."""
    context_levels: list[Volume]
    """The context model's pyramid of the whole scan, finest first."""
    mask: Volume
    """The label around the organ, as floats. Beyond the scan it repeats, so that a cut face is not a boundary."""
    ignored: Volume | None
    """Likewise what was not drawn, if anything. There the mask is a guess, and teaches nothing."""
    apart: Volume
    """Coarse; 0 in and on the organ, and 1 from a little way outside it."""
    surface: Surface
    """The reference, registered to the label."""
    normals: Tensor
    """``(V, 3)`` its normals."""
    organ: Tensor
    """``(V, C)`` the organ's own intensity at each vertex."""
    to_reference: Tensor
    """``(4, 4)`` from the scan to the reference's frame, in organ radii."""
    from_unit_cube: Tensor
    """``(4, 4)`` from [0, 1]³ to the whole scan."""

    @classmethod
    def prepare(
        cls, scan: Scan, label: Label, surface: Surface, reference: Surface, sampling: Sampling, context: ContextModel
    ) -> TuningCase:
        levels, context_levels = sampling.pyramid(scan, surface), scan.pyramid(context.spacings)
        extent = torch.tensor([*(size - 1 for size in context_levels[0].shape), 1])
        mask, margin = label.mask, float(surface.radius()) / 5 + float(label.mask.spacing.max())

        def near(volume: Volume) -> Volume:
            return downsample(volume.around(surface.vertices, margin), 0.7 * sampling.steps[-1])

        blurred = downsample(mask.around(surface.vertices, float(surface.radius()) / 2), 0.15 * float(surface.radius()))
        return cls(
            boundary_levels=levels,
            context_levels=context_levels,
            mask=near(mask),
            ignored=label.ignored and near(label.ignored),
            apart=blurred.with_data((1 - 3 * blurred.data).clamp_min(0)),
            surface=surface,
            normals=surface.normals(),
            organ=organ_intensity(levels[0], surface, sampling.normalisation.by_scan),
            to_reference=fit_transform(reference.vertices / reference.radius(), surface.vertices, "affine").inverse(),
            from_unit_cube=(context_levels[0].affine * extent).to(surface.vertices),
        )

    @property
    def radius(self) -> Tensor:
        """The organ's, in mm."""
        return 1 / self.to_reference[:3, :3].norm(dim=0).mean()

    def known(self, points: Tensor) -> Tensor:
        """``(...,)`` from 0 to 1: how far the label at ``(..., 3)`` points was drawn."""
        return torch.ones_like(points[..., 0]) if self.ignored is None else 1 - self.ignored.sample(points)

    @property
    def fingerprint(self) -> float:
        """A number that differs for other features or a clearly different label."""
        return float(self.mask.data.sum() * self.boundary_levels[0].data.square().mean())

    def to(self, device: torch.device | str) -> TuningCase:
        def moved(part: list[Volume] | Volume | Surface | Tensor | None) -> object:
            if part is None:
                return None
            return [level.to(device) for level in part] if isinstance(part, list) else part.to(device)

        return TuningCase(*map(moved, vars(self).values()))  # type: ignore[arg-type]
