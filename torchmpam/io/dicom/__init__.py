"""DICOM: from a tree of files to series and their labels, from a series to its voxels, and results back."""

from torchmpam.io.dicom.drawings import drawing, is_contours, segments
from torchmpam.io.dicom.frames import is_dicom
from torchmpam.io.dicom.pairing import SUFFIXES, find_labels, paired
from torchmpam.io.dicom.results import write_rtstruct, write_seg
from torchmpam.io.dicom.series import Series
from torchmpam.io.dicom.tree import find_series, only_series
from torchmpam.io.dicom.voxels import read

__all__ = [
    "SUFFIXES",
    "Series",
    "drawing",
    "find_labels",
    "find_series",
    "is_contours",
    "is_dicom",
    "only_series",
    "paired",
    "read",
    "segments",
    "write_rtstruct",
    "write_seg",
]
