"""The layers, and refining, for several structures."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import dice, results, run
from torch.testing import assert_close

from torchmpam import InputError, Volume, nn, read_volume
from torchmpam.geometry.resampling import downsample, resample_mask
from torchmpam.runs.synthetic import STRUCTURES
from torchmpam.segmentation import Stage


@pytest.fixture(scope="module")
def patch(patient):
    scan = downsample(patient[0], 4.0).in_world_order()
    return scan, resample_mask(patient[1], scan)


def logits_of(labels):
    return 8.0 * F.one_hot(labels.long(), 5).movedim(-1, 0)[None]


def overlaps(labels, truth):
    return [dice(labels == value, truth == value) for value in truth.unique()[1:]]


def spoiled(labels, fault):
    labels, centre = labels.clone(), (labels == 1).nonzero().float().mean(0).long().tolist()
    if fault == "island":
        labels[3:7, 3:7, 3:7] = 2
    elif fault == "hole":
        labels[centre[0] + 1 : centre[0] + 5, centre[1] - 2 : centre[1] + 2, centre[2] - 2 : centre[2] + 2] = 0
    else:
        labels = torch.tensor([0, 1, 4, 3, 2], dtype=labels.dtype)[labels.long()]
    return labels


@pytest.mark.parametrize("part", [np.s_[:], np.s_[44:], np.s_[:, :, 34:], np.s_[:20]])
def test_the_loss_spares_the_true_labels_in_any_part(anatomy, patch, part, device):
    scan, labels = (each.with_data(each.data[part].to(device)) for each in patch)
    (target,) = nn.ShapePriorLoss(anatomy).to(device).targets([labels], [scan])
    assert min(overlaps(target.data, labels.data)) >= 0.98


@pytest.mark.parametrize("fault", ["island", "hole", "swap"])
def test_a_fault_raises_the_loss_and_is_undone_in_its_target(anatomy, patch, fault):
    (_, labels), loss = patch, nn.ShapePriorLoss(anatomy)
    wrong = spoiled(labels.data, fault)
    assert loss(logits_of(wrong), labels.affine) > loss(logits_of(labels.data), labels.affine) + 0.002
    (target,) = loss.targets([labels.with_data(wrong)])
    changed = wrong != labels.data
    assert (target.data[changed] != wrong[changed]).float().mean() > 0.95


def test_flips_and_turns_give_the_same_loss_with_a_stale_affine(anatomy, patch):
    (scan, labels), loss = patch, nn.ShapePriorLoss(anatomy)
    logits, images = logits_of(spoiled(labels.data, "island")), scan.channels[None]
    expected = loss(logits, scan.affine, images)
    for change in (lambda each: each.flip(2), lambda each: each.rot90(1, (2, 4)).flip(3)):
        assert_close(loss(change(logits), scan.affine, change(images)), expected, rtol=0.02, atol=0)


def test_channels_go_by_the_data_sets_values_or_by_name(anatomy, patch):
    logits, affine = logits_of(spoiled(patch[1].data, "island")), patch[1].affine
    with pytest.raises(InputError, match="by name with channel="):
        nn.ShapePriorLoss(anatomy)(logits[:, :4], affine)
    named = nn.ShapePriorLoss(anatomy, channel={"twin": 1, "organ": 4, "neighbour": 2})
    assert_close(named(logits[:, [0, 4, 2, 3, 1]], affine), nn.ShapePriorLoss(anatomy)(logits, affine))


def test_an_anatomy_goes_through_every_layer_as_surfaces_or_as_meshes(anatomy, patch, found, meshes_type):
    decoder, (scan, labels) = nn.ShapeDecoder(anatomy), patch
    coefficients = (0.1 * torch.randn(2, decoder.n_coefficients)).requires_grad_()
    surfaces = decoder(torch.zeros(2, 7), coefficients, found.surface.vertices.mean(0))
    meshes, images = nn.to_meshes(surfaces), scan.channels.expand(2, -1, -1, -1, -1)
    assert isinstance(meshes, meshes_type) and len(meshes) == 6
    occupancy = nn.SoftVoxeliser()(meshes, images, scan.affine)
    assert occupancy.shape == (2, 3, *scan.shape)
    assert torch.equal(occupancy, nn.SoftVoxeliser()(surfaces, images, scan.affine))
    loss = nn.ShapeLoss(anatomy)(meshes) + nn.AppearanceLoss(anatomy)(meshes, images, scan.affine)
    assert torch.autograd.grad(loss, coefficients)[0].all(0).float().mean() > 0.95
    assert_close(nn.ShapeLoss(anatomy)(meshes), nn.ShapeLoss(anatomy)(surfaces))
    with pytest.raises(InputError, match="another structure's place"):
        nn.ShapeLoss(anatomy)(surfaces[::-1])
    start = nn.to_meshes([each.with_vertices(each.vertices + 4) for each in (found[name].surface for name in found)])
    with torch.no_grad():
        fitted = nn.SegmentationLayer(anatomy, [Stage(0, 3, 3.0, 1.5, 200)])(images[:1], scan.affine, start)
    masks = nn.SoftVoxeliser()(fitted, images[:1], scan.affine)[0] > 0.5
    assert min(dice(mask, labels.data == value) for mask, value in zip(masks, STRUCTURES.values(), strict=True)) > 0.88


def test_a_new_patient_has_another_shape_and_labels_that_fit_its_scan(anatomy, patch):
    (scan, labels), transform = patch, nn.RandAtlasWarpd(anatomy)
    given = {"image": scan.channels, "label": labels.channels, "affine": scan.affine}
    first, second = transform(given), transform(given)
    assert first["label"].dtype == labels.data.dtype
    for other in (given, second):
        assert 0.5 < np.mean(overlaps(first["label"], other["label"])) < 0.93
    for value in STRUCTURES.values():
        before, after = (each["image"][each["label"] == value].median() for each in (given, first))
        assert abs(after - before) < 5


def test_refining_spares_true_labels_and_mends_a_softmax(anatomy, patient):
    scan, truth = patient
    assert min(overlaps(anatomy.refine(scan, truth).labels.data, truth.data)) > 0.97
    wrong = spoiled(truth.data, "island").masked_fill(truth.data == 4, 0)
    mended = anatomy.refine(scan, Volume(logits_of(wrong)[0].softmax(0), truth.affine))
    assert min(overlaps(mended.labels.data, truth.data)) > 0.93
    assert not mended.labels.data[3:7, 3:7, 3:7].any()


def test_the_command_refines_nnunets_probabilities(demo, tmp_path):
    truth = read_volume(demo / "anatomy/labelsTs/case6.nii.gz")
    np.savez(tmp_path / "case6.npz", probabilities=logits_of(truth.data)[0].softmax(0).permute(0, 3, 2, 1).numpy())
    scan = demo / "anatomy/imagesTs/case6_0000.nii.gz"
    assert run("refine", demo / "anatomy.mpam", scan, tmp_path, "--out", tmp_path / "out") == 0
    assert results(tmp_path / "out")["case6"]["status"] == "ok"
    assert min(overlaps(read_volume(tmp_path / "out/case6.nii.gz").data, truth.data)) > 0.97
