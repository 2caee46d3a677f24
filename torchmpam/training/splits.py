"""Dividing cases between learning and scoring, with each patient's scans on one side."""

from collections.abc import Sequence
from pathlib import Path

from torchmpam.errors import InputError, listed
from torchmpam.io import Case, read_dataset
from torchmpam.io.dicom.series import grouped


def by_patient(cases: Sequence[Case]) -> list[list[Case]]:
    """A case whose patient is unknown is by itself."""
    return grouped(cases, lambda case: case.patient or case)


def split(cases: Sequence[Case], validation: int | str | None) -> tuple[list[Case], list[Case]]:
    """The cases to learn from, and those to score: at least the last so many, or those of another data set."""
    if isinstance(validation, str) and not validation.isdecimal():
        scored = list(read_dataset(validation).cases)
        taken = {each for case in cases for each in _identities(case)}
        if shared := [case.name for case in scored if not taken.isdisjoint(_identities(case))]:
            raise InputError(f"{validation}: has scans or patients that are trained on: {listed(shared)}; remove them")
        return list(cases), scored
    patients, scored = by_patient(cases), []
    while patients and len(scored) < int(validation or 0):
        scored = patients.pop() + scored
    if not patients:
        raise InputError(f"keeping {validation} of {len(cases)} case(s) back leaves none to learn from; keep fewer")
    return [case for case in cases if case not in scored], scored


def _identities(case: Case) -> list[object]:
    scan = case.images[0]
    return [scan.resolve() if isinstance(scan, Path) else scan, *filter(None, [case.patient])]
