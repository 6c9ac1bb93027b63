"""Jobs that score each patient's triplets under one or more process models."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from pydantic import TypeAdapter

from twin.assimilation.oasa import OasaRule
from twin.cohort.types import Cohort, CohortPatient
from twin.cohort.workers import Workers
from twin.core.boxes import (
    SINGLE_VOXEL_BOX,
    bounding_box,
    crop_with_padding,
    get_box_centre,
    make_centred_box,
)
from twin.core.errors import InputError
from twin.core.grid import Box
from twin.core.progress import ProgressCallback
from twin.core.protocols import ModelInfo
from twin.core.volume_distribution import SUPPORT_THRESHOLD
from twin.engine.model_selection import ModelSelection
from twin.engine.plugins import MODEL_REGISTRY, OBSERVER_REGISTRY, PluginSpec, get_model_info
from twin.evaluation.example_triplet import pack_support_slice
from twin.evaluation.jobs.runner import PatientResult
from twin.evaluation.jobs.selection import EvaluationResult, run_evaluation, select_split
from twin.evaluation.jobs.triplet_cases import (
    TripletCase,
    iterate_triplet_cases,
    select_eligible_triplets,
)
from twin.evaluation.jobs.volume import VolumeJob, has_dated_visit_pair
from twin.evaluation.methods import compute_point_forecasts, compute_probabilistic_forecasts
from twin.evaluation.metrics.forecast import (
    ProxyScores,
    classify_trajectory,
    compute_relative_change,
    score_proxy,
)
from twin.evaluation.protocol import EvaluationProtocol
from twin.evaluation.rows import ForecastRow, GatedForecastRow, TripletRow
from twin.forecasters.baselines import MAX_DILATION_RADIUS_MM
from twin.forecasters.segmamba.windows import WINDOW_MM, get_fallback_centre
from twin.forecasters.uncertainty.calibration import Calibration
from twin.stores.schema.records import ModelRecord


@dataclass(frozen=True)
class TripletJob[Row: TripletRow](ABC):
    """The base class of jobs that score triplets.

    Attributes:
        models: The process models, which are the seeds of one experiment.
        observer: None if supplied masks take precedence.
        calibration: If set, the probabilistic methods are scored, and the volumes of patients
            without a triplet are measured too.
    """

    protocol: EvaluationProtocol
    models: tuple[ModelRecord, ...]
    observer: ModelRecord | None
    labels: str | None
    rule: OasaRule
    calibration: Calibration | None

    # Part of the key of the job files, so it must not follow a rename of the class.
    cache_name: ClassVar[str]
    result_adapter: ClassVar[TypeAdapter]
    without_assimilation: ClassVar[bool]

    @classmethod
    def from_specs(
        cls,
        protocol: EvaluationProtocol,
        models: Sequence[PluginSpec],
        observer: PluginSpec | None,
        labels: str | None,
        rule: OasaRule,
        calibration: Calibration | None = None,
    ) -> Self:
        """Resolve the plug-in specs, and return the job.

        Raises:
            InputError: If `models` has duplicates, or differs in plug-in name or preset.
        """
        model_records = tuple(
            MODEL_REGISTRY.resolve_spec(model) for model in models or [MODEL_REGISTRY.default]
        )
        if len({model.identity for model in model_records}) < len(model_records):
            raise InputError("The same model is given twice. Give each seed's checkpoint once.")
        kinds = {
            (model.name, get_model_info(MODEL_REGISTRY.load_plugin(model)).preset)
            for model in model_records
        }
        if len(kinds) > 1:
            raise InputError(
                "Repeated models are averaged as seeds, so they must be of one kind and preset. "
                "To compare two kinds, replay each into its own --out directory."
            )
        observer_record = OBSERVER_REGISTRY.resolve_spec(observer) if observer else None
        return cls(protocol, model_records, observer_record, labels, rule, calibration)

    @property
    def volume_job(self) -> VolumeJob:
        return VolumeJob(self.observer, self.labels)

    @property
    def identity(self) -> object:
        protocol_settings = [self.protocol.whole_brain, self.protocol.keep_treated]
        calibration_settings = self.calibration and self.calibration.model_dump()
        settings = [
            protocol_settings,
            self.rule.model_dump(),
            calibration_settings,
            self.volume_job.identity,
        ]
        return [self.cache_name, [m.identity for m in self.models], settings]

    def evaluate_cohort(
        self,
        cohort: Cohort,
        cache_directory: Path,
        *,
        include_training: bool,
        workers: Workers,
        progress: ProgressCallback,
    ) -> EvaluationResult[Row]:
        """Score the protocol's split. Patients with nothing to score are excluded without I/O."""
        patients, exclusions = select_split(cohort, self.protocol.split)
        scorable_patients = []
        for patient in patients:
            triplets, triplet_exclusions = select_eligible_triplets(
                patient, keep_treated=self.protocol.keep_treated
            )
            exclusions += triplet_exclusions
            if triplets or (self.calibration and has_dated_visit_pair(patient)):
                scorable_patients.append(patient)
        models_under_test = [
            get_model_info(MODEL_REGISTRY.load_plugin(model)) for model in self.models
        ]
        models_under_test.append(ModelInfo(training_scans=frozenset(self.rule.tuning_scans)))
        result: EvaluationResult[Row] = run_evaluation(
            self,
            scorable_patients,
            cache_directory,
            models_under_test=() if include_training else models_under_test,
            workers=workers,
            progress=progress,
        )
        return result.with_exclusions(exclusions)

    def run_patient(self, patient: CohortPatient, scratch_directory: Path) -> PatientResult[Row]:
        triplets, _ = select_eligible_triplets(patient, keep_treated=self.protocol.keep_treated)
        if not triplets:
            return self.volume_job.run_patient(patient, scratch_directory)
        rows: list[Row] = []
        for seed, model in enumerate(self.models):
            # Only the rows differ between models.
            result: PatientResult[Row] = PatientResult()
            for case in iterate_triplet_cases(
                patient,
                triplets,
                scratch_directory / str(seed),
                result,
                labels=self.labels,
                choices=ModelSelection(str(self.observer) if self.observer else None, str(model)),
                without_assimilation=self.without_assimilation,
                keep_treated=self.protocol.keep_treated,
            ):
                first, latest, target = case.visits
                triplet_row = TripletRow(
                    visit=patient.visits[case.triplet.visit_indices[2]].name,
                    marks=target.scan_digests,
                    first_day=first.day,
                    day=latest.day,
                    target_day=target.day,
                    seed=seed,
                    observer=target.observer,
                    new_treatment=case.triplet.new_treatment,
                )
                rows.extend(self.score_case(case, triplet_row))
        return replace(result, rows=rows)

    @abstractmethod
    def score_case(self, case: TripletCase, triplet_row: TripletRow) -> Iterator[Row]:
        """Yield the rows of `case`, each of which extends `triplet_row` with scores."""

    def get_scoring_box(self, case: TripletCase, *extra_maps: np.ndarray) -> Box:
        """Return the box in which `case` is scored.

        Under a whole-brain protocol it bounds every point forecast, the target and `extra_maps`.
        Otherwise it is the OASA paper's fixed window.
        """
        _, latest, target = case.states
        if self.protocol.whole_brain:
            maps = [latest.proxy, target.proxy, *(p.proxy for p in case.proposals.values())]
            return (
                bounding_box(*maps, *extra_maps, margin=MAX_DILATION_RADIUS_MM) or SINGLE_VOXEL_BOX
            )
        tumour_box = bounding_box(latest.proxy)
        centre = get_box_centre(tumour_box) if tumour_box else get_fallback_centre(latest)
        return make_centred_box(centre, (WINDOW_MM,) * 3)


