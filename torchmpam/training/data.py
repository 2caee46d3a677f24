"""The Lightning data module."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from pytorch_lightning import LightningDataModule

from torchmpam.errors import InputError
from torchmpam.geometry.completion import completed
from torchmpam.geometry.volume import Volume
from torchmpam.io import Case, Dataset, Organ, checks, read_dataset, read_volume
from torchmpam.io.anatomy import LabelMap, read_structures, structures_in
from torchmpam.io.files import fingerprint, for_all, naming
from torchmpam.io.volumes import stored_in
from torchmpam.priors import units
from torchmpam.priors.intensity import values_of
from torchmpam.progress import ForEach
from torchmpam.training.census import Census
from torchmpam.training.config import DataConfig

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
        self.config, self.dataset = config, replace(dataset, cases=dataset.cases[: config.cases])
        self.organ = Organ(config.labels, dataset.names)
        if not all(case.label.name.lower().endswith(".nrrd") for case in self.cases):  # Those hold their own names.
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

    @property
    def files(self) -> list[Path]:
        return [path for case in self.cases for source in (*case.images, case.label) for path in stored_in(source)]

    @cached_property
    def fingerprint(self) -> str:
        """Of the cases' files, wherever they lie, and of how they are read."""
        config, labels = self.config, sorted(map(str, self.config.labels))
        with suppress(InputError):  # Slicer's segments have their names in their files.
            labels = sorted(map(str, self.organ.values()))
        if config.separate:
            labels = [str(each.identity()) for each in self.structures]
        declared = config.modality, self.dataset.modalities, self.organ.ignored
        return fingerprint(self.files, labels, config.orientation, declared)

    def read(self, case: Case, chosen: Sequence[int] | None = None) -> tuple[Volume, LabelMap]:
        """A case's scan, or its features, and all or the ``chosen`` structures on the scan's grid."""
        image = read_volume(case.images, self.config.orientation, None, len(self.dataset.modalities))
        labels = read_structures(case.label, self.structures, image, self.config.orientation).placed(image, case.label)
        if chosen is not None and len(chosen) < len(self.structures):
            table = labels.classes.data.new_zeros(len(self.structures) + 1)
            table[[1 + index for index in chosen]] = torch.arange(1, len(chosen) + 1, dtype=table.dtype)
            labels = labels._replace(classes=labels.classes.with_data(table[labels.classes.data.int()]))
        with torch.no_grad():
            return self.features(image.to(torch.float32)) if self.features else image, labels

    def read_whole(
        self, case: Case, device: torch.device | str = "cpu", chosen: Sequence[int] | None = None
    ) -> tuple[Volume, LabelMap]:
        """As :meth:`read`, with each structure filled in between the parts that were drawn."""
        image, (classes, ignored) = self.read(case, chosen)
        if ignored is None:
            return image.to(device), LabelMap(classes.to(device))
        whole = classes.data.clone()
        for index in range(int(whole.max())):
            whole.masked_fill_(completed(LabelMap(classes).of(index).mask, ignored).data, index + 1)
        return image.to(device), LabelMap(classes.with_data(whole).to(device), ignored.to(device))

    def check(self, for_each: ForEach) -> tuple[bool, list[Census]]:
        """Read every case, and report all their problems at once.

        Returns:
            Whether intensities are to be normalised by scan, as all but CT's are, and each case's census.
        """

        def look(case: Case) -> tuple[int, bool, str | None, Census]:
            image, labels = self.read_whole(case)
            census, values = Census.of(labels, len(self.structures)), values_of(image)
            faults = [checks.fault(own, min(checks.large_pieces(own), checks.MOST_PIECES) or 1) for own in census.sizes]
            if all(faults):
                raise InputError(f"{case.label}: {faults[0]}")
            return len(image.channels), units.looks_like_ct(values), units.other_units(values), census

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
