"""DICOM, through pydicom: from a tree of files to series, and from a series to its voxels."""

from torchmpam.io.dicom.frames import is_dicom
from torchmpam.io.dicom.series import Series
from torchmpam.io.dicom.tree import find_series, only_series
from torchmpam.io.dicom.voxels import read

__all__ = ["Series", "find_series", "is_dicom", "only_series", "read"]
