"""Results in other programs' formats: read back by those programs, and by us as labels."""

import subprocess

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from pydicom import uid
from support import dice, oblique_grid, pose, run, table
from test_dicom import save, slices

from torchmpam import Volume, read_volume, write_volume
from torchmpam.geometry.resampling import resample_mask
from torchmpam.io import Organ, find_cases, read_mask
from torchmpam.io.results import SUFFIXES, write_labels
from torchmpam.io.segments import Segment
from torchmpam.training import DataConfig, ScanDataModule

SEGMENTS = [Segment("myocardium", 2), Segment("left kidney", 3), Segment("tête", 7), Segment("absent", 9)]
PATIENT = {
    "PatientName": "Müller^Zoë",
    "SpecificCharacterSet": "ISO_IR 100",
    "PatientID": "P-4711",
    "FrameOfReferenceUID": "1.2.9",
}


def drawn(scan):
    """A tube with an island in it, and two blocks."""
    x, y, _ = torch.meshgrid(*map(torch.arange, scan.shape), indexing="ij")
    radii, labels = ((x - 14) ** 2 + (y - 15) ** 2).sqrt(), torch.zeros(scan.shape, dtype=torch.uint8)
    labels[(radii < 11) & (radii > 7) | (radii < 2.5)] = 2
    labels[28:, :6], labels[28:34, 20:30, 2:4], labels[..., -1] = 3, 7, 0
    return scan.with_data(labels)


def enhanced(datasets):
    """The slices as one file, with its frames out of order."""
    order = np.random.default_rng(0).permutation(len(datasets := list(datasets)))
    whole, item = datasets[0], pydicom.Dataset
    pixels = np.stack([datasets[n].pixel_array for n in order])

    def group(source, **macros):
        made = item()
        for name, keywords in macros.items():
            setattr(made, name, [item({source[key].tag: source[key] for key in keywords})])
        return made

    whole.PerFrameFunctionalGroupsSequence = [
        group(datasets[n], PlanePositionSequence=["ImagePositionPatient"]) for n in order
    ]
    macros = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    }
    whole.SharedFunctionalGroupsSequence = [group(whole, **macros)]
    del whole.ImagePositionPatient, whole.ImageOrientationPatient, whole.PixelSpacing
    whole.SOPClassUID = uid.EnhancedCTImageStorage
    whole.set_pixel_data(pixels, "MONOCHROME2", 16)
    return [whole]


@pytest.fixture(params=["oblique", "feet first", "multi-frame", "uneven"])
def written(request, tmp_path):
    turn = (0, torch.pi, 0) if request.param == "feet first" else (0.2, -0.1, 0.3)
    scan = Volume(
        torch.zeros(36, 34, 8), pose(turn, dtype=torch.float64) @ torch.tensor([1.5, 2, 3, 1]).double().diag()
    )
    datasets = slices(scan, [0, 1, 2, 3, 4, 6, 8, 10] if request.param == "uneven" else None, **PATIENT)
    save(enhanced(datasets) if request.param == "multi-frame" else datasets, tmp_path / "scan")
    ((series,),) = find_cases([tmp_path / "scan"]).values()
    labels = drawn(read_volume(series))
    for format, suffix in SUFFIXES.items():
        write_labels(labels, SEGMENTS, series, format, tmp_path / f"out/a{suffix}")
    return request.param, labels


def test_each_format_reads_back_as_the_labels(written, tmp_path):
    kind, labels = written
    for suffix in (".seg.nrrd", ".seg.dcm", ".rtstruct.dcm"):
        for segment in SEGMENTS[:3]:
            mask = read_mask(tmp_path / f"out/a{suffix}", Organ([segment.name]), labels)
            assert dice(mask, labels.data == segment.value) >= (0.9 if kind == "uneven" else 1)
        assert not read_mask(tmp_path / f"out/a{suffix}", Organ(["absent"]), labels).data.any()


def test_other_programs_read_the_same(written, tmp_path, program):
    (kind, labels), out = written, tmp_path / "out"
    assert torch.equal(torch.from_numpy(sitk.GetArrayFromImage(sitk.ReadImage(out / "a.seg.nrrd")).T), labels.data)
    if kind == "uneven":  # Neither program reads uneven slices.
        return
    words = "--inputDICOM", out / "a.seg.dcm", "--outputDirectory", tmp_path, "--outputType", "nifti"
    subprocess.run([program("segimage2itkimage"), *words], check=True, capture_output=True)
    words = "--input", out / "a.rtstruct.dcm", "--fixed", out / "a.nii.gz", "--output-prefix", tmp_path / "contours"
    subprocess.run(
        [program("plastimatch"), "convert", *words, "--prefix-format", "nii"], check=True, capture_output=True
    )
    for number, segment in enumerate(SEGMENTS[:2], 1):
        for path in (tmp_path / f"{number}.nii.gz", tmp_path / f"contours/{segment.name}.nii"):
            assert dice(resample_mask(read_volume(path), labels), labels.data == segment.value) >= 0.97, path


