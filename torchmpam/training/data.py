"""The Lightning data module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from pytorch_lightning import LightningDataModule

from torchmpam.errors import InputError
from torchmpam.geometry.volume import Volume
from torchmpam.io import Case, Dataset, Organ, read_dataset, read_mask, read_volume
from torchmpam.io.files import naming
from torchmpam.priors.intensity import looks_like_ct
from torchmpam.progress import ForEach, Result
from torchmpam.training.config import DataConfig
from torchmpam.training.survey import check_label

STEPS_AN_EPOCH = 100
"""Tuning draws its rays afresh at every step, so an epoch is only how often a checkpoint is written."""


class ScanDataModule(LightningDataModule):
    """Labelled scans on disk, read one at a time.

    Args:
        config: Where they are, and which labels are the organ.
        dataset: The cases, if they are not to be found from ``config.dataset``.
    """

    def __init__(self, config: DataConfig, dataset: Dataset | None = None) -> None:
        super().__init__()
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
        """A case's scan, and the organ's mask on its grid."""
        image = read_volume(case.images, self.config.orientation, dtype=None)
        return image, read_mask(case.label, self.organ, image, self.config.orientation)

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

        verdicts = self.for_all(is_ct, for_each, "Checking cases")
        declared = [self.config.modality] if self.config.modality else self.dataset.modalities
        if declared:
            return not all(name.casefold().startswith("ct") for name in declared)
        return 2 * sum(verdicts) <= len(verdicts)

    def for_all(self, work: Callable[[Case], Result], for_each: ForEach, description: str) -> list[Result]:
        """``work`` for each case. A bad case does not stop the rest: the error then has a line for each."""

        def attempt(case: Case) -> Result | InputError:
            try:
                return work(case)
            except InputError as error:
                return error

        results = for_each(attempt, self.cases, description)
        if problems := [str(result) for result in results if isinstance(result, InputError)]:
            raise InputError("\n".join(problems))
        return [result for result in results if not isinstance(result, InputError)]

    def train_dataloader(self) -> range:
        """Only a count: what is drawn follows from the step's number and the rank, so a resumed run repeats exactly."""
        return range(STEPS_AN_EPOCH)
