"""Everything that decides what atlas a training gives."""

from dataclasses import dataclass, field

from torchmpam.clustering.boosting import ClusteringConfig
from torchmpam.errors import InputError
from torchmpam.priors import AppearanceConfig, ArrangementConfig, ContextConfig, ShapeConfig
from torchmpam.registration.reference import ReferenceConfig
from torchmpam.segmentation.fitting import SegmentationConfig
from torchmpam.settings import Settings
from torchmpam.training.augmentation import AugmentationConfig


@dataclass(frozen=True)
class DataConfig(Settings):
    """The labelled scans.

    Args:
        dataset: A Decathlon or nnU-Net folder, a CSV of pairs, or a folder of scans.
        label_folder: The labels, if ``dataset`` is a folder of scans.
        labels: Names or values, whose union is the one structure. With none, each label is a structure.
        cases: Use only the first so many.
        modality: CT keeps its units, and MR is normalised by scan. By default it is what the data set declares,
            or else CT if most scans have values far below zero.
        orientation: Where the array axes point, such as RAS, for files whose headers do not say.
        separate: Whether each of ``labels`` is a structure of its own.
        unlabelled: A folder of further scans to learn from. Any labelled ones among them are passed over.
        validation: How many of the cases, from the last on, are kept back and scored; or another data set to score.
    """

    dataset: str | None = None
    label_folder: str | None = None
    labels: tuple[int | str, ...] = ()
    cases: int | None = None
    modality: str | None = None
    orientation: str | None = None
    separate: bool = False
    unlabelled: str | None = None
    validation: int | str | None = None

    may_be_zero = ("labels", "validation")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.modality and self.modality.casefold() not in ("ct", "mr", "mri"):
            raise InputError(
                f"the modality must be CT, or MR for all that is normalised by scan, got {self.modality!r}"
            )


@dataclass(frozen=True)
class TuningConfig(Settings):
    """Tuning by gradient.

    Args:
        steps: Optimiser steps. Each tunes the context network, and one structure's appearance prior. By default
            1,200 for one structure, times the root of the structures, and of the cases over five the fourth root.
        cases: Cases in one step.
        rays: Rays for each of those cases, at each of the MPAM's scales.
        points: Points for each of those cases, for the context model.
        appearance_rate: The peak learning rate of the MPAM.
        context_rate: That of the context model.
        context_decay: The context model's weight decay.
        augmentation: The random changes to the training scans.
    """

    steps: int | None = None
    cases: int = 4
    rays: int = 56
    points: int = 192
    appearance_rate: float = 0.04
    context_rate: float = 0.004
    context_decay: float = 0.1
    augmentation: AugmentationConfig = field(default_factory=AugmentationConfig)

    may_be_zero = ("context_decay",)

    def planned_steps(self, structures: int, cases: int) -> int:
        return self.steps or int(round(1200 * structures**0.5 * max(1, cases / 5) ** 0.25, -2))


@dataclass(frozen=True)
class UnlabelledConfig(Settings):
    """Learning from unlabelled scans, in rounds that follow the tuning on the labelled ones.

    Only the context network learns from them. An appearance prior that did would learn its own leaks as the truth.

    Args:
        rounds: How many. Each segments some scans, and tunes on what it can trust of the results.
        scans: How many a round segments, which bounds its time and memory. The next takes others, if there are more.
        steps: A round's steps, as a share of the tuning's.
        rate: Its peak learning rates, likewise.
        cases: How many of a step's cases are unlabelled ones.
        severity: What is left of the augmentation's severity and mixing when that many are. Real patients then stand in
            for imagined ones.
        least_confidence: That of a structure which is learned from. The others' surroundings are ignored.
        least_best: A scan in which no structure has this confidence is taken for another body part. By default, one
            structure must be ``ok``.
    """

    rounds: int = 3
    scans: int = 24
    steps: float = 0.4
    rate: float = 0.7
    cases: int = 3
    severity: float = 0.6
    least_confidence: float = 0.02
    least_best: float = 0.5

    may_be_zero = ("rounds", "least_confidence", "least_best")


@dataclass(frozen=True)
class AtlasConfig(Settings):
    """How an atlas is built, tuned and used.

    Args:
        seed: Of all that is random in training.
        clustered_cases: How many cases' profiles are clustered, for each structure; with none, all.
    """

    seed: int = 0
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    shape: ShapeConfig = field(default_factory=ShapeConfig)
    clustering: ClusteringConfig = field(default_factory=ClusteringConfig)
    clustered_cases: int | None = 8
    appearance: AppearanceConfig = field(default_factory=AppearanceConfig)
    arrangement: ArrangementConfig = field(default_factory=ArrangementConfig)
    context: ContextConfig = field(default_factory=ContextConfig)
    tuning: TuningConfig = field(default_factory=TuningConfig)
    unlabelled: UnlabelledConfig = field(default_factory=UnlabelledConfig)
    segmentation: SegmentationConfig = field(default_factory=SegmentationConfig)

    may_be_zero = ("seed",)