def test_dicom_results_are_valid_coded_automatic_and_the_patients(written, tmp_path, program):
    seg, contours = (pydicom.dcmread(tmp_path / f"out/a{suffix}") for suffix in (".seg.dcm", ".rtstruct.dcm"))
    for each in (seg, contours):
        report = subprocess.run([program("dciodvfy"), each.filename], capture_output=True).stderr.decode(
            errors="replace"
        )
        assert not [line for line in report.splitlines() if line.startswith("Error")]
        assert (each.PatientName, each.FrameOfReferenceUID, each.StudyInstanceUID) == ("Müller^Zoë", "1.2.9", "1.2")
    kinds = [each.SegmentedPropertyTypeCodeSequence[0] for each in seg.SegmentSequence]
    assert [each.CodeValue for each in kinds] == ["74281007", "64033007", "85756007", "85756007"]
    assert kinds[1].SegmentedPropertyTypeModifierCodeSequence[0].CodeMeaning == "Left"
    assert (
        seg.SegmentSequence[0].SegmentAlgorithmType
        == contours.StructureSetROISequence[0].ROIGenerationAlgorithm
        == "AUTOMATIC"
    )


def test_a_planning_systems_export_is_a_data_set_and_a_reference(tmp_path, capsys):
    scan = Volume(
        torch.zeros(36, 34, 8), oblique_grid().affine[:, 3] * torch.eye(4)[3] + torch.tensor([2.0, 2, 3, 0]).diag()
    )
    for n, format in enumerate(["rtstruct", "dicom-seg"]):
        folder = save(slices(scan, SeriesInstanceUID=f"1.2.{n}", **PATIENT), tmp_path / f"export/patient{n}")
        ((series,),) = find_cases([folder]).values()
        labels = drawn(read_volume(series))
        write_labels(labels, SEGMENTS[:3], series, format, folder / "RS.1.dcm")
        write_volume(labels, tmp_path / f"predictions/patient{n}.nii.gz")
    contours = pydicom.dcmread(path := tmp_path / "export/patient0/RS.1.dcm")
    contours.StructureSetROISequence[2].ROIName, contours.RTROIObservationsSequence[2].RTROIInterpretedType = (
        "PTV",
        "PTV",
    )
    contours.save_as(path)
    data = ScanDataModule(DataConfig(str(tmp_path / "export")))
    assert [each.identity()[0] for each in data.structures] == ["myocardium", "left kidney", "tête"]
    for case in data.cases:
        assert torch.equal(data.read(case)[1].of(0).mask.data, labels.data == 2)
    write_labels(labels, SEGMENTS[:3], series, "seg.nrrd", tmp_path / "named/patient0.seg.nrrd")
    assert run("evaluate", tmp_path / "named", tmp_path / "export", "--out", tmp_path / "scores.csv") == 0
    assert [float(row["dice"]) for row in table(tmp_path / "scores.csv")[:2]] == [1, 1]


def test_the_command_writes_every_format_for_dicom_alone_and_no_patients_name(atlas_path, dataset, tmp_path, capsys):
    scan, out = dataset / "imagesTs/case4_0000.nii.gz", tmp_path / "out"
    assert run("segment", atlas_path, scan, "--out", out, "--format", "nifti", "rtstruct") == 1
    assert "must refer to a DICOM series" in capsys.readouterr().err and not out.exists()
    (folder := tmp_path / "case4").mkdir()
    for number, each in enumerate(
        slices(read_volume(scan).to(torch.float32).with_data(read_volume(scan).data.clamp_min(-1024)), **PATIENT)
    ):
        each.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    assert run("segment", atlas_path, folder, "--out", out, "--format", *SUFFIXES) == 0
    for suffix in SUFFIXES.values():
        assert run("evaluate", out / f"case4{suffix}", out, "--out", tmp_path / "scores.csv", "--overwrite") == 0
        assert float(table(tmp_path / "scores.csv")[0]["dice"]) > 0.99
    named = [path.name for path in out.rglob("*") if path.is_file() and b"P-4711" in path.read_bytes()]
    assert sorted(named) == ["case4.rtstruct.dcm", "case4.seg.dcm"]
    assert run("export", out, "--out", tmp_path / "set") == 0
    assert read_volume(tmp_path / "set/imagesTr/case4_0000.nii.gz").same_grid(read_volume(out / "case4.nii.gz"))
