import pytest
import torch
from support import STORED_ATLAS, dice, ellipsoid, oblique_grid, reordered
from torch.autograd import gradcheck
from torch.testing import assert_close

from torchmpam import Atlas, InputError, Volume
from torchmpam.geometry import remesh, surface_to_mask
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.resampling import downsample
from torchmpam.nn import AppearanceLoss, SegmentationLayer, ShapeDecoder, ShapeLoss, ShapePriorLoss, SoftVoxeliser
from torchmpam.segmentation import Stage

STAGES = (Stage(0, 2, 3.0, 2.0, vertices=60), Stage(2, 1, 1.5, vertices=200, moves="free"))


@pytest.fixture(scope="module")
def patch(unseen, result):
    """The scan and its mask around the organ, coarsely."""
    scan, mask = (downsample(each.around(result.surface.vertices, 25.0), 4.0) for each in unseen)
    return scan, mask.with_data(mask.data > 0.5)


def logits_of(mask):
    return (8.0 * mask - 4)[None, None]


def amounts(count):
    return torch.full((count,), 0.3, dtype=torch.float64, requires_grad=True)


def test_the_prior_loss_pushes_islands_down_and_holes_up(atlas, patch, device):
    loss, (_, mask) = ShapePriorLoss(atlas).to(device), patch
    hole = (mask.points() - mask.points()[mask.data].mean(0)).norm(dim=-1) < 12
    island = torch.zeros_like(hole)
    island[:4, :4, :4] = True
    spoiled = logits_of(mask.data & ~hole | island).to(device).requires_grad_()
    value = loss(spoiled, mask.affine)
    (gradient,) = torch.autograd.grad(value, spoiled)
    assert value > 1.2 * loss(logits_of(mask.data).to(device), mask.affine)
    assert (gradient[0, 0].cpu()[island] > 0).all()
    assert (gradient[0, 0].cpu()[hole] < 0).all()


