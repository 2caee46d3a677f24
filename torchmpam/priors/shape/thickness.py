"""A term that keeps the two sides of a thin part, or of a narrow cleft, from passing through each other."""

from dataclasses import dataclass

from torch import Tensor, cat

from torchmpam.geometry.pairwise import nearest
from torchmpam.geometry.surface import Surface
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.priors.contact import ContactConfig
from torchmpam.priors.terms import LocalEnergy, Search

_ALIGNED = 0.85  # The least cosine between a normal and the line to the opposite vertex.


def opposite_vertices(reference: Surface) -> tuple[Tensor, Tensor]:
    """``(V,)`` the nearest vertex that faces the other way, and how many mm behind each vertex that lies.

    The distance is 0 where the two are not truly across from each other.
    """
    vertices, normals = reference.vertices.detach(), reference.normals().detach()
    facing = normals * reference.radius().detach()
    opposite = nearest(cat([vertices, facing], 1), cat([vertices, -facing], 1))
    across = vertices - vertices[opposite]
    depths = (across * normals).sum(1)
    return opposite, depths * (depths.abs() > _ALIGNED * across.norm(dim=1))


@dataclass(frozen=True)
class Thickness:
    """A surface's contact with itself: springs that act once opposite vertices are too close.

    Args:
        opposite: ``(V,)`` as from :func:`opposite_vertices`.
        usual: ``(V,)`` likewise.
        sampling: The appearance prior's, whose steps and weight set the springs' scale.
        config: The settings.
    """

    opposite: Tensor
    usual: Tensor
    sampling: Sampling
    config: ContactConfig

    def __call__(self, surface: Surface, search: Search) -> LocalEnergy:
        count, usual = search.vertices, self.usual[: search.vertices]
        normals = surface.normals()[..., :count, :] * usual.sign()[:, None]
        least = (usual.abs() / 2).clamp_max(self.config.thinnest * self.sampling.steps[-1])
        spring = self.config.firmness * self.sampling.spring(search) * (search.width is not None)

        def strains(moved: Surface) -> Tensor:
            across = moved.vertices[..., :count, :] - moved.vertices.index_select(-2, self.opposite[:count])
            return (least - (across * normals).sum(-1)).relu()

        stiffness = 4 * spring * (strains(surface) > 0)
        return LocalEnergy(lambda moved: spring / 2 * strains(moved).square().sum(-1), stiffness)
