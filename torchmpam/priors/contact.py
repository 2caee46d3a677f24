"""The contact term: surfaces do not overlap, and those that touch in the training labels share one boundary."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchmpam.geometry.surface import Surface
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.priors.terms import LocalEnergy, Search
from torchmpam.settings import Settings

_FACING = -0.5  # The most that the cosine of two normals is, where two surfaces meet.


@dataclass(frozen=True)
class ContactConfig(Settings):
    """The contact term. Lengths are in a structure's radii.

    Args:
        weight: Its springs' strength, against a sure boundary's pull at a width of one sample.
        depth: The deepest overlap that it sees.
        gap: The widest gap that it closes.
        least_region: A surface pushes no other until its Dice with the context network's belief has passed this.
        thinnest: A structure resists becoming thinner than so many of its finest samples, or half its usual,
        firmness: with springs of this strength.
    """

    weight: float = 0.3
    depth: float = 0.4
    gap: float = 0.08
    least_region: float = 0.3
    thinnest: float = 3.0
    firmness: float = 1.0

    may_be_zero = ("weight", "firmness")


@dataclass(frozen=True)
class Contact:
    """Springs from a surface's vertices to the planes halfway to its neighbours, as those lay when it was made.

    Args:
        anchors: ``(V, 3)`` a point of each vertex's plane.
        normals: ``(V, 3)`` the plane's normal, away from the neighbour; zero where there is none.
        is_tied: ``(V,)`` whether the spring also pulls.
        sampling: The appearance prior's, whose steps and weight set the springs' scale.
        weight: Their strength.
    """

    anchors: Tensor
    normals: Tensor
    is_tied: Tensor
    sampling: Sampling
    weight: float

    @classmethod
    def among(
        cls,
        surfaces: Sequence[Surface],
        touching: Tensor,
        samplings: Sequence[Sampling],
        config: ContactConfig,
        count: int | None = None,
    ) -> list[Contact]:
        """The term of each of S single surfaces, on its first ``count`` vertices. ``(S, S)`` pairs are touching."""
        from scipy.spatial import KDTree

        points = torch.cat([surface.vertices.detach() for surface in surfaces])
        normals = torch.cat([surface.normals().detach() for surface in surfaces])
        owners = torch.cat([torch.full((len(each.vertices),), index) for index, each in enumerate(surfaces)])
        on_cpu, contacts = points.cpu(), []
        for index, (surface, sampling) in enumerate(zip(surfaces, samplings, strict=True)):
            own, radius = (owners == index).nonzero()[:count, 0], float(surface.radius())
            low, high = on_cpu[own].aminmax(dim=0)
            in_reach = ((on_cpu > low - config.depth * radius) & (on_cpu < high + config.depth * radius)).all(1)
            others = (in_reach & (owners != index)).nonzero()[:, 0]
            tree = KDTree(on_cpu[others], balanced_tree=False, compact_nodes=False)
            found = torch.from_numpy(tree.query(on_cpu[own], distance_upper_bound=config.depth * radius)[1])
            # A vertex with no neighbour is paired with one of its own surface's.
            closest = torch.cat([others, own[:1]])[found]
            is_met = (found < len(others)).to(points.device) & ((normals[own] * normals[closest]).sum(-1) < _FACING)
            gaps = ((points[own] - points[closest]) * normals[closest]).sum(-1)
            is_tied = touching[index][owners[closest]] & (gaps < config.gap * radius)
            anchors = points[closest] + normals[closest] * (gaps / 2 * (is_tied | (gaps < 0)))[:, None]
            contacts.append(cls(anchors, normals[closest] * is_met[:, None], is_tied, sampling, config.weight))
        return contacts

    def __call__(self, surface: Surface, search: Search) -> LocalEnergy:
        count = search.vertices
        anchors, normals, is_tied = self.anchors[:count], self.normals[:count], self.is_tied[:count]
        spring = self.weight * self.sampling.spring(search)

        def strains(moved: Surface) -> Tensor:
            gaps = ((moved.vertices[..., :count, :] - anchors) * normals).sum(-1)
            return gaps.where(is_tied, gaps.clamp_max(0))

        return LocalEnergy(lambda moved: spring / 2 * strains(moved).square().sum(-1), spring * (strains(surface) != 0))
