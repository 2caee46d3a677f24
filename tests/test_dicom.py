import logging
import shutil
import subprocess

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from pydicom import uid
from support import pose
from torch.testing import assert_close

from torchmpam import InputError, Volume, read_volume
from torchmpam.io import find_cases

LPS = np.diag([-1.0, -1, 1, 1])


@pytest.fixture
def scan():
    affine = pose(dtype=torch.float64) @ torch.tensor([1.5, 2.0, 3.0, 1.0], dtype=torch.float64).diag()
    return Volume(torch.randint(-500, 500, (36, 34, 8)).float(), affine)


def slices(scan, heights=None, **tags):
    """A CT series, with a slice at each height along the scan's last axis."""
    affine, shared = LPS @ scan.affine.numpy(), {"SeriesInstanceUID": "1.2.3", "StudyInstanceUID": "1.2"} | tags
    for index, height in enumerate(range(scan.shape[2]) if heights is None else heights):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.SOPInstanceUID = uid.CTImageStorage, uid.generate_uid()
        dataset.Modality, dataset.InstanceNumber, dataset.SeriesNumber = "CT", index + 1, 1
        dataset.ImageType, dataset.SliceThickness = ["ORIGINAL", "PRIMARY", "AXIAL"], 3
        dataset.ImagePositionPatient = (affine @ [0, 0, height, 1])[:3].round(6).tolist()
        dataset.ImageOrientationPatient = (affine[:3, :2] / scan.spacing[:2].numpy()).T.ravel().round(9).tolist()
        dataset.PixelSpacing = scan.spacing[[1, 0]].round(decimals=6).tolist()
        dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1024
        dataset.set_pixel_data((np.asarray(scan)[..., index].T + 1024).astype(np.uint16), "MONOCHROME2", 16)
        dataset.update(shared)
        yield dataset


def save(datasets, folder, prefix="IM"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(datasets):
        dataset.save_as(folder / f"{prefix}{index * 7 % 23:03}", enforce_file_format=True)
    return folder


def assert_samples_alike(read, scan):
    assert sorted(read.shape) == sorted(scan.shape)
    assert_close(read.sample(scan.points(), "nearest"), scan.data, atol=0.01, rtol=0)


def test_a_series_is_what_dcm2niix_makes_of_it(scan, tmp_path):
    import dcm2niix

    folder = save(slices(scan), tmp_path / "series")
    subprocess.run([dcm2niix.bin, "-f", "theirs", "-o", tmp_path, folder], check=True, capture_output=True)
    assert_samples_alike(read_volume(folder), read_volume(tmp_path / "theirs.nii"))
    assert_samples_alike(read_volume(folder), scan)


@pytest.mark.parametrize("compressor", ["RLE", "JPEG", "JPEG2000"])
def test_compressed_pixels_are_read(scan, tmp_path, compressor):
    datasets = list(slices(scan))
    for dataset in datasets:
        if compressor == "RLE":
            dataset.compress(uid.RLELossless)
            continue
        writer = sitk.ImageFileWriter()
        writer.SetFileName(str(tmp_path / "coded.dcm"))
        writer.SetUseCompression(True)
        writer.SetCompressor(compressor)
        writer.Execute(sitk.GetImageFromArray(dataset.pixel_array))
        coded = pydicom.dcmread(tmp_path / "coded.dcm")
        dataset["PixelData"], dataset.file_meta.TransferSyntaxUID = (
            coded["PixelData"],
            coded.file_meta.TransferSyntaxUID,
        )
    assert datasets[0].file_meta.TransferSyntaxUID.is_compressed
    assert_samples_alike(read_volume(save(datasets, tmp_path / "series")), scan)


def test_an_enhanced_file_from_highdicom_is_read(scan, tmp_path):
    from highdicom.legacy import LegacyConvertedEnhancedCTImage

    tags = dict.fromkeys(["PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"], "")
    tags |= {"StudyID": "1", "StudyDate": "20200101", "StudyTime": "120000", "ReferringPhysicianName": ""}
    datasets = list(slices(scan, FrameOfReferenceUID="1.4", Manufacturer="", **tags))
    LegacyConvertedEnhancedCTImage(datasets[::-1], "1.2.9", 1, "1.2.9.1", 1).save_as(tmp_path / "all.dcm")
    assert_samples_alike(read_volume(tmp_path), scan)


def test_uneven_slices_are_resampled(scan, tmp_path):
    heights = torch.tensor([0, 1, 2, 3, 3.5, 4, 4.5, 5])
    read = read_volume(save(slices(scan.with_data((100 * heights).expand(scan.shape)), heights.tolist()), tmp_path))
    expected = 100 * (read.points().double() - scan.affine[:3, 3]) @ scan.affine[:3, 2] / 9
    assert_close(read.data.double(), expected, atol=0.6, rtol=0)


def test_copies_and_localisers_are_left_out_with_their_reason(scan, tmp_path, caplog):
    shutil.copytree(save(slices(scan), tmp_path / "P1"), tmp_path / "P1/backup")
    save(slices(scan, [40], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), tmp_path / "P1", "SC")
    with caplog.at_level(logging.WARNING, "torchmpam"):
        (sources,) = find_cases([tmp_path]).values()
    assert_samples_alike(read_volume(sources), scan)
    assert "8 file(s), each a copy" in caplog.text
    assert "1 file(s), each a localiser: P1/SC000" in caplog.text


def test_a_name_does_not_change_when_another_patient_is_added(scan, tmp_path):
    save(slices(scan), tmp_path / "P1/DICOM")
    assert list(find_cases([tmp_path])) == ["P1"]
    save(slices(scan, SeriesInstanceUID="1.2.4"), tmp_path / "P2/DICOM")
    save(slices(scan, SeriesInstanceUID="1.2.5", SeriesNumber=7), tmp_path / "P2/DICOM", "B")
    assert sorted(find_cases([tmp_path])) == ["P1", "P2_series1", "P2_series7"]


def test_a_file_that_was_cut_is_named(scan, tmp_path):
    path = save(slices(scan), tmp_path) / "IM000"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="IM000"):
        read_volume(tmp_path)
