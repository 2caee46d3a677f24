import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates
from support import oblique_grid, reordered
from torch.autograd import gradcheck
from torch.testing import assert_close

from torchmpam import InputError, Volume
from torchmpam.geometry import sample_profiles
from torchmpam.geometry.packing import Packed, PackedBatch
from torchmpam.geometry.resampling import downsample, resample_mask, resample_parallel
from torchmpam.geometry.transforms import transform_points


def noise(shape=(9, 8, 7), channels=()):
    return oblique_grid(shape).with_data(torch.randn(*channels, *shape, dtype=torch.float64))


@pytest.mark.parametrize("count", [1, 7, 200, 40_000])
def test_sampling_matches_scipy_inside_and_outside(device, count):
    volume, voxels = noise(), torch.rand(count, 3, dtype=torch.float64) * 12 - 2
    expected = map_coordinates(volume.data.numpy(), voxels.numpy().T, order=1, mode="nearest")
    sampled = volume.to(device).sample(transform_points(volume.affine, voxels).to(device))
    assert_close(sampled.cpu(), torch.from_numpy(expected))


@pytest.mark.parametrize("shape", [(9, 8, 7), (2, 2, 2), (9, 1, 7), (250, 250, 3)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 0.01)])
def test_many_points_are_interpolated_as_scipy_does_within_and_beyond_the_scan(shape, dtype, tolerance):
    volume = oblique_grid().with_data(torch.rand(2, *shape, dtype=dtype))
    voxels = (1.4 * torch.rand(5000, 3, dtype=torch.float64) - 0.2) * torch.tensor(shape)
    expected = np.stack([map_coordinates(each, voxels.numpy().T, order=1, mode="nearest") for each in volume.data], -1)
    points = transform_points(volume.affine, voxels).to(dtype)
    assert_close(volume.sample(points), torch.from_numpy(expected), atol=tolerance, rtol=0)
    assert volume.sample(points * torch.nan).shape == (5000, 2)


def test_sampling_many_points_is_differentiable_in_them():
    volume, points = noise((9, 8, 7), channels=(2,)), 6 * torch.randn(2500, 3, dtype=torch.float64)
    assert gradcheck(volume.sample, points.requires_grad_(), fast_mode=True)


def test_packed_volumes_on_several_grids_are_sampled_as_their_voxels_are(device):
    volumes = [oblique_grid().with_data(4 * torch.rand(2, *shape).mT - 2) for shape in ((9, 8, 7), (4, 1, 12))]
    packed, points = [Packed.of(each).to(device) for each in volumes], 5 * torch.randn(2, 6, 5, 3, device=device)
    for volume, kept, own, values in zip(volumes, packed, points, PackedBatch(packed).sample(points), strict=True):
        assert_close(kept.data.cpu(), volume.data, atol=0.008, rtol=0)
        assert_close(values, kept.with_data(kept.data).sample(own), atol=1e-4, rtol=0)
        assert_close(kept.sample(own), values)


def test_resampling_on_a_parallel_grid_is_sampling_at_its_points():
    volume = noise((9, 8, 7), channels=(2,))
    zoom = torch.tensor([[0.3, 0, 0, -2], [0, 2, 0, 1], [0, 0, 0.5, 0.2], [0, 0, 0, 1]], dtype=torch.float64)
    grid = Volume(volume.data.new_zeros(40, 5, 6), volume.affine @ zoom)
    assert_close(resample_parallel(volume, grid).data, volume.sample(grid.points()).movedim(-1, 0))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16])
def test_voxels_of_any_type_are_sampled_at_many_points_or_none(dtype):
    volume, points = oblique_grid().with_data(torch.randint(9, (60, 50, 40)).to(dtype)), 30 * torch.randn(9000, 3)
    assert_close(volume.sample(points)[:9], volume.to(torch.float32).sample(points[:9]), atol=1e-3, rtol=0)
    assert volume.sample(points[:0]).shape == volume.contains(points[:0]).shape == (0,)


def test_channels_are_sampled_alike():
    volume, points = noise(channels=(2,)), torch.randn(3, 4, 3, dtype=torch.float64)
    assert_close(volume.sample(points)[..., 1], volume.with_data(volume.data[1]).sample(points))


def test_profiles_of_a_ramp_rise_along_the_normal():
    grid = oblique_grid()
    profiles = sample_profiles(
        grid.with_data(grid.points()[..., 2]), torch.zeros(3, 3), torch.eye(3), torch.arange(-2.0, 3)
    )
    assert_close(profiles, torch.tensor([[0.0] * 5, [0] * 5, [-2, -1, 0, 1, 2]]), atol=1e-4, rtol=0)


def test_profiles_are_differentiable_in_voxels_points_and_normals():
    volume, offsets = noise((4, 4, 4)), torch.tensor([-0.5, 0.0, 0.7], dtype=torch.float64)
    inputs = [each.requires_grad_() for each in (volume.data, *torch.randn(2, 4, 3, dtype=torch.float64))]
    assert gradcheck(lambda data, *rays: sample_profiles(volume.with_data(data), *rays, offsets), inputs)


@given(st.permutations(range(3)), st.sets(st.integers(0, 2)), st.floats(1.0, 9.0))
def test_downsampling_ignores_how_the_axes_are_stored(order, flips, spacing):
    volume, points = noise((21, 16, 11)), 8 * torch.randn(50, 3, dtype=torch.float64)
    expected = downsample(volume, spacing).sample(points)
    assert_close(downsample(reordered(volume, order, flips), spacing).sample(points), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("spacing", [1.0, 2.2, 6.0])
def test_downsampling_leaves_a_ramp_in_place(spacing):
    grid, points = oblique_grid(), 5 * torch.randn(50, 3)
    assert_close(
        downsample(grid.with_data(grid.points()[..., 0]), spacing).sample(points), points[:, 0], atol=0.06, rtol=0
    )


@pytest.mark.parametrize("spacing", [0.1, 1.3, 2.2, 6.0])
def test_downsampling_in_blocks_equals_the_dense_product(spacing, monkeypatch):
    volume = noise((30, 41, 37))
    monkeypatch.setattr("torchmpam.geometry.resampling._CPU_BLOCK_ROWS", 3)
    blocked = downsample(volume, spacing).data
    monkeypatch.setattr("torchmpam.geometry.resampling._CPU_BLOCK_ROWS", 1000)
    assert_close(blocked, downsample(volume, spacing).data)


def test_a_mask_is_placed_by_world_coordinates():
    mask = oblique_grid((12, 10, 8)).with_data(torch.rand(12, 10, 8) > 0.6)
    assert torch.equal(resample_mask(reordered(mask.trimmed().padded(2), (2, 0, 1), {1}), mask).data, mask.data)


@pytest.mark.parametrize(
    ("data", "affine", "cause"),
    [
        (np.zeros((4, 4)), np.eye(4), "X, Y, Z"),
        (np.zeros((4, 4, 4)), np.eye(3), r"\(4, 4\)"),
        (np.zeros((4, 4, 4)), np.diag([1.0, 0, 1, 1]), "singular"),
        (np.zeros((4, 4, 4)), np.full((4, 4), np.nan), "singular"),
    ],
)
def test_a_malformed_volume_is_refused(data, affine, cause):
    with pytest.raises(InputError, match=cause):
        Volume(data, affine)
