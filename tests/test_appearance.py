import pytest
import torch
from support import bean, ellipsoid
from torch.autograd import gradcheck
from torch.func import functional_call
from torch.testing import assert_close

from torchmpam import Atlas, Volume
from torchmpam.geometry import mask_to_surface, remesh
from torchmpam.geometry.volume import world_grid
from torchmpam.priors import ContextConfig, ContextModel, Normalisation, Scan
from torchmpam.priors.appearance.evidence import Evidence
from torchmpam.priors.appearance.examples import transfer_posteriors
from torchmpam.priors.appearance.modes import ProfileModes
from torchmpam.priors.appearance.rays import organ_intensity
from torchmpam.priors.context import Reading


def test_scores_are_a_mixture_of_gaussians_and_are_differentiable():
    shapes = {"means": (4, 5), "diagonals": (4, 5), "factors": (2, 4, 5), "weights": (2, 3, 4)}
    tensors = {name: 0.5 * torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    modes, profiles, harmonics = ProfileModes(**tensors), torch.randn(3, 2, 5).double(), torch.randn(3, 2).double()
    precisions = modes.diagonals.square().diag_embed() + torch.einsum("rkd,rke->kde", modes.factors, modes.factors)
    offsets = profiles[:, :, None] - modes.means
    distances = torch.einsum("ntkd,kde,ntke->ntk", offsets, precisions, offsets)
    weights = torch.einsum("nh,hck->nck", harmonics, modes.weights)
    assert_close(modes(profiles, harmonics), (weights[:, None] - distances[:, :, None] / 2).logsumexp(-1))
    assert gradcheck(
        lambda x, *values: functional_call(modes, dict(zip(shapes, values, strict=True)), (x, harmonics)),
        [each.requires_grad_() for each in (profiles, *tensors.values())],
    )


def test_sharp_evidence_gives_the_papers_force_and_the_outside_none():
    surface = ellipsoid(subdivisions=0, dtype=torch.float64)
    best, normals, visible = torch.arange(12) % 7, surface.normals(), torch.arange(12) > 0
    evidence = Evidence(surface.vertices.clone(), normals, 2.0, torch.nn.functional.one_hot(best).double(), visible)
    energy = evidence.local_energy(width=3.0, weight=1.0)
    (gradient,) = torch.autograd.grad(
        energy.value(surface.with_vertices(surface.vertices.requires_grad_())), surface.vertices
    )
    assert_close(-gradient, (energy.stiffness * 2.0 * (best - 3))[:, None] * normals)
    assert not gradient[0].any()


def test_posteriors_are_carried_to_a_finer_mesh_and_rejected_places_stay_empty():
    coarse, points = bean(2), bean(3).vertices
    height = coarse.vertices[:, 2]
    transferred = transfer_posteriors(torch.stack([height > 22, height < -22], 1).float(), coarse, points)
    assert transferred.is_sparse
    dense = transferred.to_dense()
    assert_close(dense[points[:, 2] > 30], torch.tensor([1.0, 0]).expand_as(dense[points[:, 2] > 30]))
    assert not dense[points[:, 2].abs() < 1].any()


def test_mr_is_normalised_by_scan_and_ct_is_not(unseen, result):
    scan = unseen[0].with_data(unseen[0].data.float().clamp_min(-200) + 200)
    brighter = scan.with_data(37 * scan.data + 5)
    for by_scan in (True, False):
        normalisation = Normalisation.of_case(scan, result.surface, by_scan)
        first, second = (Scan(each, normalisation).pyramid([4.0])[0].data for each in (scan, brighter))
        assert torch.allclose(first, second, atol=1e-3) == by_scan


def test_an_atlas_of_clipped_ct_sees_full_range_ct_alike(unseen, result):
    full, clipped = unseen[0], unseen[0].with_data(unseen[0].data.clamp(-125, 275))
    normalisation = Normalisation.of_case(clipped, result.surface, by_scan=False)
    assert_close(*(Scan(each, normalisation).pyramid([4.0])[0].data for each in (full, clipped)))


@pytest.mark.parametrize("topology", ["reference", "other"])
def test_energy_is_least_on_the_boundary(atlas, unseen, result, topology):
    surface = result.surface if topology == "reference" else remesh(result.surface, 700)
    batch = surface.with_vertices(surface.vertices + torch.tensor([-4.0, 0, 4])[:, None, None] * surface.normals())
    inside, on, outside = atlas.appearance_prior.energy(batch, unseen[0])
    assert on < 0.6 * min(inside, outside)


def test_energy_is_differentiable_in_the_vertices_and_the_voxels(atlas_path, unseen, result):
    prior, surface = Atlas.load(atlas_path).double().appearance_prior, result.surface.to(torch.float64)
    scan = unseen[0].around(surface.vertices, 5.0)
    voxels = scan.data + torch.rand(scan.shape, dtype=torch.float64)
    bend, ripple = (surface.vertices / 30).sin(), torch.randn_like(voxels)

    def energy(amounts):
        moved = surface.with_vertices(surface.vertices + amounts[0] * bend)
        return prior.energy(moved, Volume(voxels + amounts[1] * ripple, scan.affine))

    assert gradcheck(energy, torch.tensor([0.7, 0.3], dtype=torch.float64, requires_grad=True), eps=1e-7, rtol=5e-3)


def test_the_context_model_ignores_each_levels_brightness_and_contrast():
    reading = Reading(
        ContextConfig(levels=2, probes=16, likeness=False), Normalisation(True, (0, 0), (1, 1)), (2.0, 4.0)
    )
    context, readings = ContextModel(reading).double(), 30 * torch.randn(5, 2, 16, 2).double()
    changed = readings * (1 + torch.rand(5, 2, 1, 2)) + 30 * torch.randn(5, 2, 1, 2)
    assert_close(context(changed), context(readings), atol=1e-4, rtol=0)
    assert (context(readings.flip(2)).position - context(readings).position).norm() > 0.01


def test_the_organs_intensity_follows_shading_but_not_a_lesion():
    surface = ellipsoid((90.0, 60.0, 60.0))
    grid = world_grid(surface.vertices, 4.0, 10.0)
    points = grid.points()
    lesion = (points - torch.tensor([0.0, 46, 0])).norm(dim=-1) < 16
    level = grid.with_data((points[..., 0] / 200 - 2 * lesion)[None])
    # At its tips a smoother sees only one side of the ramp, so it is held to the rest, the lesion's patch included.
    errors = organ_intensity(level, surface, True)[:, 0] - surface.vertices[:, 0] / 200
    assert errors[surface.vertices[:, 0].abs() < 70].abs().max() < 0.15
    assert errors.abs().max() < 0.2
    assert_close(organ_intensity(level, surface, False), torch.zeros(len(surface.vertices), 1), atol=0.03, rtol=0)


def test_the_shaded_intensity_is_differentiable():
    surface = ellipsoid(subdivisions=0, dtype=torch.float64)
    grid = world_grid(surface.vertices, 30.0)
    assert gradcheck(
        lambda voxels, vertices: organ_intensity(grid.with_data(voxels), surface.with_vertices(vertices), True),
        (
            0.2 * torch.randn(1, *grid.shape).double().requires_grad_(),
            (surface.vertices + torch.randn(12, 3)).requires_grad_(),
        ),
        fast_mode=True,
    )


@pytest.mark.parametrize(
    ("kind", "is_other"),
    [("MR", False), ("padded MR", False), ("centred MR", False), ("CT", True), ("clipped CT", True)],
)
def test_an_mr_atlas_tells_ct_from_mr(unseen, kind, is_other):
    ct, surface = unseen[0].to(torch.float32), mask_to_surface(unseen[1], 200)
    mr = 2.5 * (ct.data + 200).clamp_min(0) * torch.linspace(0.6, 1.4, ct.shape[0])[:, None, None]
    normalisation = Normalisation.of_case(ct.with_data(mr), surface, by_scan=True)
    data = {
        "MR": mr,
        "padded MR": mr.masked_fill(mr == 0, -100),
        "centred MR": mr - 500,
        "CT": ct.data,
        "clipped CT": ct.data.clamp(-125, 275),
    }
    assert bool(Scan(ct.with_data(data[kind]), normalisation).other_modality()) == is_other
    assert not Scan(ct, Normalisation.of_case(ct, surface, by_scan=True)).other_modality()
