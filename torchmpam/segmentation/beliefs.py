"""What the context network believes of the places in an anatomy: roughly of all, and then closely of each structure."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.pyramid import Pyramid
from torchmpam.geometry.resampling import blurred, resample_parallel
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import Volume
from torchmpam.priors import Arrangement, ContextModel
from torchmpam.priors.appearance.region import RegionConfig
from torchmpam.segmentation.counting import pooled

_MARGIN = 0.7  # In radii: how far a surface may get from where it begins.
_UNEXPECTED = 0.003  # The prior far from a structure's expected place, as a share of that at its heart.
_AT_THE_EDGE = 0.4  # That share on its expected boundary, where the prior leaves the odds as they are.


@dataclass(frozen=True)
class Beliefs:
    """The context network's, of one scan."""

    context: ContextModel
    pyramid: Pyramid
    warp: Tensor
    """``(3, 3)`` the patient's orientation and size."""
    config: RegionConfig
    logits: Volume
    """``(S, X, Y, Z)`` on a coarse grid."""
    prior: Volume | None = None
    """What the arrangement adds to those."""
    rows: Tensor | None = None
    """The arrangement's, if it has any. Within a row, the prior alone names the structures."""
    counts: Tensor | None = None
    """``(S,)`` how surely each was counted, if they were sought."""
    is_twin: bool = False
    """Whether all that was found is the anatomy's mirror image."""

    @classmethod
    def around(
        cls, context: ContextModel, pyramid: Pyramid, warp: Tensor, points: Tensor, radius: float, config: RegionConfig
    ) -> Beliefs:
        """A first look at an anatomy of some radius, where its ``(..., 3)`` points are expected."""
        box, structures = pyramid.grids[0].around(points, _MARGIN * radius), context.structures
        budget, spacing = config.first_points * structures**0.5, float(box.spacing.min())
        while (grid := pyramid.lattice(points, _MARGIN * radius, spacing)).data.numel() > budget:
            spacing *= 1.1
        logits = context.survey_voxels(pyramid, grid.points(), warp).inside
        return cls(context, pyramid, warp, config, grid.with_data(logits.movedim(-1, 0).contiguous()))

    def probabilities(self, rows: Tensor, naming: float) -> Volume:
        """``(S, X, Y, Z)`` of each structure, or else, less the share ``naming``, of another in its row."""
        own = _log_probabilities(self.logits.data.movedim(0, -1)).exp()
        return self.logits.with_data((own @ rows.to(own.dtype)).lerp(own, naming).movedim(-1, 0))

    def expecting(self, arrangement: Arrangement, maps: Tensor) -> Beliefs:
        """The beliefs once the bodies are expected where their ``(B, 4, 4)`` maps put them."""
        grid, points = self.logits, transform_points(maps.detach(), arrangement.points[:, 0])
        voxels = transform_points(grid.affine.inverse().to(points), points).round().long()
        voxels = voxels.clamp_min(0).minimum(voxels.new_tensor(grid.shape) - 1)
        weights = arrangement.volumes[:, :1] * grid.contains(points)
        counts = torch.zeros_like(grid.data).index_put((arrangement.owners[:, None], *voxels.unbind(-1)), weights, True)
        widths = (self.config.guidance_width * arrangement.sizes).clamp_min(0.7 * float(grid.spacing.min()))
        expected = blurred(grid.with_data(counts), widths).data
        shares = expected / expected.amax((1, 2, 3), keepdim=True).clamp_min(1e-9)
        prior = self.config.guidance * ((shares + _UNEXPECTED) / _AT_THE_EDGE).log()
        if not arrangement.in_row.any():
            return replace(self, prior=grid.with_data(prior))
        names = 2 * (shares + _UNEXPECTED).log().movedim(0, -1)
        names = (names - pooled(names, arrangement.rows)).movedim(-1, 0)
        return replace(self, prior=grid.with_data(prior + names), rows=arrangement.rows)

    def odds(self, index: int, surface: Surface, cell: float) -> Volume:
        """A structure's log odds around its surface, ``cell`` mm apart. The network is asked again where it doubted."""
        assert self.prior is not None
        grid = self.pyramid.lattice(surface.vertices, _MARGIN * float(surface.radius().detach()), cell)
        coarse = self.logits.around(grid.corners, 0.0)
        logits, prior = (each.data.movedim(0, -1) for each in (coarse, self.prior.around(grid.corners, 0.0)))
        odds = resample_parallel(coarse.with_data(self._log_odds(logits, prior, index)), grid).data
        sureness = odds.detach().abs()
        least = sureness.flatten().topk(min(self.config.points, odds.numel()), largest=False, sorted=False).values
        bound = least.max().clamp_max(self.config.settled)
        doubtful = (sureness <= bound.maximum(sureness.min())).nonzero()[: self.config.points]
        points = transform_points(grid.affine.to(odds), doubtful.to(odds))
        logits = self.context.survey_voxels(self.pyramid, points, self.warp).inside
        odds = odds.index_put(doubtful.unbind(1), self._log_odds(logits, self.prior.sample(points), index))
        odds = odds.clamp(-2 * self.config.surest, 2 * self.config.surest)
        return blurred(grid.with_data(odds), 0.5 * cell)

    def _log_odds(self, logits: Tensor, prior: Tensor, index: int) -> Tensor:
        """Of one of ``(..., S)`` structures, against all others and the background, whose logit is 0."""
        logits = prior + (logits if self.rows is None else pooled(logits, self.rows))
        others = logits.masked_fill(torch.arange(logits.shape[-1], device=logits.device) == index, 0)
        peak = others.detach().amax(-1)
        return logits[..., index] - peak - (others - peak[..., None]).clamp_min(-30).exp().sum(-1).log()


def _log_probabilities(logits: Tensor) -> Tensor:
    return F.pad(logits, (1, 0)).log_softmax(-1)[..., 1:].clamp_min(-30)
