"""Building: the stage of training that fixes the shapes of an atlas's parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import torch
from torch import Tensor

from torchmpam.atlas import Atlas, Summary
from torchmpam.geometry.precision import full_precision
from torchmpam.geometry.surface import Surface
from torchmpam.geometry.voxelising import surface_to_mask
from torchmpam.io import Case
from torchmpam.io.files import for_all, naming
from torchmpam.priors import ContextModel, Normalisation, Scan, ShapeModel
from torchmpam.priors.appearance.prior import Sampling
from torchmpam.progress import ForEach
from torchmpam.registration.reference import build_reference, register_surface
from torchmpam.training.appearance import Clusters, build_appearance
from torchmpam.training.cache import Cache
from torchmpam.training.cases import TuningCase
from torchmpam.training.config import AtlasConfig
from torchmpam.training.data import ScanDataModule
from torchmpam.training.survey import Survey, point_out_odd_cases, survey_case


@dataclass(frozen=True)
class Builder:
    """Goes through the cases, on the cache's device. What ``for_each`` returns is on the CPU, so ranks can share it."""

    data: ScanDataModule
    config: AtlasConfig
    cache: Cache
    for_each: ForEach

    @full_precision()
    def build(self) -> tuple[Atlas, list[TuningCase]]:
        """An atlas that is ready to tune, and the cases to tune it on."""
        config, device = self.config, self.cache.device
        surveys = self._survey()
        surfaces = [survey.surface for survey in surveys]
        # A cut face is no part of the organ's shape, so cut cases teach only appearance, unless there are no others.
        whole = [index for index, survey in enumerate(surveys) if not survey.is_cut] or list(range(len(surveys)))
        reference = self.cache(build_reference, [surfaces[k] for k in whole], config.reference, for_each=self.for_each)

        def register(surface: Surface) -> Tensor:
            return self.cache(register_surface, reference, surface, config.reference).vertices.cpu()

        registered = torch.stack(self.for_each(register, surfaces, "Registering the reference")).to(device)
        known = registered[whole] if config.shape.correspondences else None
        observations = [surfaces[k].vertices for k in whole] if known is None else list(known)
        shape = ShapeModel.learn(reference, observations, config.shape, known, self.for_each)

        normalisation = Normalisation.pooled([survey.normalisation for survey in surveys])
        sizes = shape.radius, median(survey.voxel for survey in surveys)
        sampling = Sampling(config.appearance, normalisation, config.appearance.steps(*sizes))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            context = ContextModel(config.context, config.context.spacings(*sizes), len(normalisation.low))
        cases = self.tuning_cases(shape.reference, sampling, context, registered)
        clusters = [Clusters(survey.surface, survey.posteriors) for survey in surveys]
        appearance = build_appearance(sampling, shape.reference, cases, clusters)
        return Atlas(shape, appearance, context, config.segmentation, self._summary(surveys, cases)).to(device), cases

    @full_precision()
    def tuning_cases(
        self, reference: Surface, sampling: Sampling, context: ContextModel, registered: Tensor
    ) -> list[TuningCase]:
        """Read the scans at the priors' resolutions, given the ``(K, V, 3)`` reference registered to each."""
        reference = reference.to(self.cache.device)

        def prepare(pair: tuple[Case, Tensor]) -> TuningCase:
            image, label = self.data.read_whole(pair[0], self.cache.device)
            scan, surface = Scan(image, sampling.normalisation), reference.with_vertices(pair[1])
            return TuningCase.prepare(scan, label, surface, reference, sampling, context).to("cpu")

        pairs = list(zip(self.data.cases, registered.to(self.cache.device), strict=True))
        return [case.to(self.cache.device) for case in self.for_each(prepare, pairs, "Preparing scans")]

    def _survey(self) -> list[Survey]:
        by_scan = self.data.check(self.for_each)

        def survey(case: Case) -> Survey:
            image, label = self.data.read_whole(case, self.cache.device)
            with naming(case.images[0]):
                return survey_case(image, label, by_scan, self.config, self.cache).to("cpu")

        surveys = for_all(survey, self.data.cases, self.for_each, "Meshing and clustering")
        point_out_odd_cases(surveys, [case.name for case in self.data.cases])
        return [each.to(self.cache.device) for each in surveys]

    def _summary(self, surveys: Sequence[Survey], cases: Sequence[TuningCase]) -> Summary:
        def dice(case: TuningCase) -> float:
            inside = surface_to_mask(case.surface, case.mask).data
            return float(2 * case.mask.data[inside].sum() / (inside.sum() + case.mask.data.sum()))

        return Summary(
            *self.data.organ.identity(),
            cases=len(cases),
            clusters=sum(survey.posteriors.shape[1] for survey in surveys),
            profiles_kept=fmean(float(survey.posteriors.any(1).float().mean()) for survey in surveys),
            registration_dice=fmean(map(dice, cases)),
        )
