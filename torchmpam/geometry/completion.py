"""Filling in a label where it was not drawn."""

import numpy as np
import torch

from torchmpam.geometry.volume import Volume


def completed(mask: Volume, ignored: Volume) -> Volume:
    """A boolean mask, with the ignored voxels that lie within its convex hull and are nearer to it than to background.

    That joins drawn slices into a solid, and invents nothing beyond the last of them.
    """
    from scipy import ndimage, spatial

    if not mask.data.any():
        return mask
    whole = mask.with_data(mask.data.cpu().clone())
    corners, margin = whole.trimmed().corners, 2 * float(mask.spacing.max())
    organ, unknown = (each.around(corners, margin).data.numpy() for each in (whole, ignored.to("cpu")))
    if unknown.any():
        to_organ, to_background = (
            ndimage.distance_transform_edt(each, mask.spacing) for each in (~organ, organ | unknown)
        )
        # Midway between a drawn slice with the organ and one without, the neighbours decide.
        lead = to_background - to_organ
        candidates = np.argwhere(unknown & (lead + 1e-3 * ndimage.uniform_filter(lead, 3) > 0))
        border = np.argwhere(organ & ~ndimage.binary_erosion(organ))
        # As voxels and not points, so that one slice has a hull too.
        hull = spatial.ConvexHull((border[:, None] + 0.49 * np.vstack([np.eye(3), -np.eye(3)])).reshape(-1, 3))
        for part in np.array_split(candidates, 1 + len(candidates) // 4096):
            inside = (part @ hull.equations[:, :3].T + hull.equations[:, 3] <= 0).all(1)
            organ[*part[inside].T] = True
    return whole.to(mask.data.device, torch.bool)
