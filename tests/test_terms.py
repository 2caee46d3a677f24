"""The parts that tie structures together, each against a naive version."""

from types import SimpleNamespace

import pytest
import torch
from scipy import ndimage
from support import bean, ellipsoid, oblique_grid, pose, reordered
from torch.autograd import gradcheck
from torch.testing import assert_close

from torchmpam import Volume
from torchmpam.geometry import surface_to_mask
from torchmpam.geometry.pyramid import Pyramid
from torchmpam.geometry.resampling import blurred, downsample
from torchmpam.geometry.transforms import transform_points
from torchmpam.geometry.volume import world_grid
from torchmpam.priors import (
    AppearanceConfig,
    Arrangement,
    ArrangementConfig,
    ContextConfig,
    ContextModel,
    Normalisation,
)
from torchmpam.priors.appearance.evidence import Evidence
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.priors.appearance.region import Region, RegionConfig
from torchmpam.priors.contact import Contact, ContactConfig
from torchmpam.priors.context import Reading, Whereabouts
from torchmpam.priors.shape.thickness import Thickness, opposite_vertices
from torchmpam.priors.terms import Search
from torchmpam.segmentation import counting, placement
from torchmpam.segmentation.localisation import LocalisationConfig, voted_poses

WINDOW = Normalisation(False, (0.0,), (1.0,))
SAMPLING = Sampling(AppearanceConfig(), WINDOW, (2.0,))


def ball(x, radius=10.0, dtype=torch.float32):
    return ellipsoid((radius,) * 3, 2, dtype).transformed(pose((0, 0, 0), (x, 0, 0), dtype=dtype))


def row_of_balls(count, dtype=torch.float32):
    places = torch.stack([pose((0, 0, 0), (26.0 * (n - (count - 1) / 2), 0, 0), dtype=dtype) for n in range(count)])
    modes, touching = torch.zeros(0, count, 3, 4, dtype=dtype), torch.zeros(count, count, dtype=torch.bool)
    return Arrangement(ArrangementConfig(), [ball(0, dtype=dtype)] * count, places, modes, touching)


def test_a_pyramid_reads_the_nearest_voxels_whatever_the_axis_order(device):
    fine = oblique_grid((21, 18, 13))
    fine, points = fine.with_data(torch.randn(fine.shape)), 25 * torch.randn(200, 3)
    for scan in (fine, reordered(fine, (2, 0, 1), {1})):
        levels = [downsample(scan, 1.0)]
        levels.append(downsample(levels[0], 5.0))
        pyramid = Pyramid.of(levels).to(device)
        places = pyramid.places(points.to(device))[..., None, None].expand(-1, -1, 2, 1)
        expected = torch.stack([downsample(fine, spacing).sample(points, "nearest") for spacing in (1.0, 5.0)], 1)
        assert_close(pyramid.read(pyramid.indices(places))[..., 0, 0].cpu(), expected)


def test_the_context_model_reads_its_warped_constellation_and_is_differentiable():
    context = ContextModel(Reading(ContextConfig(levels=2, probes=8, hidden=8), WINDOW, (3.0, 6.0)), 2).double()
    grid, points, warp = oblique_grid((9, 8, 7)), 5 * torch.randn(4, 3).double(), pose(dtype=torch.float64)[:3, :3]

    def levels(voxels):
        return [downsample(grid.with_data(voxels[None]), spacing, torch.as_tensor) for spacing in (3.0, 6.0)]

    voxels = torch.randn(grid.shape, dtype=torch.float64, requires_grad=True)
    pairs = zip(levels(voxels), context.constellation, strict=True)
    readings = torch.stack(
        [level.sample(points[:, None] + offsets @ warp.mT, "nearest") for level, offsets in pairs], 1
    )
    assert_close(context.survey(Pyramid.of(levels(voxels)), points, warp), context(readings))
    assert gradcheck(lambda x: context.survey(Pyramid.of(levels(x)), points, warp).inside, voxels, fast_mode=True)
    pyramid = Pyramid.of([levels(voxels)[0], downsample(levels(voxels)[0], 6.7)])  # No centre is on a coarse edge.
    centres = pyramid.grids[0].points()
    assert_close(context.survey_voxels(pyramid, centres, warp), context.survey(pyramid, centres, warp))


