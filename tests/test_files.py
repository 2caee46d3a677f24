import gzip
import shutil

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from support import as_trimesh, bean, oblique_grid, pose, reordered
from torch.testing import assert_close

from torchmpam import InputError, Surface, Volume, read_surface, read_volume, write_surface, write_volume
from torchmpam.geometry import surface_to_mask
from torchmpam.io import Organ, read_mask
from torchmpam.io.files import replacing

LPS = np.diag([-1.0, -1, 1, 1])


@pytest.fixture
def scan():
    affine = pose(dtype=torch.float64) @ torch.tensor([1.5, 2.0, 3.0, 1.0], dtype=torch.float64).diag()
    return Volume(torch.randint(-500, 500, (12, 10, 8)).float(), affine)


def as_itk(scan):
    image, affine = sitk.GetImageFromArray(np.asarray(scan).T.astype(np.int16)), LPS @ scan.affine.numpy()
    image.SetSpacing(scan.spacing.tolist())
    image.SetDirection((affine[:3, :3] / scan.spacing.numpy()).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


def write_series(scan, folder, series="1.2.3", skip=()):
    folder.mkdir(exist_ok=True)
    image, affine, writer = as_itk(scan), LPS @ scan.affine.numpy(), sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    for index in set(range(scan.shape[2])) - set(skip):
        plane = image[:, :, index]
        tags = {
            "0008|0060": "CT",
            "0020|000e": series,
            "0020|0032": "\\".join(f"{value:.6f}" for value in (affine @ [0, 0, index, 1])[:3]),
            "0020|0037": "\\".join(f"{value:.9f}" for value in (affine[:3, :2] / scan.spacing[:2].numpy()).T.ravel()),
        }
        for tag, value in tags.items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"{series}-{index * 5 % 8}"))
        writer.Execute(plane)


def assert_same(read, scan):
    assert_close(read.data, scan.data, atol=0.02, rtol=0)
    assert_close(read.affine, scan.affine, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "name", ["a.nii", "a.b c.NII.GZ", "肝臓.nii.gz", "a.mgz", "a.hdr", "a.NRRD", "a.nhdr", "a.MHA", "a.mhd"]
)
def test_a_scan_is_the_same_in_every_format(scan, tmp_path, name):
    written = tmp_path / name.lower()
    if written.suffix in (".nrrd", ".nhdr", ".mha", ".mhd"):
        sitk.WriteImage(as_itk(scan), written)
    else:
        nib.save(nib.Nifti1Image(np.asarray(scan), scan.affine.numpy()), written)
    assert_same(read_volume(written.rename(tmp_path / name)), scan)


@pytest.mark.parametrize("variant", ["nifti-2", "big-endian", "slope", "fourth axis", "metres", "uint16"])
def test_a_scan_is_the_same_however_nifti_stores_it(scan, tmp_path, variant):
    scan = scan.with_data(scan.data.abs())
    array, affine = np.asarray(scan), scan.affine.numpy()
    image = {
        "nifti-2": lambda: nib.Nifti2Image(array, affine),
        "big-endian": lambda: nib.Nifti1Image(array, affine, nib.Nifti1Header(endianness=">")),
        "slope": lambda: nib.Nifti1Image(array + 1e-3, affine, dtype=np.int16),
        "fourth axis": lambda: nib.Nifti1Image(array[..., None], affine),
        "metres": lambda: nib.Nifti1Image(array, np.diag([1e-3] * 3 + [1]) @ affine),
        "uint16": lambda: nib.Nifti1Image(array.astype(np.uint16), affine),
    }[variant]()
    image.header.set_xyzt_units("meter" if variant == "metres" else "mm")
    nib.save(image, tmp_path / "scan.nii")
    assert_same(read := read_volume(tmp_path / "scan.nii"), scan)
    write_volume(read, tmp_path / "copy.nii.gz", like=tmp_path / "scan.nii")
    assert_close(nib.load(tmp_path / "copy.nii.gz").affine, image.affine, atol=1e-4, rtol=1e-6)


def test_a_dicom_series_is_ordered_by_position_even_with_a_tilted_gantry(scan, tmp_path):
    scan.affine[:3, 2] += 0.2 * scan.affine[:3, 1]
    write_series(scan, tmp_path)
    assert_same(read_volume(tmp_path), scan)


