"""Generalisation on the 55 kidney shapes: our correspondences beside pycpd's, each followed by the same PCA.

    python benchmarks/shape_models.py

Both start from the same mean shape, in the same similarity pose, with the same number of points. The error is between
surfaces, the reconstruction of a left-out shape and that shape's own mesh, so it favours neither's correspondences.
"""

import argparse
import time

import pycpd
import torch
from common import SHARED, print_table

from torchmpam import ShapeModel, Surface
from torchmpam.geometry import mask_to_surface, remesh
from torchmpam.geometry.distances import surface_distance
from torchmpam.geometry.transforms import fit_transform, transform_points
from torchmpam.io import read_mask
from torchmpam.priors.shape.quality import reconstructions
from torchmpam.registration.reference import align_surface

POINTS, MODES = 600, (1, 5, 10, 20, 30, 50)
# pycpd's α and β: its defaults, and then ones that suit shapes of unit radius.
PEER_SETTINGS = ((2.0, 2.0), (2.0, 1.0), (2.0, 0.5))


def generalisation(registered: Surface, truths: list[Surface]) -> list[str]:
    mean = registered.vertices[0]
    for _ in range(3):
        poses = fit_transform(mean - mean.mean(0), registered.vertices)
        aligned = transform_points(poses.inverse(), registered.vertices)
        mean = aligned.mean(0)
    errors = []
    for index, (pose, truth) in enumerate(zip(poses, truths, strict=True)):
        shapes = transform_points(pose, reconstructions(aligned, index, MODES[-1]))
        errors.append([surface_distance(registered.with_vertices(shapes[modes - 1]), truth) for modes in MODES])
    return [f"{error:.2f}" for error in torch.tensor(errors).mean(0)]


def by_pycpd(template: Surface, target: Surface, alpha: float, beta: float) -> torch.Tensor:
    centre, radius = target.vertices.mean(0), target.radius()
    fixed, moving = (((each.vertices - centre) / radius).double().numpy() for each in (target, template))
    registration = pycpd.DeformableRegistration(X=fixed, Y=moving, alpha=alpha, beta=beta, tolerance=1e-6)
    return torch.from_numpy(registration.register()[0]).float() * radius + centre


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    paths = sorted((SHARED / "data/kidney-shapes").glob("*.nii.gz"))
    truths = [mask_to_surface(read_mask(path), 2000) for path in paths]
    truths = [each.mirrored() if "_R" in path.name else each for path, each in zip(paths, truths, strict=True)]
    targets, began = [remesh(truth, POINTS) for truth in truths], time.perf_counter()
    model, registered = ShapeModel.from_surfaces(targets)
    rows = [["torchmpam", f"{time.perf_counter() - began:.0f} s", *generalisation(registered, truths)]]
    starts = [align_surface(model.reference, target) for target in targets]
    for alpha, beta in PEER_SETTINGS:
        began = time.perf_counter()
        points = torch.stack([by_pycpd(*pair, alpha, beta) for pair in zip(starts, targets, strict=True)])
        seconds = f"{time.perf_counter() - began:.0f} s"
        rows.append(
            [f"pycpd, α {alpha:g}, β {beta:g}", seconds, *generalisation(registered.with_vertices(points), truths)]
        )
    print_table(["Correspondences", "Time", *(f"{modes} modes (mm)" for modes in MODES)], rows)
