"""Sorting frames into volumes: by series, by plane, and then by whatever tells apart frames at one place."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from torchmpam.io.dicom.frames import TRAITS, Frame, open_dataset

EVEN = 0.1
"""Slices are even if none is further than this share of a step from its place in an even stack."""

_SAME_PLACE = 0.01  # mm
_LOCALISER, _LOCALISER_SLICES = re.compile(r"locali[sz]er|scout|topogram|survey", re.IGNORECASE), 16
_STRAY_SLICES = 3  # So few in a plane of their own, in a series with a longer stack, are its reference images.

type Skip = Callable[[Iterable[Path], str], None]
"""Is told which files are left out, and why."""


@dataclass(frozen=True)
class Series:
    """One volume's worth of DICOM frames. As a path, it is their folder."""

    folder: Path
    name: str
    frames: Sequence[Frame] = field(compare=False, repr=False)
    """In order along their normal."""
    damaged: Sequence[Path] = field(compare=False, repr=False)
    """Files that are, or may be, part of it, and cannot be read."""

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return str(self.folder)

    @property
    def first_frame(self) -> tuple[str, int]:
        """Its file within the folder, and its place in that: what tells this volume from the folder's others."""
        return os.path.relpath(self.frames[0].path, self.folder), self.frames[0].number[1]

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys([*(frame.path for frame in self.frames), *self.damaged]))


def volumes(frames: Iterable[Frame], skip: Skip) -> Iterator[tuple[str, list[Frame]]]:
    """Each volume's frames in order, with words that tell it from the others of its series."""
    for series in grouped(frames, lambda frame: frame.series):
        stacks = [_without_copies(stack, skip) for stack in _by_plane(series)]
        counts = [len(_places(stack)) for stack in stacks]
        kept = []
        for stack, count in zip(stacks, counts, strict=True):
            is_stray = count <= _STRAY_SLICES < max(counts)
            if is_stray or (count < _LOCALISER_SLICES and _LOCALISER.search(stack[0].description)):
                skip((frame.path for frame in stack), "a localiser")
            else:
                kept.append(stack)
        for number, stack in enumerate(kept, 1):
            for words, volume in (each for part in _by_folder(stack) for each in _separated(part)):
                if len(_places(volume)) > 1:
                    yield f"_plane{number}" * (len(kept) > 1) + words, volume
                else:
                    skip((frame.path for frame in volume), "a single slice")


def grouped[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The items that share each key, in the order in which they come."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def heights(frames: Sequence[Frame]) -> np.ndarray:
    """How far along their normal frames lie, in mm."""
    return np.stack([frame.position for frame in frames]) @ frames[0].plane.normal


def is_even(frames: Sequence[Frame]) -> bool:
    """Whether ordered frames lie on one line, at equal steps."""
    positions = np.stack([frame.position for frame in frames])
    strays = np.linalg.norm(positions - np.linspace(positions[0], positions[-1], len(frames)), axis=1)
    return bool(strays.max() < EVEN * np.diff(heights(frames)).min(initial=np.inf))


def _by_plane(frames: Sequence[Frame]) -> list[list[Frame]]:
    stacks: list[list[Frame]] = []
    for frame in sorted(frames, key=lambda frame: frame.number):
        own = next((stack for stack in stacks if stack[0].plane.matches(frame.plane)), None)
        own.append(frame) if own else stacks.append([frame])
    return [[stack[index] for index in heights(stack).argsort(kind="stable")] for stack in stacks]


def _places(frames: Sequence[Frame]) -> list[Sequence[Frame]]:
    """The ordered frames that lie at each height."""
    cuts = np.flatnonzero(np.diff(heights(frames)) > _SAME_PLACE) + 1
    return [frames[start:stop] for start, stop in pairwise([0, *cuts, len(frames)])]


def _without_copies(frames: Sequence[Frame], skip: Skip) -> list[Frame]:
    """Identifiers cannot tell: exports renew them, and some anonymisers give every file the same."""
    digests: dict[Path, bytes] = {}

    def pixels(frame: Frame) -> bytes:
        if frame.path not in digests:
            content = open_dataset(frame.path).get("PixelData") if frame.is_whole else None
            digests[frame.path] = hashlib.sha256(content or bytes(frame.path)).digest()
        return digests[frame.path]

    def distinct(twins: list[Frame]) -> list[Frame]:
        twins = sorted(twins, key=lambda frame: (len(str(frame.path.parent)), frame.path.parent, len(frame.path.name)))
        return twins if len(twins) == 1 else [same[0] for same in grouped(twins, pixels)]

    def description(frame: Frame) -> Hashable:
        return frame.number, *frame.position, *frame.traits.values()

    originals = {id(frame) for twins in grouped(frames, description) for frame in distinct(twins)}
    # Two scans may share a blank slice, so a folder with anything of its own keeps its copies of another's.
    homes = {frame.path.parent for frame in frames if id(frame) in originals}
    in_homes = grouped(frames, lambda frame: (frame.path.parent, description(frame)))
    kept = {id(frame) for twins in in_homes if twins[0].path.parent in homes for frame in distinct(twins)}
    skip((frame.path for frame in frames if id(frame) not in kept), "a copy")
    return [frame for frame in frames if id(frame) in kept]


def _by_folder(frames: list[Frame]) -> list[list[Frame]]:
    """An export may spread one volume over folders. Parts that overlap, and do not interleave evenly, are not one."""
    parts = grouped(frames, lambda frame: frame.path.parent)
    overlap = any(heights([lower[-1], upper[0]]) @ (-1, 1) < _SAME_PLACE for lower, upper in pairwise(parts))
    return parts if overlap and not is_even(frames) and all(len(part) > 1 for part in parts) else [frames]


def _separated(frames: list[Frame]) -> Iterator[tuple[str, list[Frame]]]:
    """Traits count only where frames share a place: in some CT, the acquisition changes with every slice."""
    places = _places(frames)
    if (most := max(map(len, places))) == 1:
        yield "", frames
        return
    for trait in TRAITS:
        values = sorted({frame.traits[trait] for frame in frames})
        if 1 < len(values) <= most and any(len({frame.traits[trait] for frame in place}) > 1 for place in places):
            for number, value in enumerate(values, 1):
                part = [frame for frame in frames if frame.traits[trait] == value]
                yield from ((f"_{trait}{number}{words}", volume) for words, volume in _separated(part))
            return
    if min(map(len, places)) < most:  # Reading it names the slices that are doubled.
        yield "", frames
        return
    ranked = [sorted(place, key=lambda frame: (*frame.traits.values(), frame.number)) for place in places]
    yield from ((f"_phase{number}", list(volume)) for number, volume in enumerate(zip(*ranked, strict=True), 1))
