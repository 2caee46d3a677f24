"""Made-up CT scans of a made-up anatomy, for the demo and the tests."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmpam.geometry.transforms import homogeneous, rotation_matrix
from torchmpam.geometry.volume import Volume
from torchmpam.io import write_volume

STRUCTURES = {"organ": 1, "neighbour": 2, "twin": 4}

_FIELD_OF_VIEW, _SPACING = (260.0, 200.0, 190.0), (2.0, 2.0, 3.0)


def synthetic_case(seed: int, spacing: tuple[float, float, float] = _SPACING) -> tuple[Volume, Volume]:
    """A scan in HU, and the mask of its organ alone."""
    image, labels = synthetic_anatomy(seed, spacing)
    return image, labels.with_data(labels.data == STRUCTURES["organ"])


def synthetic_anatomy(
    seed: int, spacing: tuple[float, float, float] = _SPACING, lacking: str = ""
) -> tuple[Volume, Volume]:
    """A scan in HU, and the label map of its :data:`STRUCTURES`, but for one that it may be ``lacking``.

    The organ is a dented ellipsoid of varied size, pose, shape and enhancement, with lesions. It touches a neighbour of
    nearly its own intensity, and has a twin, which looks like it, on the other side of the spine.
    """
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).clamp(-2, 2)

    size, steps = torch.tensor(_FIELD_OF_VIEW), torch.tensor(spacing)
    shape = (size / steps).long().tolist()
    points = Volume(torch.zeros(shape), homogeneous(steps.diag(), -size / 2)).points()
    points = 3.5 * F.interpolate(normal(1, 3, 7, 6, 6), shape, mode="trilinear")[0] + points.movedim(-1, 0)

    def ellipsoid(centre: Tensor | tuple[float, ...], radii: tuple[float, ...], vary: float = 0.0) -> Tensor:
        """Each voxel's share inside it."""
        to_ball = rotation_matrix(1.5 * vary * normal(3)) / (torch.tensor(radii) * (vary * normal(3)).exp())
        local = torch.addmm(-(torch.as_tensor(centre).float() @ to_ball)[:, None], to_ball.mT, points.flatten(1))
        depth = (1 - local.square_().sum(0).sqrt_()).mul_(min(radii) / 0.7)
        return depth.clamp_(-20, 20).sigmoid_().view(shape)

    centre, enhancement = torch.tensor([52.0, 0.0, 0.0]) + 7 * normal(3), 110 + 20 * normal()
    organ = ellipsoid(centre, (34, 38, 52), 0.1) * (
        1 - ellipsoid(centre + torch.tensor([-36, 8, 0]), (18, 16, 22), 0.1)
    )
    layers: list[tuple[Tensor, Tensor | float]] = [
        (ellipsoid((0, 0, 0), (124, 92, 900)), 45.0),
        (ellipsoid((0, 0, 0), (112, 80, 900)), -90.0),
        (ellipsoid((0, -52, 0), (17, 17, 900)), 400 + 200 * (points[2] / 4).sin()),
        (ellipsoid(centre + torch.tensor([-12, 22, 52]), (34, 30, 28), 0.1), enhancement - 30),
        (ellipsoid(torch.tensor([-62, -8, 15]) + 6 * normal(3), (26, 30, 38), 0.1), enhancement + 10),
        (ellipsoid(torch.tensor([-15, 45, -35]) + 6 * normal(3), (40, 14, 16), 0.2), 20.0),
        (organ, enhancement),
        *((organ * ellipsoid(centre + 15 * normal(3), (8, 8, 8), 0.2), 35.0) for _ in range(3)),
    ]
    voxels, labels = torch.full(shape, -1000.0), torch.zeros(shape, dtype=torch.uint8)
    names = {3: "neighbour", 4: "twin", 6: "organ"}
    for index, (share, intensity) in enumerate(layers):
        if names.get(index) != lacking:
            voxels += share * (intensity - voxels)
            if index <= max(names):  # The lesions are part of the organ.
                labels.masked_fill_(share > 0.5, STRUCTURES.get(names.get(index, ""), 0))
    voxels += (15 + 3 * normal()) * normal(*shape)
    affine = homogeneous(steps.diag(), 100 * normal(3))
    return Volume(voxels.round().short(), affine), Volume(labels, affine)


def write_synthetic_dataset(folder: Path, training: int, test: int, whole: bool = False) -> None:
    """Of the organ or the ``whole`` anatomy, in nnU-Net's layout, with the test cases' labels in ``labelsTs``."""
    for seed in range(training + test):
        part, (image, labels) = (
            "Tr" if seed < training else "Ts",
            (synthetic_anatomy if whole else synthetic_case)(seed),
        )
        write_volume(image, folder / f"images{part}" / f"case{seed + 1}_0000.nii.gz")
        write_volume(labels, folder / f"labels{part}" / f"case{seed + 1}.nii.gz")
    names = {"background": 0} | (STRUCTURES if whole else {"organ": 1})
    description = {"channel_names": {"0": "CT"}, "labels": names, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(description | {"numTraining": training}, indent=2))
