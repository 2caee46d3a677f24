"""The Lightning data module."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from pytorch_lightning import LightningDataModule

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import Case, Dataset, Organ, read_dataset, read_mask, read_volume
from torchmpam.io.checks import check_label
from torchmpam.io.files import for_all, naming
from torchmpam.priors.intensity import looks_like_ct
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

    def read(self, case: Case) -> tuple[Volume, Volume]:
        """A case's scan, or its features, and the organ's mask on the scan's grid."""
        image = read_volume(case.images, self.config.orientation, dtype=None)
        mask = read_mask(case.label, self.organ, image, self.config.orientation)
        with torch.no_grad():
            return self.features(image.to(torch.float32)) if self.features else image, mask

    def check(self, for_each: ForEach) -> bool:
        """Read every case, and report all their problems at once.

        Returns:
            Whether intensities are to be normalised by scan, as all but CT's are.
        """

        def is_ct(case: Case) -> bool:
            image, mask = self.read(case)
            if len(case.images) != len(self.cases[0].images):
                raise InputError(f"{case.images[0]}: has other channels than {self.cases[0].name}; give each the same")
            with naming(case.label):
                check_label(mask, case.name)
            return looks_like_ct(image)

        verdicts = for_all(is_ct, self.cases, for_each, "Checking cases")
        if self.features and not self.config.modality:
            return True
        declared = [self.config.modality] if self.config.modality else self.dataset.modalities
        if declared:
            return not all(name.casefold().startswith("ct") for name in declared)
        return 2 * sum(verdicts) <= len(verdicts)

    def train_dataloader(self) -> range:
        """Only a count: what is drawn follows from the step's number and the rank, so a resumed run repeats exactly."""
        return range(STEPS_AN_EPOCH)
