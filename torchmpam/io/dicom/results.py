"""Writing a label map as DICOM that refers to its scan: a segmentation (SEG), or contours (RTSTRUCT)."""

import warnings
from collections.abc import Iterator, Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from torchmpam.io.dicom.codes import coded
from torchmpam.io.dicom.frames import Frame, open_dataset
from torchmpam.io.dicom.series import Series, is_even
from torchmpam.io.grids import FLIP_LPS, Voxels
from torchmpam.io.segments import Segment

_MAKER, _DESCRIPTION, _SERIES_NUMBER = "torchmpam", "Automatic segmentation, for research only", 9000
_LONGEST_NAME = 64
_NUDGE = np.array([0.013, 0.005])  # In pixels, so that no cut to a hole passes exactly through one's centre.
# These must be present, though they may be empty; anonymisers often remove them.
_REQUIRED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "ReferringPhysicianName"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber", "PositionReferenceIndicator"),
)


def write_seg(labels: Voxels, segments: Sequence[Segment], scan: Series, path: Path) -> None:
    """Binary segments, numbered from 1, on the scan's own frames."""
    import highdicom as hd
    from pydicom.sr.codedict import codes

    sources, numbers = _sources(scan), np.zeros(max(each.value for each in segments) + 1, np.uint16)
    numbers[[each.value for each in segments]] = range(1, len(segments) + 1)
    planes = numbers[np.stack(list(_planes(labels, scan)))]
    if "NumberOfFrames" in (first := next(iter(sources.values()))) and len(sources) == 1:
        planes, own = np.zeros((int(first.NumberOfFrames), *planes.shape[1:]), planes.dtype), planes
        planes[[frame.number[1] for frame in scan.frames]] = own
    algorithm = hd.AlgorithmIdentificationSequence(_MAKER, codes.DCM.ArtificialIntelligence, version("torchmpam"))

    def described(number: int, segment: Segment) -> Any:
        (kind, side), category = coded(segment.name), codes.SCT.AnatomicalStructure
        colour = hd.color.CIELabColor.from_rgb(*(round(255 * part) for part in segment.colour))
        item = hd.seg.SegmentDescription(
            number, _text(segment.name), category, kind, "AUTOMATIC", algorithm, display_color=colour
        )
        if side:
            item.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [_code(side)]
        return item

    with warnings.catch_warnings(action="ignore"):  # Of the source's own values, and of an empty result.
        result = hd.seg.Segmentation(
            list(sources.values()),
            planes,
            "BINARY",
            [described(number, each) for number, each in enumerate(segments, 1)],
            series_instance_uid=hd.UID(),
            series_number=_SERIES_NUMBER,
            sop_instance_uid=hd.UID(),
            instance_number=1,
            manufacturer=_MAKER,
            manufacturer_model_name=_MAKER,
            software_versions=version("torchmpam"),
            device_serial_number="0",
            series_description=_DESCRIPTION,
            content_label="AUTOMATIC",
            specific_character_set="ISO_IR 192",
        )
    result.save_as(path, enforce_file_format=True)


def write_rtstruct(labels: Voxels, segments: Sequence[Segment], scan: Series, path: Path) -> None:
    """A contour for each piece on each frame. A hole is joined to its piece's outline, which all programs read."""
    import highdicom as hd
    from pydicom import uid

    sources, now = _sources(scan), datetime.now()
    first, contours = next(iter(sources.values())), {each.value: list[Any]() for each in segments}
    space = first.FrameOfReferenceUID

    def image(frame: Frame) -> Any:
        source = sources[frame.path]
        item = _item(ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID)
        item.update({"ReferencedFrameNumber": frame.number[1] + 1} if "NumberOfFrames" in source else {})
        return item

    for frame, plane in zip(scan.frames, _planes(labels, scan), strict=True):
        for value in np.unique(plane[plane > 0]).tolist():
            for outline in _outlines(plane == value):
                contour = _item(ContourImageSequence=[image(frame)], ContourGeometricType="CLOSED_PLANAR")
                contour.NumberOfContourPoints = len(outline)
                contour.ContourData = (frame.position + outline @ frame.plane.steps).round(3).ravel().tolist()
                contours[value].append(contour)

    with warnings.catch_warnings(action="ignore"):
        result = hd.SOPClass(
            first.StudyInstanceUID,
            *(hd.UID(), _SERIES_NUMBER + 1, hd.UID(), uid.RTStructureSetStorage, 1, "RTSTRUCT", _MAKER),
            transfer_syntax_uid=uid.ImplicitVRLittleEndian,  # An explicit one limits a contour to 64 kB.
            series_description=_DESCRIPTION,
            manufacturer_model_name=_MAKER,
            software_versions=version("torchmpam"),
            specific_character_set="ISO_IR 192",
        )
        result.copy_patient_and_study_information(first)
    series = _item(SeriesInstanceUID=first.SeriesInstanceUID, ContourImageSequence=list(map(image, scan.frames)))
    study = _item(ReferencedSOPClassUID="1.2.840.10008.3.1.2.3.1", ReferencedSOPInstanceUID=first.StudyInstanceUID)
    study.RTReferencedSeriesSequence = [series]
    for keyword in ("ContentDate", "ContentTime"):
        result.pop(keyword, None)
    result.update(
        _item(
            OperatorsName="",
            FrameOfReferenceUID=space,
            PositionReferenceIndicator=first.PositionReferenceIndicator,
            StructureSetLabel=_MAKER,
            StructureSetDate=f"{now:%Y%m%d}",
            StructureSetTime=f"{now:%H%M%S}",
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_item(FrameOfReferenceUID=space, RTReferencedStudySequence=[study])],
            StructureSetROISequence=[_region(each, space) for each in segments],
            ROIContourSequence=[_outlined(each, contours[each.value]) for each in segments],
            RTROIObservationsSequence=list(map(_observation, segments)),
        )
    )
    result.save_as(path, enforce_file_format=True)


