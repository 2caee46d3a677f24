"""The settings of the appearance priors."""

from dataclasses import dataclass, field

from torchmpam.clustering.measures import Measure
from torchmpam.errors import InputError
from torchmpam.priors.appearance.rays import RayConfig
from torchmpam.settings import Settings


@dataclass(frozen=True)
class AppearanceConfig(Settings):
    """The appearance prior.

    Args:
        kind: ``tuned`` is the MPAM merged and tuned by gradient. The others are as published: Chung and Delingette's
            ``mpam`` and their PCA baseline ``pcap``, and Hufnagel's ``edges`` with a grey-value prior.
        scales: How many scales it has, in geometric steps from the coarsest to the finest.
        coarsest_step: The distance between samples at the coarsest scale, in organ radii.
        finest_step: That at the finest scale; never much less than a voxel.
        step_mm: One scale with this distance in mm, in place of those.
        weight: How many independent measurements a whole surface is worth against the shape prior.
        rays: The layout of a profile.
        modes: For ``tuned``, the cap that the clusters of all cases are merged down to.
        rank: For ``tuned``, the rank of each mode's precision beyond its diagonal.
        harmonics: For ``tuned``, how many smooth functions on the surface describe each mode's weight.
        measure: For ``mpam`` and ``pcap``, how a profile is compared with a mode.
        variance_kept: For those, the share of a mode's variance that the Mahalanobis distance uses.
    """

    kind: str = "tuned"
    scales: int = 3
    coarsest_step: float = 0.08
    finest_step: float = 0.02
    step_mm: float | None = None
    weight: float = 1000.0
    rays: RayConfig = field(default_factory=RayConfig)
    modes: int = 48
    rank: int = 3
    harmonics: int = 36
    measure: Measure = "diagonal"
    variance_kept: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind in ("mpam", "pcap", "edges") and self.scales > 1 and not self.step_mm:
            raise InputError(f"the {self.kind} prior has one scale; set appearance.step_mm, or appearance.scales to 1")

    def steps(self, radius: float, voxel: float) -> tuple[float, ...]:
        """The mm between samples at each scale, coarsest first, for an organ's radius and a scan's finest spacing."""
        if self.step_mm:
            return (self.step_mm,)
        finest = max(self.finest_step * radius, 0.6 * voxel)
        coarsest = max(self.coarsest_step * radius, 2 * finest)
        return tuple(finest * (coarsest / finest) ** (n / max(1, self.scales - 1)) for n in range(self.scales))[::-1]