class ReplayJob(TripletJob[ForecastRow]):
    """Scores every forecast method on each triplet."""

    cache_name = "TripletJob"
    result_adapter = TypeAdapter(PatientResult[GatedForecastRow | ForecastRow])
    without_assimilation = True

    def score_case(self, case: TripletCase, triplet_row: TripletRow) -> Iterator[ForecastRow]:
        """Yield a row for each method. OASA's is a `GatedForecastRow`."""
        box = self.get_scoring_box(case)
        uncropped_proxies, gated_forecast = compute_point_forecasts(case, self.rule)
        proxies = {
            method: crop_with_padding(proxy, box) for method, proxy in uncropped_proxies.items()
        }
        target = crop_with_padding(case.states[2].proxy, box)
        voxel_counts = [
            int(np.count_nonzero(state.proxy >= SUPPORT_THRESHOLD)) for state in case.states
        ]
        changes = (
            compute_relative_change(*voxel_counts[:2]),
            compute_relative_change(*voxel_counts[1:]),
        )

        def build_row(method: str, scores: ProxyScores) -> ForecastRow:
            return ForecastRow(
                **vars(triplet_row),
                **vars(scores),
                method=method,
                first_change=changes[0],
                second_change=changes[1],
                trajectory=classify_trajectory(*changes),
            )

        for method, proxy in proxies.items():
            row = build_row(method, score_proxy(proxy, target))
            if method == "oasa":
                row = GatedForecastRow(
                    **vars(row),
                    tier=gated_forecast.tier,
                    innovation=case.states[1].innovation,
                    change_burden=gated_forecast.change_burden,
                    slice=pack_support_slice(proxies, target),
                )
            yield row
        assert self.calibration is not None
        for method, maps in compute_probabilistic_forecasts(case, self.calibration).items():
            box = self.get_scoring_box(case, maps.expected, maps.probability)
            crops = (
                crop_with_padding(m, box)
                for m in (maps.expected, case.states[2].proxy, maps.probability)
            )
            yield build_row(method, score_proxy(*crops))