def _sources(scan: Series) -> dict[Path, Any]:
    """Each file's header, in the frames' order."""
    from pydicom import uid

    sources = {path: open_dataset(path, defer_size=1024) for path in dict.fromkeys(each.path for each in scan.frames)}
    first = next(iter(sources.values()))
    study, space = (
        first.get(keyword) or uid.generate_uid(entropy_srcs=[keyword, *scan.frames[0].series])
        for keyword in ("StudyInstanceUID", "FrameOfReferenceUID")
    )
    for source in sources.values():
        source.decode()
        source.update({keyword: None for keyword in _REQUIRED if keyword not in source})
        source.StudyInstanceUID, source.FrameOfReferenceUID = study, space
        source.SpecificCharacterSet = "ISO_IR 192"
        if "NumberOfFrames" not in source and not source.get("SliceThickness"):
            source.SliceThickness = round(np.linalg.norm(scan.frames[1].position - scan.frames[0].position), 4)
    return sources


def _planes(labels: Voxels, scan: Series) -> Iterator[np.ndarray]:
    """``(rows, columns)`` on each frame. The labels are on the grid that the series was read to."""
    from scipy import ndimage

    if is_even(scan.frames):
        yield from labels.array.T
        return
    for frame in scan.frames:
        *shift, height, _ = np.linalg.solve(labels.affine, FLIP_LPS @ [*frame.position, 1])
        yield ndimage.shift(labels.array[..., round(height)], -np.round(shift), order=0).T


def _outlines(mask: np.ndarray) -> Iterator[np.ndarray]:
    """``(N, 2)`` columns and rows, halfway between the pixels inside and outside."""
    from contourpy import contour_generator
    from scipy import ndimage
    from scipy.spatial import KDTree

    ((rows, columns),) = ndimage.find_objects(mask.view(np.uint8))
    filled: Any = contour_generator(z=np.pad(mask[rows, columns], 1), fill_type="OuterOffset").filled(0.5, 2)
    for points, offsets in zip(*filled, strict=True):
        outline, *holes = (ring[:-1] for ring in np.split(points, offsets[1:-1]))
        for hole in holes:
            distances, nearest = KDTree(outline).query(hole)
            start, cut = distances.argmin(), nearest[distances.argmin()]
            outline = np.concatenate([outline[: cut + 1], hole[start:], hole[: start + 1], outline[cut:]])
        is_corner = (2 * outline != np.roll(outline, 1, 0) + np.roll(outline, -1, 0)).any(1)
        yield outline[is_corner] + np.array([columns.start, rows.start]) - 1 + _NUDGE


def _region(segment: Segment, space: str) -> Any:
    region = _item(ROINumber=segment.value, ROIName=_text(segment.name), ReferencedFrameOfReferenceUID=space)
    region.ROIGenerationAlgorithm = "AUTOMATIC"
    return region


def _outlined(segment: Segment, contours: list[Any]) -> Any:
    colour = [round(255 * part) for part in segment.colour]
    item = _item(ReferencedROINumber=segment.value, ROIDisplayColor=colour)
    item.update({"ContourSequence": contours} if contours else {})
    return item


def _observation(segment: Segment) -> Any:
    item = _item(ObservationNumber=segment.value, ReferencedROINumber=segment.value, ROIInterpreter="")
    kind, side = coded(segment.name)
    item.RTROIInterpretedType, item.RTROIIdentificationCodeSequence = "ORGAN", [_code(kind)]
    if side:
        item.RTROIIdentificationCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [_code(side)]
    return item


def _code(code: Any) -> Any:
    return _item(CodeValue=code.value, CodingSchemeDesignator=code.scheme_designator, CodeMeaning=code.meaning)


def _text(name: str) -> str:
    """A backslash would split the value."""
    return " ".join(name.replace("\\", "/").split()).encode()[:_LONGEST_NAME].decode(errors="ignore")


def _item(**attributes: Any) -> Any:
    from pydicom import Dataset

    item: Any = Dataset()
    item.update(attributes)
    return item
