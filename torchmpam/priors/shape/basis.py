"""The shape model as a linear map from standard normal coefficients to displacements."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class ShapeBasis:
    """The displacement that each whitened coefficient causes."""

    modes: Tensor
    """``(P, V, 3)`` learned modes, times their spreads."""
    fields: Tensor
    """``(V, S)`` scalar fields, each of which moves the vertices along each of the three axes."""

    def displacements(self, coefficients: Tensor) -> Tensor:
        """``(..., V, 3)``, from ``(..., P + 3S)`` coefficients or fewer."""
        sizes = len(self.modes), 3 * self.fields.shape[1]
        learned, smooth = F.pad(coefficients, (0, sum(sizes) - coefficients.shape[-1])).split(sizes, -1)
        moves = F.linear(smooth.unflatten(-1, (-1, 3)).mT.contiguous(), self.fields).mT
        return (learned @ self.modes.flatten(1)).unflatten(-1, (-1, 3)) + moves

    def transposed(self, displacements: Tensor) -> Tensor:
        """The adjoint of :meth:`displacements`."""
        learned = displacements.flatten(-2) @ self.modes.flatten(1).mT
        return torch.cat([learned, (self.fields.mT @ displacements).flatten(-2)], -1)

    def gram(self) -> Tensor:
        """``(P + 3S, P + 3S)`` inner products of the displacements."""
        learned, across = self.modes.flatten(1), (self.fields.mT @ self.modes).flatten(1)
        smooth = torch.kron(self.fields.mT @ self.fields, torch.eye(3, dtype=learned.dtype, device=learned.device))
        return torch.cat([torch.cat([learned @ learned.mT, across], 1), torch.cat([across.mT, smooth], 1)])

    def along(self, directions: Tensor, vertices: Tensor | None = None) -> Tensor:
        """``(..., N, P + 3S)`` how far each coefficient moves ``(N,)`` vertices along ``(..., N, 3)`` directions.

        The vertices are the first N by default.
        """
        index = slice(directions.shape[-2]) if vertices is None else vertices
        learned = (self.modes[:, index] * directions[..., None, :, :]).sum(-1).mT
        return torch.cat([learned, (self.fields[index, :, None] * directions[..., None, :]).flatten(-2)], -1)


def precision_factor(information: Tensor) -> Tensor:
    """The Cholesky factor of the coefficients' precision: the prior's identity plus ``(..., P, P)`` from the data."""
    # The translations are so stiff that rounding would otherwise make the matrix indefinite.
    ridge = 1 + 800 * torch.finfo(information.dtype).eps * information.diagonal(dim1=-2, dim2=-1)
    return torch.linalg.cholesky_ex(information + ridge.diag_embed()).L


def standard_normal(rows: int, columns: int, generator: torch.Generator | None, like: Tensor) -> Tensor:
    """Drawn on the generator's device, or else the CPU, so that a seed gives the same for a model on any."""
    return torch.randn(rows, columns, generator=generator, device=generator.device if generator else "cpu").to(like)
