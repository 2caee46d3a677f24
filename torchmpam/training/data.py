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
from torchmpam.io import Case, Dataset, Organ, read_dataset, read_volume
from torchmpam.io.checks import check_label
from torchmpam.io.files import fingerprint, for_all, naming
from torchmpam.io.labels import Label, placed, read_label
from torchmpam.io.volumes import stored_in
from torchmpam.priors import units
from torchmpam.priors.intensity import values_of
from torchmpam.progress import ForEach
from torchmpam.training.config import DataConfig

STEPS_AN_EPOCH = 100
"""Tuning draws its rays afresh at every step, so an epoch is only how often a checkpoint is written."""


class ScanDataModule(LightningDataModule):
    """Labelled scans on disk, read one at a time.

    Args:
        config: Where they are, and which labels are the organ.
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

    @property
    def files(self) -> list[Path]:
        return [path for case in self.cases for source in (*case.images, case.label) for path in stored_in(source)]

    @cached_property
    def fingerprint(self) -> str:
        """Of the cases' files, wherever they lie, and of how they are read."""
        config, labels = self.config, sorted(map(str, self.config.labels))
        with suppress(InputError):  # Slicer's segments have their names in their files.
            labels = sorted(map(str, self.organ.values()))
        declared = config.modality, self.dataset.modalities, self.organ.ignored
        return fingerprint(self.files, labels, config.orientation, declared)

    def read(self, case: Case) -> tuple[Volume, Label]:
        """A case's scan, or its features, and the organ's label on the scan's grid."""
        image = read_volume(case.images, self.config.orientation, None, len(self.dataset.modalities))
        label = placed(read_label(case.label, self.organ, image, self.config.orientation), image, case.label)
        with torch.no_grad():
            return self.features(image.to(torch.float32)) if self.features else image, label

    def read_whole(self, case: Case, device: torch.device | str = "cpu") -> tuple[Volume, Label]:
        """As :meth:`read`, with the organ filled in between the parts that were drawn."""
        image, (mask, ignored) = self.read(case)
        if ignored is None:
            return image.to(device), Label(mask.to(device))
        return image.to(device), Label(completed(mask, ignored).to(device), ignored.to(device))

    def check(self, for_each: ForEach) -> bool:
        """Read every case, and report all their problems at once.

        Returns:
            Whether intensities are to be normalised by scan, as all but CT's are.
        """

        def look(case: Case) -> tuple[int, bool, str | None]:
            image, label = self.read_whole(case)
            with naming(case.label):
                check_label(label.mask, case.name)
            return len(image.channels), units.looks_like_ct(values := values_of(image)), units.other_units(values)

        channels, are_ct, changes = zip(*for_all(look, self.cases, for_each, "Checking cases"), strict=True)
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
        return not is_ct

    def train_dataloader(self) -> range:
        """Only a count: what is drawn follows from the step's number and the rank, so a resumed run repeats exactly."""
        return range(STEPS_AN_EPOCH)