@pytest.mark.parametrize("with_images", [False, True])
def test_a_patch_with_part_of_the_organ_keeps_that_part(atlas, patch, with_images):
    scan, mask = (each.crop((0, 0, 0), (*each.shape[:2], each.shape[2] * 2 // 5)) for each in patch)
    (target,) = ShapePriorLoss(atlas).targets([mask], [scan] if with_images else None)
    assert dice(target, mask) > 0.92


def test_a_patch_with_no_organ_costs_nothing_and_a_speck_in_it_is_erased(atlas, patch):
    loss, logits = ShapePriorLoss(atlas), torch.full((2, 1, 30, 30, 30), -4.0)
    logits[1, 0, 14:17, 14:17, 14:17] = 4
    assert loss(logits[:1].requires_grad_(), patch[1].affine) == 0
    (gradient,) = torch.autograd.grad(loss(logits.requires_grad_(), patch[1].affine), logits)
    assert not gradient[0].any()
    assert (gradient[1] > 0).all()


def test_images_correct_a_boundary_that_has_a_plausible_shape(atlas, patch):
    (scan, mask), loss = patch, ShapePriorLoss(atlas)
    shifted = mask.with_data(mask.data.roll(2, 0))
    assert dice(loss.targets([shifted])[0], mask) < 0.9 < dice(loss.targets([shifted], [scan])[0], mask)
    with pytest.raises(InputError, match="in HU"):
        loss.targets([shifted], [scan.with_data(scan.data / 500)])


def test_the_loss_is_the_same_for_any_channels_and_axes(atlas, patch):
    loss, mask = ShapePriorLoss(atlas), patch[1]
    logits, other = logits_of(mask.data), reordered(mask, (2, 0, 1), (1,))
    expected = loss(logits, mask.affine)
    softmax = torch.cat([torch.zeros_like(logits), logits, logits - 50], 1)
    assert_close(ShapePriorLoss(atlas, channel=1)(softmax, mask.affine[None]), expected)
    assert_close(loss(logits_of(other.data), other.affine), expected, rtol=0.03, atol=0)
    with pytest.raises(InputError, match="affines"):
        loss(logits)


@pytest.mark.monai
def test_a_meta_tensor_brings_its_affine_in_either_space(unseen):
    from monai.data import MetaTensor

    loss, mask = ShapePriorLoss(Atlas.load(STORED_ATLAS)), unseen[1]
    logits, lps = logits_of(mask.data), torch.tensor([-1.0, -1, 1, 1]).double().diag() @ mask.affine
    expected = loss(logits, mask.affine)
    assert_close(loss(MetaTensor(logits, affine=mask.affine[None])), expected)
    assert_close(loss(MetaTensor(logits, affine=lps[None], meta={"space": ["LPS"]})), expected)
    assert_close(loss(MetaTensor(logits, affine=mask.affine[None]).flip(2, 4)), expected, rtol=0.02, atol=0)


def test_the_prior_loss_passes_gradcheck(atlas, patch):
    loss, mask = ShapePriorLoss(atlas, stages=STAGES).double(), patch[1]
    logits, ripples = logits_of(mask.data).double(), torch.randn(2, 1, 1, *mask.shape, dtype=torch.float64)
    assert gradcheck(lambda x: loss(logits + x[0] * ripples[0] + x[1] * ripples[1], mask.affine), amounts(2))


@pytest.mark.parametrize("topology", ["reference", "other"])
def test_the_mesh_losses_pass_gradcheck(atlas, patch, result, topology):
    surface = (result.surface if topology == "reference" else remesh(result.surface, 150)).to(torch.float64)
    shape, appearance, scan = ShapeLoss(atlas).double(), AppearanceLoss(atlas).double(), patch[0].to(torch.float64)
    bends = (surface.vertices / 30).sin(), torch.randn_like(surface.vertices)

    def losses(x):
        mesh = surface.with_vertices(surface.vertices + x[0] * bends[0] + x[1] * bends[1])
        return shape(mesh), appearance(mesh, scan.channels[None], scan.affine)

    assert gradcheck(losses, amounts(2), eps=1e-7, rtol=5e-3)


def test_mesh_losses_take_lists_of_mixed_sizes(atlas, patch, result):
    meshes, loss = [result.surface, remesh(result.surface, 400)], AppearanceLoss(atlas)
    assert_close(loss(meshes, [patch[0]] * 2), (loss(meshes[0], patch[:1]) + loss(meshes[1], patch[:1])) / 2)
    with pytest.raises(InputError, match="2 meshes and 1 images"):
        loss(meshes, patch[:1])


def test_the_decoder_begins_at_the_mean_and_passes_gradcheck(atlas):
    decoder, origin = ShapeDecoder(atlas).double(), torch.tensor([10.0, 20, 30]).double()
    pose, coefficients = (torch.zeros(2, size, dtype=torch.float64, requires_grad=True) for size in (7, 4))
    assert_close(decoder(pose, coefficients, origin).vertices[1], decoder.shape.mean + origin)
    assert gradcheck(lambda *inputs: decoder(*inputs).vertices[:, :3], (pose, coefficients))
    assert gradcheck(lambda *inputs: decoder(*inputs).vertices[:, :3], (pose + 0.4, coefficients + 1))


def test_soft_voxels_match_a_balls_distance_and_the_hard_mask(device):
    grid, ball = oblique_grid((36, 30, 12)), ellipsoid((20.0, 20.0, 20.0), 4).to(device)
    occupancy = SoftVoxeliser(3.0)(ball, grid.channels[None], grid.affine)[0, 0]
    depths = ((20 - grid.points().norm(dim=-1)) / 3).clamp(-1, 1)
    assert_close(occupancy.cpu(), 0.5 + depths * (3 - depths.square()) / 4, atol=0.01, rtol=0)
    assert torch.equal(occupancy > 0.5, surface_to_mask(ball, grid).data)
    assert not SoftVoxeliser()(ball.with_vertices(ball.vertices + 500), grid.channels[None], grid.affine).any()


def test_the_soft_voxeliser_passes_gradcheck():
    grid, surface = oblique_grid((8, 7, 6)), ellipsoid((5.0, 4.0, 6.0), 0, torch.float64)
    voxelise, vertices = SoftVoxeliser(), (surface.vertices + 0.1).requires_grad_()
    assert gradcheck(lambda x: voxelise(surface.with_vertices(x), grid.channels[None], grid.affine), vertices)


def test_the_segmentation_layer_is_the_minimiser_on_a_batch(atlas, unseen, patch, result, device):
    found = SegmentationLayer(atlas).to(device)([unseen[0], patch[0]])
    assert (found.vertices[0].cpu() - result.surface.vertices).norm(dim=-1).mean() < 0.5
    assert dice(surface_to_mask(found.with_vertices(found.vertices[1]), unseen[1]), unseen[1]) > 0.94


def test_gradients_reach_the_image_the_start_and_both_priors(atlas_path, patch, result):
    layer, scan = SegmentationLayer(Atlas.load(atlas_path), STAGES, trainable=True).double(), patch[0]
    start, image = result.surface.to(torch.float64), scan.channels[None].double()
    ripple, bend = 5 * torch.randn_like(image), 3 * (start.vertices / 30).sin()
    priors = layer.atlas.appearance_prior.scales[2].means, layer.atlas.shape_prior.spreads

    def vertices(x, *_):
        moved = start.with_vertices(start.vertices + x[0] * bend)
        return layer(image + x[1] * ripple, scan.affine, moved).vertices[0, :2] - start.vertices[:2]

    assert gradcheck(vertices, (amounts(2), *priors), eps=1e-7, rtol=5e-3, fast_mode=True)
    inputs = (amounts(2), *priors)
    for gradient in torch.autograd.grad(vertices(*inputs).sum(), inputs):
        assert gradient.abs().max() > 1e-6


def test_the_segmentation_layer_keeps_no_profiles_for_the_backward_pass(atlas, patch, result):
    sizes, image = [], patch[0].channels[None].clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x.detach(), lambda x: x):
        SegmentationLayer(atlas, [Stage(2, 1, 1.5, moves="free")])(image, patch[0].affine, result.surface)
    assert max(sizes) < len(result.surface.vertices) * 15 * 48


def test_layers_give_the_same_under_autocast_and_in_a_half_precision_network(atlas, patch, result, device):
    scan, mask = patch
    images, mesh = scan.channels[None].to(device), result.surface.to(device)
    calls = {
        ShapePriorLoss(atlas): lambda layer: layer(logits_of(mask.data).to(device).bfloat16(), mask.affine, images),
        ShapeLoss(atlas): lambda layer: layer(mesh),
        AppearanceLoss(atlas): lambda layer: layer(mesh, images, scan.affine),
        ShapeDecoder(atlas): lambda layer: layer(*torch.ones(1, 9).to(device).bfloat16().split(7, 1)).vertices,
        SegmentationLayer(atlas, STAGES): lambda layer: layer(images, scan.affine, mesh).vertices,
        SoftVoxeliser(): lambda layer: layer(mesh, images, scan.affine),
    }
    for layer, call in calls.items():
        expected = call(layer.to(device))
        with torch.autocast(device.type, torch.bfloat16):
            assert_close(call(torch.nn.Sequential(layer).bfloat16()[0]), expected, atol=1e-3, rtol=1e-3)


def test_a_layer_is_a_frozen_copy_unless_it_is_to_be_trained(atlas_path):
    atlas = Atlas.load(atlas_path)
    frozen, thawed = AppearanceLoss(atlas), AppearanceLoss(atlas, trainable=True)
    assert not any(each.requires_grad for each in frozen.parameters())
    assert all(each.requires_grad for each in thawed.parameters())
    with torch.no_grad():
        atlas.appearance_prior.scales[0].means.add_(1)
    assert not torch.equal(frozen.appearance.scales[0].means, thawed.appearance.scales[0].means)
    frozen.load_state_dict(thawed.state_dict())
    assert_close(frozen.state_dict(), thawed.state_dict())


def test_a_trainable_layer_takes_steps_under_ddp(atlas_path, patch, result, tmp_path):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        stages = [Stage(scale, 1, 2.0, vertices=50) for scale in range(3)]
        layer = SegmentationLayer(Atlas.load(atlas_path), stages, trainable=True)
        parallel = torch.nn.parallel.DistributedDataParallel(layer)
        for _ in range(2):  # The second fails if a parameter took no part in the first.
            parallel(patch[0].channels[None], patch[0].affine, result.surface).volume().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert all(each.grad.isfinite().all() for each in layer.parameters() if each.requires_grad)


@pytest.mark.parametrize("switch", ["legacy", "new"])
def test_tf32_stays_on_for_others_and_rounds_neither_a_product_nor_its_later_gradient(switch, device):
    matmul = torch.backends.cuda.matmul
    torch.set_float32_matmul_precision("high" if switch == "legacy" else "highest")
    matmul.fp32_precision = "tf32"
    try:
        first, second = (1000 + torch.randn(2, 256, 256, device=device)).requires_grad_()
        with full_precision():
            assert matmul.fp32_precision == "tf32"
            product = first @ second
        (gradient,) = torch.autograd.grad(product, first, identity := torch.eye(256, device=device))
        assert_close(product, (first.double() @ second.double()).float(), rtol=2e-6, atol=0)
        assert_close(gradient, (identity.double() @ second.double().mT).float())
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_volume_of_another_kind_is_refused(atlas):
    with pytest.raises(InputError, match=r"\(B, C, D, H, W\)"):
        ShapePriorLoss(atlas)(Volume(torch.zeros(4, 4, 4), torch.eye(4)).data, torch.eye(4))


def test_ambiguous_channels_and_probabilities_are_refused(atlas, patch):
    loss, logits = ShapePriorLoss(atlas), logits_of(patch[1].data)
    for given, cause in (
        (logits.expand(-1, 3, -1, -1, -1), "say which with channel="),
        (logits.sigmoid(), "probabilities"),
        (torch.cat([-logits, logits], 1).softmax(1), "probabilities"),
    ):
        with pytest.raises(InputError, match=cause):
            loss(given, patch[1].affine)


def test_scaled_ct_is_stated_once_or_refused(atlas, patch, result):
    scan, mask = patch
    logits, images = logits_of(mask.data.roll(2, 0)), scan.channels[None]
    scaled, window = (images + 175) / 425, (-175, 250)
    expected = ShapePriorLoss(atlas)(logits, mask.affine, images)
    assert_close(ShapePriorLoss(atlas, hounsfield=window)(logits, mask.affine, scaled), expected, rtol=0.01, atol=0)
    with pytest.raises(InputError, match="leave it out"):
        ShapePriorLoss(atlas, hounsfield=window)(logits, mask.affine, images)
    for call in (
        lambda: AppearanceLoss(atlas)(result.surface, scaled, scan.affine),
        lambda: SegmentationLayer(atlas)(scaled, scan.affine),
    ):
        with pytest.raises(InputError, match="hounsfield="):
            call()


def test_deep_supervision_shares_the_finest_target(atlas, patch):
    loss, (scan, mask) = (
        ShapePriorLoss(atlas),
        (each.crop((0, 0, 0), [n // 2 * 2 for n in each.shape]) for each in patch),
    )
    finest = logits_of(mask.data)
    coarse = torch.full_like(finest[..., ::2, ::2, ::2], -4.0, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss([finest, coarse], mask.affine, scan.channels[None]), coarse)
    assert torch.equal(gradient[0, 0] < 0, mask.data[1::2, 1::2, 1::2])
    assert_close(loss(torch.stack([finest, finest], 1), mask.affine), loss(finest, mask.affine))