def test_a_doubtful_dicom_folder_is_refused(scan, tmp_path):
    write_series(scan, tmp_path, skip=[3])
    with pytest.raises(InputError, match="missing slices"):
        read_volume(tmp_path)
    write_series(scan, tmp_path, series="1.2.4")
    with pytest.raises(InputError, match="2 DICOM series"):
        read_volume(tmp_path)


@pytest.mark.parametrize("name", ["scan.hdr", "scan.nrrd"])
def test_a_header_without_orientation_is_read_once_it_is_stated(scan, tmp_path, name):
    if name.endswith("nrrd"):
        nrrd.write(str(tmp_path / name), np.asarray(scan), {"spacings": [1.5, 2, 3]})
    else:
        nib.save(nib.AnalyzeImage(np.asarray(scan), np.diag([1.5, 2, 3, 1])), tmp_path / name)
    with pytest.raises(InputError, match="no orientation"):
        read_volume(tmp_path / name)
    assert read_volume(tmp_path / name, "psl").affine[:3, :3].tolist() == [[0, 0, -3], [-1.5, 0, 0], [0, 2, 0]]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("missing", "no such file"),
        ("text", "cannot be read"),
        ("cut", "cannot be read"),
        ("4D", "is 4D"),
        ("2D", "not a 3D scan"),
        ("singular", "singular"),
        ("huge", "over the limit"),
        ("lying", "too short"),
    ],
)
def test_a_bad_scan_is_refused_in_one_line_that_names_it(scan, tmp_path, fault, cause):
    path, shape = tmp_path / "bad.nii.gz", {"4D": (12, 10, 4, 2), "2D": (12, 80)}.get(fault, scan.shape)
    content = nib.Nifti1Image(np.asarray(scan).reshape(shape), np.eye(4)).to_bytes()
    header = nib.Nifti1Header(content[:348])
    header["srow_x"] *= fault != "singular"
    header.set_data_shape({"huge": (9000,) * 3, "lying": (900,) * 3}.get(fault, shape))
    content = gzip.compress(header.binaryblock + content[348:])
    if fault != "missing":
        path.write_bytes({"text": b"hello", "cut": content[:900]}.get(fault, content))
    with pytest.raises(InputError, match=f"^{path}: [^\n]*{cause}[^\n]*$"):
        read_volume(path)


@pytest.mark.parametrize("suffix", [".ply", ".STL", ".obj", ".off", ".vtk", ".vtp"])
def test_a_mesh_keeps_its_place_and_serves_as_a_label(tmp_path, suffix):
    surface, grid, path = bean(), oblique_grid(), tmp_path / f"organ{suffix}"
    write_surface(Surface(surface.vertices, surface.faces.flip(1)), path)
    assert float(read_surface(path).volume()) == pytest.approx(float(surface.volume()), rel=1e-5)
    assert (read_mask(path, grid=grid).data != surface_to_mask(surface, grid).data).sum() <= 1


def test_an_unmarked_mesh_is_lps(tmp_path):
    as_trimesh(bean()).export(tmp_path / "organ.ply")
    assert_close(read_surface(tmp_path / "organ.ply").vertices, bean().vertices * torch.tensor([-1, -1, 1]))


@pytest.mark.parametrize("stored", ["integers", "floats", "255", "other grid"])
def test_a_label_is_the_same_however_it_is_stored(scan, tmp_path, stored):
    truth = scan.with_data(scan.data > 100)
    label = truth.with_data({"floats": truth.data * 0.9999, "255": truth.data.byte() * 255}.get(stored, truth.data))
    write_volume(
        reordered(label.padded(2), (1, 2, 0), {0}) if stored == "other grid" else label, tmp_path / "label.nii"
    )
    organ = Organ(["Left_Kidney"], {"background": (0,), "left kidney": (1,)})
    assert torch.equal(read_mask(tmp_path / "label.nii", organ, scan).data, truth.data)


def test_a_start_of_several_values_needs_a_choice(scan, tmp_path):
    write_volume(scan.with_data(scan.data.sign() + 1), tmp_path / "start.nii")
    with pytest.raises(InputError, match="several non-zero values"):
        read_mask(tmp_path / "start.nii", role="start")
    assert torch.equal(read_mask(tmp_path / "start.nii", Organ([2]), role="start").data, scan.data > 0)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.mhd"])