def test_each_channel_is_blurred_and_sampled_by_itself():
    volume = Volume(torch.randn(2, 31, 31, 31), torch.diag(torch.tensor([1.0, 2, 3, 1])))
    smooth, points = blurred(volume, torch.tensor([2.0, 3.0])), 20 * torch.rand(2, 9, 3)
    for channel, width in enumerate((2, 3)):
        expected = ndimage.gaussian_filter(volume.data[channel], [width, width / 2, width / 3], truncate=4.5)
        assert float(smooth.data[channel, 15, 15, 15]) == pytest.approx(expected[15, 15, 15], abs=1e-4)
        assert_close(volume.sample_each(points)[channel], volume.sample(points[channel])[:, channel])


def test_the_region_puts_the_boundary_where_the_odds_change_sign_and_is_differentiable():
    surface = ball(0, dtype=torch.float64)
    grid = world_grid(surface.vertices, 2.0, 20.0)
    depths = 14 - grid.points().norm(dim=-1)
    even = Evidence(surface.vertices, surface.normals(), 2.0, torch.full((162, 9), 1 / 9).double(), None)

    def probabilities(odds):
        return Region(grid.with_data(odds), torch.zeros(()), 2.0, RegionConfig()).weighed(even).probabilities

    assert (even.offsets[probabilities(depths).argmax(-1)] == 2).all()
    assert gradcheck(probabilities, depths.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(("gap", "touch", "way"), [(-2, False, -1), (0.5, False, 0), (0.5, True, 1), (3, True, 0)])
def test_contact_pushes_overlaps_apart_and_closes_small_gaps_between_those_that_touch(gap, touch, way):
    surfaces = [ball(0, dtype=torch.float64), ball(20 + gap, dtype=torch.float64)]
    term, _ = Contact.among(surfaces, torch.full((2, 2), touch), [SAMPLING] * 2, ContactConfig())
    energy, vertices = term(surfaces[0], Search(0, 162, 1.0)), surfaces[0].vertices.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(energy.value(surfaces[0].with_vertices(vertices)), vertices)
    assert (-gradient[:, 0].sum()).sign() == way
    assert not gradient[vertices[:, 0] < 0].any()
    moved = (vertices.detach() + 0.1).requires_grad_()
    assert gradcheck(lambda x: energy.value(surfaces[0].with_vertices(x)), moved, fast_mode=True)


def test_a_surface_resists_only_becoming_much_thinner():
    surface = ellipsoid((30.0, 30.0, 5.0), 2, torch.float64)
    energy = Thickness(*opposite_vertices(surface), SAMPLING, ContactConfig())(surface, Search(0, 162, 1.0))

    def flattened(share):
        return energy.value(surface.with_vertices(surface.vertices * torch.cat([torch.ones(2), share])))

    costs = [flattened(torch.tensor([share])) for share in (0.7, 0.2, -0.2)]
    assert costs[0] == 0 < costs[1] < costs[2]
    assert gradcheck(flattened, torch.tensor([0.1], dtype=torch.float64, requires_grad=True))


def test_an_arrangement_learns_what_moves_though_a_case_lacks_a_structure():
    references = [bean(2).with_vertices(bean(2).vertices - bean(2).vertices.mean(0)), ball(0), ball(0)]
    cases = [
        torch.cat([references[0].vertices, ball(70).vertices, ball(-70 - move).vertices]) for move in (-8, 0, 8, 0)
    ]
    poses = torch.stack([pose((0, 0, 0.1 * n), (50.0 * n, 0, 0)) for n in range(4)])
    registered = transform_points(poses, torch.stack(cases))
    registered[3, 162:324] = torch.nan
    learned = Arrangement.learn(ArrangementConfig(), references, registered, torch.zeros(3, 3, dtype=torch.bool))
    assert (learned.centres[1:] - learned.centres[0]).norm(dim=1).tolist() == pytest.approx([70, 70], abs=3)
    assert learned.modes.isfinite().all() and learned.modes[..., 3].norm() > 2
    maps = learned(torch.randn(learned.n_coefficients), pose())
    assert_close(learned.maps(references, learned.surfaces(references, maps)), maps, atol=0.02, rtol=0)


def test_a_row_of_look_alikes_is_counted_by_its_total_energy():
    arrangement, grid = row_of_balls(4), world_grid(torch.tensor([[-110.0, -30, -30], [110, 30, 30]]), 3.0)
    truth = torch.stack([surface_to_mask(ball(26.0 * (n - 1.5)), grid).data for n in range(-1, 5)]).float()
    beliefs = grid.with_data(0.4 * truth[1:5] + 0.3 * (truth[:4] + truth[2:]))
    one_off = pose((0, 0, 0), (26.0, 0, 0))

    def error(**settings):
        config = placement.PlacementConfig(**settings)
        starts = one_off @ placement.hypotheses(arrangement, config)
        maps, energies = placement.place(arrangement, beliefs, starts, config)
        centres = transform_points(maps[energies.argmin()], arrangement.centres[:, None])[:, 0]
        return (centres - arrangement.centres).norm(dim=1).max()

    assert error() < 3 < 20 < error(shifts=())


@pytest.mark.parametrize(
    ("places", "radii", "sizes"),
    [
        ([(0, 0), (26, 0), (52, 5), (77, 13), (26, 40)], [10, 10, 11, 11, 10], [4, 4, 4, 4, 1]),
        ([(0, 0), (26, 0), (52, 0)], [10, 6, 10], [1, 1, 1]),
        ([(0, 0), (26, 0), (26, 26)], [10, 10, 10], [1, 1, 1]),
    ],
    ids=["a curve and one aside", "unlike", "a corner"],
)
def test_three_or_more_like_structures_in_a_line_are_a_row(places, radii, sizes):
    poses = torch.stack([pose((0, 0, 0), (x, y, 0.0)) for x, y in places])
    touching, modes = torch.zeros(len(poses), len(poses), dtype=torch.bool), torch.zeros(0, len(poses), 3, 4)
    arrangement = Arrangement(ArrangementConfig(), [ball(0, each) for each in radii], poses, modes, touching)
    assert arrangement.rows.sum(1).tolist() == sizes


def test_where_a_row_ends_counts_it_though_every_name_is_one_off():
    arrangement, grid = row_of_balls(4), world_grid(torch.tensor([[-110.0, -30, -30], [110, 30, 30]]), 2.0)
    balls = torch.stack([surface_to_mask(ball(26.0 * (n - 1.5)), grid).data for n in range(5)]).float()
    logits = -20 + 25 * balls[1:]
    logits[0] += 25 * balls[0]
    logits[3] -= 4 * balls[4]
    maps = torch.stack([pose((0, 0, 0), (x, 0, 0)).expand(4, 4, 4) for x in (0.0, 26.0, 1.0)])
    odds = counting.row_odds(arrangement, grid.with_data(logits), maps)
    assert odds.tolist() == pytest.approx([20, 16, 20], abs=0.2)
    assert counting.leads(arrangement, maps, -odds).tolist() == pytest.approx([4] * 4, abs=0.2)
    crowded = maps[:1].index_copy(1, torch.tensor([0]), maps[1:2, :1])
    assert counting.row_odds(arrangement, grid.with_data(logits), crowded).item() == pytest.approx(15, abs=0.2)


def test_the_placement_energy_passes_gradcheck():
    arrangement, grid = row_of_balls(2, torch.float64), world_grid(torch.tensor([[-60.0] * 3, [60.0] * 3]), 12.0)
    beliefs, config = grid.with_data(torch.rand(2, *grid.shape).double()), placement.PlacementConfig()
    coefficients = (0.3 * torch.randn(1, arrangement.n_coefficients)).double().requires_grad_()
    assert gradcheck(
        lambda x: placement.energy(arrangement, beliefs, x, torch.eye(4).double()[None], config), coefficients
    )


@pytest.mark.parametrize(("turn", "size"), [((0.2, -0.1, 0.3), 0.8), ((0, 0, 3.0), 1.0), ((1.6, 0, 0), 1.25)])
def test_the_pose_is_found_by_a_model_that_knows_a_patient_only_with_probes_to_match(turn, size):
    truth, radius = pose(turn, (10.0, -5.0, 20.0), size), 30.0

    def survey(pyramid, points, warp):
        position = transform_points(truth.inverse(), points) / radius
        is_lost = ((warp - truth[:3, :3]).norm(dim=(-1, -2)) > 0.8).expand(points.shape[:-1])
        near = 5 * (2 - position.norm(dim=-1))
        return Whereabouts(position + 3 * is_lost[..., None] * torch.randn_like(position), 0 * near - 3, near, None)

    scan = world_grid(torch.tensor([[-120.0] * 3, [120.0] * 3]), 4.0)
    poses, _ = voted_poses(
        SimpleNamespace(survey=survey, structures=1), Pyramid.of([scan]), radius, LocalisationConfig()
    )
    assert_close(poses[0], truth, atol=0.06, rtol=0.02)
