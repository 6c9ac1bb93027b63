"""A cohort's volume series, read from its table or measured in a temporary twin."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import TypeAdapter

from twin.cohort.readers import volume_table
from twin.cohort.types import Cohort, CohortPatient, Problem
from twin.cohort.workers import Workers
from twin.core.progress import ProgressCallback
from twin.core.volume_series import Measurement, VolumeSeries
from twin.engine.model_selection import ModelSelection
from twin.engine.plugins import OBSERVER_REGISTRY
from twin.engine.twin import Twin
from twin.evaluation.jobs.runner import PatientResult, ingest_evaluable_visits
from twin.evaluation.jobs.selection import (
    EvaluationResult,
    PatientVolumes,
    Split,
    run_evaluation,
    select_split,
)
from twin.evaluation.jobs.triplet_cases import select_mask_observer
from twin.evaluation.rows import VisitRow
from twin.stores.schema.records import ModelRecord


@dataclass(frozen=True)
class VolumeJob:
    """Measures each patient's volumes. No process model runs, as volumes do not depend on one.

    `observer` is None if supplied masks take precedence.
    """

    observer: ModelRecord | None
    labels: str | None

    result_adapter: ClassVar = TypeAdapter(PatientResult[VisitRow])

    @property
    def identity(self) -> object:
        observer = [
            bool(self.observer),
            (self.observer or OBSERVER_REGISTRY.resolve_spec(None)).identity,
        ]
        return ["VolumeJob", observer, self.labels]

    def evaluate_cohort(
        self,
        cohort: Cohort,
        split: Split,
        cache_directory: Path,
        workers: Workers,
        progress: ProgressCallback,
    ) -> EvaluationResult[Any]:
        """Return the volumes of the patients in `split` who have two consecutive dated visits."""
        patients, exclusions = select_split(cohort, split)
        exclusions += [
            Problem(p.id, None, "too-few-visits", f"{p.id} has no two consecutive dated visits.")
            for p in patients
            if not has_dated_visit_pair(p)
        ]
        patients = list(filter(has_dated_visit_pair, patients))
        if cohort.layout == volume_table.VOLUME_TABLE_LAYOUT:
            patient_volumes = [
                PatientVolumes(p.id, p.origin or p.id, volume_table.get_volume_series(p))
                for p in patients
            ]
            return EvaluationResult([], [], exclusions, [], patient_volumes)
        result = run_evaluation(
            self,
            patients,
            cache_directory,
            models_under_test=(),
            workers=workers,
            progress=progress,
        )
        return result.with_exclusions(exclusions)

    def run_patient(self, patient: CohortPatient, scratch_directory: Path) -> PatientResult[Any]:
        model_selection = ModelSelection(
            str(self.observer) if self.observer else None, "persistence"
        )
        twin = Twin.open("measured", scratch_directory)
        result: PatientResult[Any] = PatientResult()
        for visit in ingest_evaluable_visits(
            twin, patient, self.labels, select_mask_observer(model_selection, patient)
        ):
            result.record_visit(visit)
            if isinstance(visit, Problem) and visit.reason == "not-evaluable":
                result.exclusions.append(visit)
        return result


def has_dated_visit_pair(patient: CohortPatient) -> bool:
    """Return whether `patient` has two consecutive dated visits."""
    return any(
        VolumeSeries(tuple(Measurement(v.day, {}) for v in patient.visits)).iterate_visit_pairs()
    )
