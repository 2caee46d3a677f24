"""The formats in which a result's labels are written."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from torchmpam.errors import InputError, listed
from torchmpam.geometry.volume import Volume
from torchmpam.io import dicom, nrrd
from torchmpam.io.files import replacing
from torchmpam.io.grids import Voxels
from torchmpam.io.segments import Segment
from torchmpam.io.volumes import Source, write_volume

SUFFIXES = {"rtstruct": ".rtstruct.dcm", "dicom-seg": ".seg.dcm", "seg.nrrd": ".seg.nrrd", "nifti": ".nii.gz"}
"""By format, in the order in which they are written. Of a case's several files, the newest is the one that is read."""

_DICOM_WRITERS = {"dicom-seg": dicom.write_seg, "rtstruct": dicom.write_rtstruct}


def check_formats(formats: Sequence[str], scans: Sequence[Source]) -> None:
    if unknown := [name for name in formats if name not in SUFFIXES] or not formats:
        raise InputError(f"the formats must be some of {listed([*SUFFIXES])}, got {unknown}")
    others = [str(scan) for scan in scans if not isinstance(scan, dicom.Series)]
    needy = [name for name in formats if name in _DICOM_WRITERS]
    if needy and others:
        raise InputError(
            f"{' and '.join(needy)} must refer to a DICOM series, which these scans are not: {listed(others)}; "
            "give their DICOM, or choose another --format"
        )
    if needy and not find_spec("highdicom"):
        raise InputError("DICOM results need the highdicom package; run: pip install highdicom")


def write_labels(labels: Volume, segments: Sequence[Segment], scan: Source, format: str, path: Path) -> None:
    """Labels on the grid of a scan, whole or not at all."""
    if format == "nifti":
        write_volume(labels, path, like=scan)
        return
    voxels = Voxels(np.asarray(labels), labels.affine.numpy())
    with replacing(path) as scratch:
        if format == "seg.nrrd":
            nrrd.write_segments(voxels, segments, scratch)
        else:
            assert isinstance(scan, dicom.Series)
            _DICOM_WRITERS[format](voxels, segments, scan, scratch)
