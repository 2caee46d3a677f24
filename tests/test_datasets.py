import csv
import json

import pytest

from torchmpam import InputError
from torchmpam.io import Organ, read_dataset
from torchmpam.io.folders import find_cases
from torchmpam.io.tables import write_table


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def listed(dataset):
    return [(case.name, [path.name for path in case.images], case.label.name) for case in dataset.cases]


def test_a_decathlon_folder_keeps_its_order(tmp_path):
    training = [{"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"} for name in "ba"]
    description = {"modality": {"0": "CT"}, "labels": {"0": "background", "2": "Left Kidney"}, "training": training}
    (tmp_path / "dataset.json").write_text(json.dumps(description), encoding="utf-8-sig")
    dataset = read_dataset(tmp_path)
    assert ([case.name for case in dataset.cases], dataset.modalities) == (["b", "a"], ("CT",))
    assert Organ(["left-kidney", "7"], dataset.names).values() == [2, 7]
    with pytest.raises(InputError, match=r"no label 'liver'; choose from .*Left Kidney"):
        Organ(["liver"], dataset.names).values()


def test_an_nnunet_folder_has_channels_and_regions_and_strays_are_ignored(tmp_path):
    touch(tmp_path, "imagesTr/a_0001.nii.gz", "imagesTr/a_0000.nii.gz", "labelsTr/a.nii.gz")
    touch(tmp_path, "imagesTr/._a_0000.nii.gz", "imagesTr/Thumbs.db")
    description = {"channel_names": {"0": "T1", "1": "T2"}, "labels": {"background": 0, "whole": [1, 2]}}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    dataset = read_dataset(tmp_path)
    assert listed(dataset) == [("a", ["a_0000.nii.gz", "a_0001.nii.gz"], "a.nii.gz")]
    assert Organ(["whole"], dataset.names).values() == [1, 2]


def test_plain_folders_pair_by_name_in_any_format(tmp_path):
    touch(tmp_path, "scans/p_0000.nrrd", "scans/P_0001.NII", "masks/p_0000.seg.nrrd", "masks/p_0001.stl")
    assert sorted(listed(read_dataset(tmp_path / "scans", tmp_path / "masks"))) == [
        ("P_0001", ["P_0001.NII"], "p_0001.stl"),
        ("p_0000", ["p_0000.nrrd"], "p_0000.seg.nrrd"),
    ]
    touch(tmp_path, "scans/extra.nii")
    with pytest.raises(InputError, match="no label for extra"):
        read_dataset(tmp_path / "scans", tmp_path / "masks")


@pytest.mark.parametrize(
    "text",
    [
        "image,label\nct/a.nii,m/a.nii\n",
        "\ufeffMy cases;;\r\n\r\nID;Label ;IMAGE\r\n;;\r\n7;m\\a.nii; ct\\a.nii\r\n;;\r\n",
        '"Image path"\t"Label path"\n"ct/a.nii"\t"m/a.nii"',
        "Images and labels, 2024\nimage, label\nct/a.nii, m/a.nii\n",
        "Image list,Labels of 2024\n\nimage,label\nct/a.nii,m/a.nii\n",
    ],
)
def test_a_csv_is_read_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "pairs.csv").write_bytes(text.encode())
    (case,) = read_dataset(tmp_path / "pairs.csv").cases
    assert (case.images, case.label) == ((tmp_path / "ct/a.nii",), tmp_path / "m/a.nii")


@pytest.mark.parametrize(("text", "cause"), [("a.nii,b.nii", "no header"), ("image,label\n\na.nii,", "line 3")])
def test_a_doubtful_csv_is_refused(tmp_path, text, cause):
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_dataset(tmp_path / "pairs.csv")


def test_two_scans_of_one_name_are_refused(tmp_path):
    touch(tmp_path, "a.nii", "A.nrrd")
    with pytest.raises(InputError, match="same case name"):
        find_cases([tmp_path])


def test_text_in_a_table_stays_text(tmp_path):
    write_table(tmp_path / "out.csv", [["=SUM(A1)", "a,b", -1.5]])
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [["'=SUM(A1)", "a,b", "-1.5"]]


def test_nnunets_list_of_files_is_honoured(tmp_path):
    touch(tmp_path, "raw/t1.nii.gz", "raw/t2.nii.gz", "drawn/x.nii.gz")
    cases = {"p7": {"images": ["raw/t2.nii.gz", "raw/t1.nii.gz"], "label": "drawn/x.nii.gz"}}
    description = {"channel_names": {"0": "T2", "1": "T1"}, "labels": {"background": 0, "a": 1}, "dataset": cases}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    assert listed(read_dataset(tmp_path)) == [("p7", ["t2.nii.gz", "t1.nii.gz"], "x.nii.gz")]
