"""One DICOM file: its frames and where each lies, or why it has none."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

TRAITS = {
    "type": ("FrameType", "ImageType"),
    "echo": ("EchoNumbers", "EffectiveEchoTime", "EchoTime"),
    "phase": ("TemporalPositionIndex", "TemporalPositionIdentifier"),
    "trigger": ("NominalCardiacTriggerDelayTime", "TriggerTime"),
    "b": ("DiffusionBValue",),
    "stack": ("StackID",),
    "acquisition": ("FrameAcquisitionNumber", "AcquisitionNumber"),
}
"""What may tell apart the volumes of one series, and the attributes that hold each."""

LABELS = ("SEG", "RTSTRUCT")
"""The modalities that hold structures."""

_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "CardiacSynchronizationSequence",
    "MREchoSequence",
    "MRDiffusionSequence",
    "MRImageFrameTypeSequence",
    "CTImageFrameTypeSequence",
)
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_UNDEFINED_LENGTH = 0xFFFFFFFF
_BARE_STARTS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")  # A bare data set's first group, in either byte order.


class Plane(NamedTuple):
    """What the frames of one volume share."""

    size: tuple[int, int]
    """Columns and rows."""
    steps: np.ndarray
    """``(2, 3)`` LPS mm to the next column, and to the next row."""

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.steps)
        return normal / np.linalg.norm(normal)

    def matches(self, other: Plane) -> bool:
        """Whether no pixel differs in place by over half its size. Scanners round each frame's cosines anew."""
        drift = np.abs(self.size @ np.abs(self.steps - other.steps)).max()
        return self.size == other.size and bool(drift < np.linalg.norm(self.steps, axis=1).min() / 2)


class Frame(NamedTuple):
    """One slice."""

    path: Path
    number: tuple[int, int]
    """The file's instance number, and this frame's index in the file."""
    series: tuple[str, str]
    """The identifiers of its patient and series. Some converters give each slice a study of its own."""
    series_number: str
    description: str
    plane: Plane
    position: np.ndarray
    """``(3,)`` the first pixel's, in LPS mm."""
    thickness: float
    rescale: tuple[float, float]
    """Slope and intercept."""
    traits: dict[str, Any]
    is_whole: bool
    """Whether the file holds all its pixels."""


class NoFrames(Exception):
    """A sound file that is no part of a scan. The message says what it is."""


class IsLabel(NoFrames):
    """A segmentation, or a planning system's contours."""


def is_dicom(path: Path) -> bool:
    """Whether a file begins as DICOM does, with or without the preamble."""
    with path.open("rb") as file:
        head = file.read(132)
    return head[128:] == b"DICM" or (head.startswith(_BARE_STARTS) and 0 in head[2:4] and 0 in head[6:8])


def open_dataset(path: Path, defer_size: int | None = None) -> Any:
    """A file's data set. One that was stored bare gets the transfer syntax that it turns out to be in."""
    import pydicom
    from pydicom import uid

    dataset = pydicom.dcmread(path, defer_size=defer_size, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return dataset


def read_frames(path: Path) -> list[Frame]:
    """A file's frames, from its header alone. Any error but :class:`NoFrames` means that the file is damaged."""
    with warnings.catch_warnings(action="ignore"):  # Real files break the rules on values that nothing here needs.
        dataset = open_dataset(path, defer_size=1024)
        _check_kind(dataset)
        return frames_of(dataset, path)


def frames_of(dataset: Any, path: Path) -> list[Frame]:
    shared = _macros(dataset.get("SharedFunctionalGroupsSequence") or [{}], 0)
    own, is_whole = dataset.get("PerFrameFunctionalGroupsSequence"), _is_whole(dataset, path)
    return [
        _frame(path, index, [*(_macros(own, index) if own else []), *shared, dataset], is_whole)
        for index in range(int(dataset.get("NumberOfFrames") or 1))
    ]


def _check_kind(dataset: Any) -> None:
    kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.SOPClassUID
    if dataset.get("Modality") in LABELS:
        raise IsLabel
    if dataset.get("Modality") == "RTDOSE":
        raise NoFrames("a dose")
    if "BitsAllocated" not in dataset:
        # A class that is unknown may be a maker's own, or a known one whose identifier was cut.
        is_known_other = kind.type == "SOP Class" and "Image" not in kind.name
        if is_known_other or (kind.type != "SOP Class" and "SeriesInstanceUID" in dataset):
            raise NoFrames("not an image")
        raise EOFError
    if dataset.get("SamplesPerPixel", 1) != 1 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        raise NoFrames("a colour image")
    for word, kind in (("LOCALIZER", "a localiser"), ("MOSAIC", "a mosaic, which dcm2niix can unpack")):
        if word in (dataset.get("ImageType") or ()):
            raise NoFrames(kind)


def _is_whole(dataset: Any, path: Path) -> bool:
    """pydicom leaves out compressed pixels that end early, and does not look at deferred plain ones."""
    elements = [dataset.get_item(keyword, keep_deferred=True) for keyword in _PIXELS if keyword in dataset]
    is_inflated = dataset.file_meta.TransferSyntaxUID == "1.2.840.10008.1.2.1.99"
    return any(
        is_inflated or each.length == _UNDEFINED_LENGTH or each.value_tell + each.length <= path.stat().st_size
        for each in elements
    )


def _macros(groups: Any, index: int) -> list[Any]:
    return [macro[0] for keyword in _GROUPS if (macro := groups[index].get(keyword))]


def _frame(path: Path, index: int, sources: list[Any], is_whole: bool) -> Frame:
    """``sources`` are the data sets that may describe it, the most particular first."""

    def value(*keywords: str, default: Any = None) -> Any:
        found = (source.get(keyword) for keyword in keywords for source in sources)
        return next((each for each in found if each not in (None, "")), default)

    position, cosines, spacing = map(value, ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"))
    if not (position and cosines and spacing):
        raise NoFrames("an image with no position in the patient") if is_whole else EOFError
    steps = np.array(cosines, float).reshape(2, 3) * np.array(spacing, float)[::-1, None]
    if not np.linalg.norm(np.cross(*steps)) > 0:
        raise NoFrames("an image with no position in the patient")
    plane, position = Plane((int(value("Columns")), int(value("Rows"))), steps), np.array(position, float)
    if len(sources) == 1:  # Older files of several frames give only the first one's position.
        position = position + index * float(value("SpacingBetweenSlices", "SliceThickness", default=0)) * plane.normal
    return Frame(
        path,
        number=(int(value("InstanceNumber", default=0)), index),
        series=(str(value("PatientID")), str(value("SeriesInstanceUID"))),
        series_number=str(int(value("SeriesNumber", default=0))),
        description=str(value("SeriesDescription", default="")),
        plane=plane,
        position=position,
        thickness=float(value("SliceThickness", default=0)),
        rescale=(float(value("RescaleSlope", default=1)), float(value("RescaleIntercept", default=0))),
        traits={trait: _sortable(value(*keywords, default=0)) for trait, keywords in TRAITS.items()},
        is_whole=is_whole,
    )


def _sortable(value: Any) -> tuple[float, str]:
    return (float(value), "") if isinstance(value, int | float) else (0.0, str(value))
