"""What a command segments with: one atlas, or a folder of them as one."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from torchmpam.atlas import Atlas, Segmentation
from torchmpam.errors import InputError
from torchmpam.geometry.volume import label_type
from torchmpam.io.segments import Segment
from torchmpam.runs import default_device


def atlas_files(path: Path) -> list[Path]:
    """One atlas file, or all those in a folder."""
    paths = sorted(each for each in path.glob("[!.]*.mpam") if each.is_file()) if path.is_dir() else [path]
    if not paths:
        raise InputError(f"{path}: holds no .mpam file; give an atlas, or a folder of them, first")
    return paths


def slug(name: str) -> str:
    """A structure's name as it stands in file names and records."""
    return re.sub(r"\W+", "-", name).strip("-") or "structure"


class Atlases:
    """Those of :func:`atlas_files`, on a GPU if there is one."""

    def __init__(self, path: Path) -> None:
        files = atlas_files(path)
        self.each = [Atlas.load(file).to(default_device()) for file in files]
        if len({atlas.channels for atlas in self.each}) > 1:
            raise InputError(f"{path}: its atlases need different numbers of channels; use them one at a time")
        self.channels, self.is_named = self.each[0].channels, path.is_dir() or len(self.each[0].structures) > 1
        """Whether outputs are by structure."""
        names = [
            name
            for file, atlas in zip(files, self.each, strict=True)
            for name in (map(slug, atlas.names) if len(atlas.names) > 1 or not path.is_dir() else [file.stem])
        ]
        name, count = Counter(name.casefold() for name in names).most_common(1)[0]
        if count > 1:
            raise InputError(f"{path}: has {count} structures called {name}; keep one, or rename the others")
        values = [structure.summary.value for atlas in self.each for structure in atlas.structures]
        if not self.is_named or len(set(values)) < len(values):
            values = list(range(1, len(values) + 1))
        self.values = dict(zip(names, values, strict=True))
        """The data set's own number for each structure; or, if two share one, 1, 2, 3 and so on."""
        own_names = [name for atlas in self.each for name in atlas.names]
        if len(set(own_names)) < len(own_names):
            own_names = names
        self.segments = dict(zip(names, map(Segment, own_names, values, strict=True), strict=True))
        """Those numbers, with the names that the training labels gave."""

    def joined(self, results: Sequence[Segmentation]) -> Segmentation:
        """Each atlas's result for one scan as one, with the structures' names and values as they are written."""
        findings = [finding for result in results for finding in result.structures.values()]
        if len(results) == 1:
            named = {
                name: replace(each, value=value)
                for (name, value), each in zip(self.values.items(), findings, strict=True)
            }
            labels, highest = results[0].labels, max(self.values.values())
            labels = labels if len(findings) > 1 else labels.with_data(highest * labels.data.to(label_type(highest)))
            return replace(results[0], structures=named).relabelled(labels)
        fits, statuses = [each.fit for each in findings], [each.status for each in findings]
        touching = torch.block_diag(*(atlas.arrangement.touching for atlas in self.each))
        reason = next((result.reason for result in results if result.reason), None)
        return Segmentation.of(results[0].labels, self.values, fits, statuses, touching, reason)
