"""The Lightning data module."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from pytorch_lightning import LightningDataModule

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import Case, Dataset, Organ, checks, find_cases, read_dataset, read_volume
from torchmpam.io.anatomy import LabelMap, read_structures, structures_in
from torchmpam.io.files import digest, fingerprint, for_all, naming, reading
from torchmpam.io.labels import segments_in
from torchmpam.io.volumes import Source, stored_in
from torchmpam.priors import units
from torchmpam.priors.intensity import values_of
from torchmpam.progress import ForEach, silently
from torchmpam.training.census import Census
from torchmpam.training.config import DataConfig
from torchmpam.training.drawn import Drawn
from torchmpam.training.splits import split

STEPS_AN_EPOCH = 100
"""Tuning draws its rays afresh at every step, so an epoch is only how often a checkpoint is written."""


class ScanDataModule(LightningDataModule):
    """Labelled scans on disk, read one at a time.

    Args:
        config: Where they are, and which labels are the structures.
        dataset: The cases, if they are not to be found from ``config.dataset``.
        features: Turns each scan into what the atlas is to see instead, such as a network's feature maps, on any grid.
            Those are normalised by scan, unless ``config.modality`` is CT.
    """

    def __init__(
        self, config: DataConfig, dataset: Dataset | None = None, features: Callable[[Volume], Volume] | None = None
    ) -> None:
        super().__init__()
        self.features = features
        if dataset is None:
            if config.dataset is None:
                raise InputError("no data set is given; set data.dataset")
            dataset = read_dataset(config.dataset, config.label_folder)
        if config.cases and config.cases > len(dataset.cases):
            raise InputError(f"{config.dataset}: has {len(dataset.cases)} cases, not {config.cases}; lower --cases")
        cases, self.validation_cases = split(dataset.cases[: config.cases], config.validation)
        self.config, self.dataset = config, replace(dataset, cases=tuple(cases))
        self.withheld = list(self.validation_cases)
        """The cases that must not be learned from, even as unlabelled scans."""
        self.organ = Organ(config.labels, dataset.names)
        if not all(map(_has_names, self.cases)):
            with naming(config.dataset or "data set"):
                self.organ.values()

    @property
    def cases(self) -> Sequence[Case]:
        return self.dataset.cases

    @cached_property
    def structures(self) -> list[Organ]:
        """What is to be learned. Unless the config names labels, this reads them all."""
        paths = [case.label for case in self.cases]
        return structures_in(paths, self.organ, self.config.separate, self.config.orientation)

    @cached_property
    def unlabelled(self) -> dict[str, tuple[Source, ...]]:
        """By name, without those that are cases. A copy of a case has its size and its digest."""
        if not self.config.unlabelled:
            return {}
        scans = find_cases([self.config.unlabelled], max(len(self.dataset.modalities), len(self.cases[0].images)))
        known = [first for case in (*self.cases, *self.withheld) for first in stored_in(case.images[0])[-1:]]
        sizes, digests = (
            {path.stat().st_size for path in known if path.exists()},
            set(map(digest, filter(Path.is_file, known))),
        )
        files = {name: stored_in(sources[0])[-1] for name, sources in scans.items()}
        others = [
            name for name, path in files.items() if path.stat().st_size not in sizes or digest(path) not in digests
        ]
        if not others:
            raise InputError(f"{self.config.unlabelled}: holds only the labelled scans; give others, or leave it out")
        return {name: scans[name] for name in others}

    @property
    def files(self) -> list[Path]:
        return _files(self.cases)

    @property
    def protected(self) -> list[Path]:
        """All that is read."""
        scans = [path for sources in self.unlabelled.values() for source in sources for path in stored_in(source)]
        return [*self.files, *_files(self.validation_cases), *scans]

    @cached_property
    def fingerprint(self) -> str:
        """Of the cases' files, wherever they lie, and of how they are read."""
        config, labels = self.config, sorted(map(str, self.config.labels))
        with suppress(InputError):  # Slicer's segments have their names in their files.
            labels = sorted(map(str, self.organ.values()))
        if config.separate:
            labels = [str(each.identity()) for each in self.structures]
        declared = config.modality, self.dataset.modalities, self.organ.ignored
        others = [(name, [each.stat().st_size for each in stored_in(own[0])]) for name, own in self.unlabelled.items()]
        return fingerprint(self.files, labels, config.orientation, declared, *others)

    def read_scan(self, sources: Sequence[Source]) -> Volume:
        """A scan as the atlas is to see it."""
        return self._seen(self._read(sources))

    def read(self, case: Case) -> tuple[Volume, LabelMap]:
        """A case's scan, or its features, and its structures on the scan's grid."""
        image = self._read(case.images)
        labels = read_structures(case.label, self.structures, image, self.config.orientation).placed(image, case.label)
        return self._seen(image), labels

    def read_drawn(self, case: Case, chosen: Sequence[int] | None = None) -> Drawn:
        """A case to learn all or the ``chosen`` structures from."""
        drawn = Drawn.of(*self.read(case), len(self.structures))
        if chosen is None or len(chosen) == len(self.structures):
            return drawn
        classes, ignored = drawn.labels
        table = classes.data.new_zeros(len(self.structures) + 1)
        table[[1 + index for index in chosen]] = torch.arange(1, len(chosen) + 1, dtype=table.dtype)
        return drawn._replace(labels=LabelMap(classes.with_data(table[classes.data.int()]), ignored))

    def check(self, for_each: ForEach) -> tuple[bool, list[Census]]:
        """Read every case, and report all their problems at once.

        Returns:
            Whether intensities are to be normalised by scan, as all but CT's are, and each case's census.
        """

        def look(case: Case) -> tuple[int, bool, str | None, Census]:
            image, labels, _ = self.read_drawn(case)
            census, values = Census.of(labels, len(self.structures)), values_of(image)
            faults = [checks.fault(own, min(checks.large_pieces(own), checks.MOST_PIECES) or 1) for own in census.sizes]
            if all(faults):
                raise InputError(f"{case.label}: {faults[0]}")
            return len(image.channels), units.looks_like_ct(values), units.other_units(values), census

        for_all(lambda case: self.read(case)[0].shape, self.validation_cases, silently, "")
        channels, are_ct, changes, censuses = zip(*for_all(look, self.cases, for_each, "Checking cases"), strict=True)
        declared = [self.config.modality] if self.config.modality else () if self.features else self.dataset.modalities
        if declared:
            is_ct = all(name.casefold().startswith("ct") for name in declared)
        else:
            is_ct = not self.features and 2 * sum(are_ct) > len(are_ct)
        problems = []
        for case, count, change in zip(self.cases, channels, changes, strict=True):
            if count != channels[0]:
                problems.append(f"{case.images[0]}: has other channels than {self.cases[0].name}; give each the same")
            elif change and any(are_ct) and (is_ct or not declared) and not self.features:
                problems.append(f"{case.images[0]}: is not in HU, as others are: it seems to be {change}; replace it")
        if problems:
            raise InputError("\n".join(problems))
        return not is_ct, list(censuses)

    def train_dataloader(self) -> range:
        """Only a count: what is drawn follows from the step's number and the rank, so a resumed run repeats exactly."""
        return range(STEPS_AN_EPOCH)

    def val_dataloader(self) -> range:
        """One step scores all the cases, which the ranks share."""
        return range(1)

    def _read(self, sources: Sequence[Source]) -> Volume:
        return read_volume(sources, self.config.orientation, None, len(self.dataset.modalities))

    @torch.no_grad()
    def _seen(self, image: Volume) -> Volume:
        return self.features(image.to(torch.float32)).to("cpu") if self.features else image


def _files(cases: Sequence[Case]) -> list[Path]:
    return [path for case in cases for source in (*case.images, case.label) for path in stored_in(source)]


def _has_names(case: Case) -> bool:
    with suppress(InputError), reading(case.label, "a label"):  # Checking the case says what is wrong with it.
        return bool(segments_in(case.label))
    return True
