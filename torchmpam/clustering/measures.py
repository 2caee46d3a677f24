"""How unlike a mode a profile is (Chung and Delingette, equations 1 to 3)."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.clustering.mixture import Gaussians

Measure = Literal["mahalanobis", "diagonal", "absolute", "linear"]


def metric_of(modes: Gaussians, measure: Measure, variance_kept: float = 1.0) -> Tensor:
    """What :func:`dissimilarities` needs of the covariances.

    For the Mahalanobis distance, that is ``(K, R, D)`` whitening along the leading axes that hold ``variance_kept`` of
    each mode's variance (the paper's R). For the others it is ``(K, 1, D)`` inverse variances.
    """
    if measure != "mahalanobis":
        return 1 / modes.covariances.diagonal(dim1=-2, dim2=-1)[..., None, :]
    variances, axes = torch.linalg.eigh(modes.covariances)
    dropped = variances.cumsum(-1) <= (1 - variance_kept) * variances.sum(-1, keepdim=True)
    whitening = (axes * (variances.rsqrt() * ~dropped)[..., None, :]).mT
    return whitening[..., int(dropped.sum(-1).min()) :, :].contiguous()


def dissimilarities(profiles: Tensor, means: Tensor, metric: Tensor, measure: Measure) -> Tensor:
    """``(..., T, K)`` between ``(..., T, D)`` profiles and ``(..., K, D)`` means with their :func:`metric_of`.

    The measures are the squared Mahalanobis distance, with the whole covariance or its diagonal; the sum of absolute
    differences; and one minus the linear criterion, which is the squared correlation coefficient.
    """
    if measure == "absolute":
        return torch.cdist(profiles, means, p=1)
    if measure == "linear":
        first, second = (F.normalize(each - each.mean(-1, keepdim=True), dim=-1) for each in (profiles, means))
        return 1 - (first @ second.mT).square()
    if measure == "diagonal":
        precisions = metric[..., 0, :]
        quadratic = (
            torch.cat([profiles.square(), profiles], -1) @ torch.cat([precisions, -2 * precisions * means], -1).mT
        )
        return quadratic + (precisions * means.square()).sum(-1)[..., None, :]
    rows = metric.transpose(-2, -3)
    whitened = (profiles @ rows.flatten(-3, -2).mT).unflatten(-1, rows.shape[-3:-1])
    return (whitened - (rows * means[..., None, :, :]).sum(-1)[..., None, :, :]).square().sum(-2)
