"""SNOMED's code for a structure's name, where DICOM lists one."""

import re
from functools import cache
from typing import Any

_GROUPS = (7151, 4, 4031, 7603)  # DICOM's context groups of anatomy.
_SIDES = {"left": "Left", "l": "Left", "right": "Right", "r": "Right"}
_SPELLINGS = {
    "oesophagus": "esophagus",
    "adrenal": "adrenalgland",
    "caudate": "caudatenucleus",
    "pallidum": "globuspallidus",
    "accumbens": "nucleusaccumbens",
    "ivc": "inferiorvenacava",
    "postcava": "inferiorvenacava",
    "urinarybladder": "bladder",
}


def coded(name: str) -> tuple[Any, Any]:
    """The code of a structure, which is that of plain tissue if the name is unknown; and that of its side, if any."""
    from pydicom.sr.codedict import codes

    words = re.findall(r"[^\W_]+", name.casefold())
    sides, rest = [_SIDES[word] for word in words if word in _SIDES], [word for word in words if word not in _SIDES]
    if whole := _known().get("".join([*sides, *rest]).casefold()):
        return whole, None
    if (part := _known().get("".join(rest))) and len(sides) == 1:
        return part, getattr(codes.SCT, sides[0])
    return codes.SCT.Tissue, None


@cache
def _known() -> dict[str, Any]:
    from pydicom.sr.codedict import Collection
    from pydicom.sr.coding import Code

    concepts = (each for group in _GROUPS for each in Collection(f"CID{group}").concepts.items())
    known = {keyword.casefold(): code for keyword, code in concepts if code.scheme_designator == "SCT"}
    known.setdefault("myocardium", Code("74281007", "SCT", "Myocardium"))
    return known | {spelling: known[usual] for spelling, usual in _SPELLINGS.items() if usual in known}