@pytest.mark.parametrize("fault", ["cut", "lying"])
def test_voxels_that_fall_short_of_their_header_are_refused(scan, tmp_path, name, compressed, fault):
    sitk.WriteImage(as_itk(scan), tmp_path / name, compressed)
    path = max(tmp_path.iterdir(), key=lambda each: each.stat().st_size) if fault == "cut" else tmp_path / name
    content = path.read_bytes()
    path.write_bytes(content[:-300] if fault == "cut" else content.replace(b"12 10 8", b"900 900 900"))
    with pytest.raises(InputError, match=name):
        read_volume(tmp_path / name)


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    (path := tmp_path / "atlas.mpam").write_text("earlier")
    with pytest.raises(InputError, match="No space"), replacing(path) as scratch:
        scratch.write_text("half")
        raise OSError(28, "No space left on device")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_a_mask_of_a_sheared_scan_lies_on_it_in_nibabel_and_in_itk(scan, tmp_path):
    image = nib.Nifti1Image(np.asarray(scan), oblique_grid().affine.numpy())
    image.set_qform(scan.affine.numpy(), 1)
    nib.save(image, path := tmp_path / "scan.nii")
    write_volume(read_volume(path), out := tmp_path / "mask.nii", like=path)
    assert np.allclose(nib.load(out).affine, nib.load(path).affine)
    theirs, ours = (sitk.ReadImage(each).TransformIndexToPhysicalPoint((9, 7, 5)) for each in (path, out))
    assert ours == pytest.approx(theirs)


@pytest.mark.parametrize("encoding", ["raw", "ascii", "gzip", "bzip2"])
def test_nrrd_is_read_in_its_encoding_and_unit(scan, tmp_path, encoding):
    affine = scan.affine.numpy() / 10
    header = {"space": "RAS", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    nrrd.write(str(tmp_path / "a.nrrd"), np.asarray(scan), header | {"space units": ["cm"] * 3, "encoding": encoding})
    assert_same(read_volume(tmp_path / "a.nrrd"), scan)


def test_other_projects_scans_are_read_or_refused_with_their_cause(shared):
    folder = shared / "data" / "formats"
    refused = {"example_nifti2.nii.gz": "4D", "test.mgz": "4D", "SegmentationOverlapping.seg.nrrd": "4D"}
    refused |= dict.fromkeys(["minimal.hdr", "anatomical_analyze.hdr"], "no orientation")
    for path in folder.glob("*/*"):
        if path.name in refused:
            with pytest.raises(InputError, match=refused[path.name]):
                read_volume(path)
        elif path.suffix in (".gz", ".nii", ".mgz", ".nrrd", ".nhdr", ".mha", ".mhd"):
            assert read_volume(path, dtype=None).data.any(), path
    assert_same(read_volume(folder / "derived/anatomical_meters.nii.gz"), read_volume(folder / "nifti/anatomical.nii"))
    assert read_volume(folder / "dicom_series").spacing.tolist() == pytest.approx([0.488281, 0.488281, 2.5])
    left, right = (read_volume(folder / f"nifti/avg152T1_{order}_nifti.nii.gz") for order in ("LR", "RL"))
    assert_close(left.sample(points := 30 * torch.randn(99, 3)), right.sample(points), atol=0.01, rtol=0)


def test_other_projects_meshes_are_read(shared):
    surfaces = {path.name: read_surface(path) for path in (shared / "data/formats/mesh").iterdir()}
    assert float(surfaces["cube.stl"].volume()) == pytest.approx(8)
    assert surfaces["sphere.vtk"].vertices[2, 0] > 0
    assert_close(surfaces["sphere.vtk"].vertices, surfaces["sphere.vtp"].vertices)
    assert all(len(surface.faces) >= 12 for surface in surfaces.values())


def test_slicer_segments_are_chosen_by_name_on_any_layer(shared, tmp_path):
    folder = shared / "data/formats/nrrd"
    plain, layered = (
        folder / "Segmentation.seg.nrrd",
        shutil.copy(folder / "SegmentationOverlapping.seg.nrrd", tmp_path),
    )
    ribs = read_mask(plain, Organ(["RIBS"]), read_volume(folder / "CTChest4.nrrd"))
    assert torch.equal(ribs.data, read_volume(plain).data == 1)
    assert torch.equal(read_mask(layered, Organ(["ribs"])).data, ribs.data)
    assert (read_mask(layered, Organ(["overlapping sphere"])).data & read_volume(plain).data.bool()).any()
