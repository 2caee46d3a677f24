"""One real scan, saved in ways that people have reported to other projects."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from support import dice
from torch.testing import assert_close

from torchmpam import InputError, read_volume, write_volume
from torchmpam.io import find_cases
from torchmpam.runs.evaluation import evaluate, pair_cases
from torchmpam.training import DataConfig, ScanDataModule


@pytest.fixture
def files(shared):
    return shared / "data/field-files"


def is_the_scan(read, files):
    scan = read_volume(files / "scan.nii.gz")
    pair = torch.stack([read.sample(scan.points()).flatten(), scan.data.flatten()])
    return sorted(read.shape) == sorted(scan.shape) and pair.corrcoef()[0, 1] > 0.9999


def the_label(folder, **options):
    data = ScanDataModule(DataConfig(str(folder / "images"), str(folder / "labels"), **options))
    return data.read(data.cases[0])[1].classes


@pytest.mark.parametrize("kind", ["clean", "multiframe", "localiser", "no-preamble"])
def test_dicom_is_the_scan(files, kind):
    assert is_the_scan(read_volume(files / kind), files)


def test_cut_files_are_named(files):
    with pytest.raises(InputError, match="12 "):
        read_volume(files / "cut-files")


@pytest.mark.parametrize(("kind", "count"), [("two-phases", 2), ("nested", 3)])
def test_each_volume_is_a_case(files, kind, count):
    cases = find_cases([files / kind])
    assert len(cases) == count
    assert all(is_the_scan(read_volume(sources), files) for sources in cases.values())


def test_a_mask_lies_on_a_scan_of_two_forms_in_both_libraries(files, tmp_path):
    path, out = files / "two-forms/scan.nii.gz", tmp_path / "mask.nii.gz"
    scan = read_volume(path)
    write_volume(scan.with_data(scan.data > scan.data.mean()), out, like=path)
    assert np.allclose(nib.load(out).affine, nib.load(path).affine)
    theirs, ours = sitk.ReadImage(path), sitk.ReadImage(out)
    assert_close(*([*each.GetOrigin(), *each.GetSpacing(), *each.GetDirection()] for each in (theirs, ours)))


def test_ignored_voxels_are_neither_organ_nor_background(files):
    folder = files / "ignore-label"
    assert [row.scores.dice for row in evaluate(pair_cases(folder / "predictions", folder / "labelsTr"))] == [1, 1]
    data = ScanDataModule(DataConfig(str(folder)))
    assert dice(data.read_drawn(data.cases[0])[1].classes, read_volume(files / "labels.nii.gz")) > 0.93


def test_an_empty_reference_gets_a_row(files):
    folder = files / "empty-reference"
    first, second = (
        row.scores for row in evaluate(pair_cases(folder / "predictions", folder / "references", ["1", "2"]))
    )
    assert first.dice == 1
    assert np.isnan(second.dice)


def test_a_label_whose_header_disagrees_is_refused(files):
    with pytest.raises(InputError, match="headers disagree by up to 8 mm"):
        the_label(files / "label-elsewhere")


@pytest.mark.parametrize(("kind", "labels"), [("segment-names", ("tête",)), ("voxel-mesh", ())])
def test_labels_of_other_programs_are_read(files, kind, labels):
    truth = read_volume(files / "labels.nii.gz")
    assert dice(the_label(files / kind, labels=labels), truth.with_data(truth.data == 1) if labels else truth) > 0.99
