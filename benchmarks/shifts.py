"""Changes to a labelled CT scan: those that an atlas should cope with, and those that it should own up to."""

from collections.abc import Callable

import torch

from torchmpam import Volume
from torchmpam.geometry.resampling import downsample, gaussian_matrix, resample_mask
from torchmpam.geometry.transforms import homogeneous, rotation_matrix

Pair = tuple[Volume, Volume]
Shift = Callable[[Volume, Volume], Pair]


def moved(linear: torch.Tensor) -> Shift:
    matrix = homogeneous(linear.double(), torch.tensor([300.0, -800.0, 50.0]).double())
    return lambda scan, mask: (Volume(scan.data, matrix @ scan.affine), Volume(mask.data, matrix @ mask.affine))


def turned(*degrees: float) -> Shift:
    return moved(rotation_matrix(torch.tensor(degrees).float().deg2rad()))


def remapped(function: Callable[[torch.Tensor], torch.Tensor]) -> Shift:
    return lambda scan, mask: (scan.with_data(function(scan.data)), mask)


def noisy(deviation: float) -> Shift:
    return remapped(lambda hu: hu + deviation * torch.randn(hu.shape, generator=torch.Generator().manual_seed(0)))


def slices_of(mask: Volume) -> tuple[int, int]:
    used = mask.data.any(0).any(0).nonzero()
    return int(used[0]), int(used[-1]) + 1


def between(start: Callable[[int, int], float], stop: Callable[[int, int], float]) -> Shift:
    """Keep the slices between two functions of the organ's first and last."""

    def shift(scan: Volume, mask: Volume) -> Pair:
        low, high = max(0, int(start(*slices_of(mask)))), max(2, int(stop(*slices_of(mask))))
        return scan.crop((0, 0, low), (*scan.shape[:2], high)), mask.crop((0, 0, low), (*scan.shape[:2], high))

    return shift


def thick_slices(millimetres: float) -> Shift:
    def shift(scan: Volume, mask: Volume) -> Pair:
        step = millimetres / float(scan.spacing[2])
        weights = gaussian_matrix(torch.arange(0, scan.shape[2], step), scan.shape[2], (step**2 - 1) ** 0.5 / 2.5)
        affine = scan.affine @ torch.tensor([1, 1, step, 1]).double().diag()
        thick = Volume(scan.data @ (weights / weights.sum(1, keepdim=True)).mT, affine)
        return thick, resample_mask(mask, thick)

    return shift


def full_range(scan: Volume, mask: Volume) -> Pair:
    """512 x 512, with air and bone put back where clipping took them, and the axes stored in another order."""
    hu = torch.where(scan.data < -124, -1000, torch.where(scan.data > 274, 900, scan.data))
    halves = homogeneous(torch.tensor([0.5, 0.5, 1]).diag(), torch.tensor([-0.25, -0.25, 0])).double()
    scan, mask = (
        Volume(
            data.repeat_interleave(2, 0).repeat_interleave(2, 1).permute(2, 0, 1),
            (scan.affine @ halves)[:, [2, 0, 1, 3]],
        )
        for data in (hu, mask.data)
    )
    return scan, mask


def whole_body(scan: Volume, mask: Volume) -> Pair:
    """The slices below and above the organ, mirrored again and again to about three times the length."""
    (low, high), count = slices_of(mask), scan.shape[2]

    def zigzag(length: int) -> torch.Tensor:
        return (length - 1 - (torch.arange(count) % (2 * length - 1) - length + 1).abs()).clamp_min(0)

    order = torch.cat([zigzag(max(low, 1)).flip(0), torch.arange(count), count - 1 - zigzag(max(count - high, 1))])
    added = (torch.arange(3 * count) // count) != 1
    return scan.with_data(scan.data[..., order]), mask.with_data(mask.data[..., order] & ~added)


def blotted(share: float) -> Shift:
    """The slices through the top share of the organ are lost to an even grey."""

    def shift(scan: Volume, mask: Volume) -> Pair:
        (low, high), data = slices_of(mask), scan.data.clone()
        data[..., round(high - share * (high - low)) : high + 3] = 40
        return scan.with_data(data), mask

    return shift


def repainted(offset: tuple[float, float, float], hu: float | None = None) -> Shift:
    """A ball as large as the organ, ``offset`` radii from its centre, gets one value: by default the organ's own."""

    def shift(scan: Volume, mask: Volume) -> Pair:
        points, radius = scan.points(), (750 * mask.millilitres() / torch.pi) ** (1 / 3)
        ball = (points - points[mask.data].mean(0) - radius * torch.tensor(offset)).norm(dim=-1) < radius
        value = scan.data[mask.data].median() if hu is None else hu
        return scan.with_data(scan.data.masked_fill(ball, value)), mask

    return shift


def blurred(millimetres: float) -> Shift:
    return lambda scan, mask: (scan.with_data(downsample(scan, millimetres).sample(scan.points())), mask)


def absent(shift: Shift) -> Shift:
    def without(scan: Volume, mask: Volume) -> Pair:
        scan, mask = shift(scan, mask)
        return scan, mask.with_data(torch.zeros_like(mask.data))

    return without


def other_side(scan: Volume, mask: Volume) -> Pair:
    """The wider of the two parts of the scan beside the organ."""
    used = mask.data.any(1).any(1).nonzero()
    low, high = (0, int(used[0])) if used[0] > scan.shape[0] - used[-1] else (int(used[-1]) + 1, scan.shape[0])
    return scan.crop((low, 0, 0), (high, *scan.shape[1:])), mask.crop((low, 0, 0), (high, *scan.shape[1:]))


ORDINARY: dict[str, Shift] = {
    "unchanged": lambda scan, mask: (scan, mask),
    "tilted 20° sideways": turned(0, 20, 0),
    "tilted 20° forwards": turned(20, 0, 0),
    "patient 25 % wider": moved(torch.tensor([1.25, 1.25, 1.1]).diag()),
    "contrast cut to 30 %": remapped(lambda hu: torch.where((hu > 40) & (hu < 274), 40 + 0.3 * (hu - 40), hu)),
    "512 x 512, full range": full_range,
    "8 mm slices": thick_slices(8),
    "the organ's slices alone": between(lambda low, high: low - 2, lambda low, high: high + 2),
    "three times as long": whole_body,
    "lower third cut off": between(lambda low, high: low + (high - low) / 3, lambda low, high: 10**6),
}

DEGRADED: dict[str, Shift] = {
    "noise of 100 HU": noisy(100),
    "noise of 300 HU": noisy(300),
    "blurred to 12 mm": blurred(12),
    "blurred to 25 mm": blurred(25),
    "turned 50°": turned(0, 0, 50),
    "turned 90°": turned(90, 0, 0),
    "top 25 % blotted": blotted(0.25),
    "top 35 % blotted": blotted(0.35),
    "top 50 % blotted": blotted(0.5),
    "a part turned to fat": repainted((0, -0.6, -0.6), -100),
    "a lump joined on": repainted((0, 1, -1)),
}

WITHOUT: dict[str, Shift] = {
    "below the organ": between(lambda low, high: 0, lambda low, high: low - 1),
    "beside the organ": other_side,
    "MR-like values": absent(remapped(lambda hu: (275 - hu) * (hu > -124) * 2)),
}
