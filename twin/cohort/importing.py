"""Ingest of a cohort's visits and treatments into a store."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from twin.cohort.label_scheme import resolve_label_scheme
from twin.cohort.reconciliation.changes import Change
from twin.cohort.reconciliation.plan import ImportPlan, make_visit_problem, plan_import
from twin.cohort.types import Cohort, CohortPatient, Problem
from twin.cohort.workers import Workers
from twin.core.errors import InputError
from twin.core.progress import ProgressCallback, ignore_progress
from twin.core.quality import list_messages
from twin.engine.ingest.types import IngestResult
from twin.engine.model_selection import ModelSelection
from twin.engine.twin import Twin
from twin.stores.catalog import list_patients, normalize_for_comparison, resolve_store_directory
from twin.stores.schema.records import TwinIndex
from twin.stores.schema.serialization import read_index
from twin.stores.zarr.timeline import Timeline

_Planner = Callable[[TwinIndex, CohortPatient], ImportPlan]


@dataclass(frozen=True)
class ImportResult:
    """The result of an import.

    Attributes:
        outcomes: The visit count of each outcome: added, corrected or unchanged.
        failures: The visits, treatments and patients that were refused.
        changes: The differences between the cohort and the store, and how each was resolved.
        not_evaluable: The visits that were stored and failed a quality check, by visit ID.
    """

    outcomes: dict[str, int]
    failures: list[Problem]
    changes: list[Change]
    not_evaluable: list[Problem]


def import_cohort(
    cohort: Cohort,
    store: str | Path | None = None,
    *,
    labels: str | None = None,
    choices: ModelSelection = ModelSelection(),
    workers: Workers = Workers(),
    progress: ProgressCallback = ignore_progress,
) -> ImportResult:
    """Make the store agree with `cohort`. A visit that it no longer lists is reported, and kept.

    Args:
        cohort: The patients to import.
        store: The store directory, or None for the default store.
        labels: The label scheme of the masks.
        choices: The models to ingest with.
        workers: Where the patients are processed.
        progress: Receives a message after each patient.

    Raises:
        InputError: If `labels` is invalid, or is required and missing.
    """
    labels = resolve_label_scheme(cohort, labels)
    store_directory = resolve_store_directory(store).resolve()
    task = partial(
        _import_patient,
        store_directory,
        choices.resolve_paths(),
        _bind_planner(cohort, labels),
        labels,
    )
    outcomes: Counter[str] = Counter()
    failures, changes = cohort.failures, _report_unlisted_patients(cohort, store_directory)
    not_evaluable = []
    for completed_count, (patient, results) in enumerate(
        workers.map_patients(task, cohort.patients), start=1
    ):
        progress(f"Imported {completed_count} of {len(cohort.patients)} patients")
        for result in [results] if isinstance(results, Problem) else results:
            if isinstance(result, Problem):
                failures.append(result)
            elif isinstance(result, Change):
                changes.append(result)
            else:
                outcomes[result.outcome] += 1
                if not result.evaluable:
                    not_evaluable.append(make_quality_problem(patient.id, result.id, result))
    failures.sort(key=lambda failure: failure.patient or "")
    not_evaluable.sort(key=lambda problem: problem.patient or "")
    changes.sort(key=lambda change: change.patient)
    return ImportResult(dict(outcomes), failures, changes, not_evaluable)


def make_quality_problem(patient_id: str, visit_name: str, result: IngestResult) -> Problem:
    """Return the `not-evaluable` problem of a visit that failed a quality check."""
    cause = " ".join(list_messages(result.quality))
    message = f"{patient_id}, {visit_name} is not evaluable. {cause}"
    return Problem(patient_id, visit_name, "not-evaluable", message)


def preview_import(
    cohort: Cohort,
    store: str | Path | None = None,
    *,
    labels: str | None = None,
    workers: Workers = Workers(),
) -> list[Change]:
    """Return what `import_cohort` would change, and write nothing.

    Voxels are read only for patients whose twin has visits.
    """
    store_directory = resolve_store_directory(store).resolve()
    task = partial(_preview_patient, store_directory, _bind_planner(cohort, labels))
    stored_ids = set(list_patients(store_directory))
    changes = _report_unlisted_patients(cohort, store_directory)
    for patient, result in (
        *workers.map_patients(task, [p for p in cohort.patients if p.id in stored_ids]),
        *Workers(1).map_patients(task, [p for p in cohort.patients if p.id not in stored_ids]),
    ):
        changes += (
            [Change(patient.id, None, "refuse", result.message)]
            if isinstance(result, Problem)
            else result
        )
    return sorted(changes, key=lambda change: change.patient)


def ingest_visits(
    twin: Twin,
    patient: CohortPatient,
    labels: str | None,
    choices: ModelSelection,
) -> Iterator[IngestResult | Problem]:
    """Record the enrolment of `patient` in an empty `twin`, then ingest the visits in order.

    Each visit's result is yielded before the next visit is read. An invalid visit yields a
    `Problem`, and the remaining visits are still ingested.
    """
    plan = plan_import(_read_twin_index(twin), patient, labels, simulated=False)
    return _execute_plan(twin, patient.id, plan, labels, choices)


def _bind_planner(cohort: Cohort, labels: str | None) -> _Planner:
    return partial(
        plan_import, labels=labels, simulated=cohort.simulated, cohort_problems=cohort.problems
    )


def _read_twin_index(twin: Twin) -> TwinIndex:
    return read_index(Timeline(twin.path).load_snapshot())


def _execute_plan(
    twin: Twin, patient_id: str, plan: ImportPlan, labels: str | None, choices: ModelSelection
) -> Iterator[IngestResult | Problem]:
    twin.record_enrolment(
        plan.enrolment, day_zero=plan.axis.day_zero, offset_days=plan.axis.twin_offset_days
    )
    for visit, step in plan.steps:
        if isinstance(step, Problem):
            yield step
            continue
        try:
            yield twin.ingest(step, labels=labels, **vars(choices))
        except InputError as error:
            yield make_visit_problem(patient_id, visit, error)


def _import_patient(
    store_directory: Path,
    choices: ModelSelection,
    planner: _Planner,
    labels: str | None,
    patient: CohortPatient,
) -> list[IngestResult | Problem | Change]:
    twin = Twin.open(patient.id, store_directory)
    plan = planner(_read_twin_index(twin), patient)
    results = [*plan.problems, *_execute_plan(twin, patient.id, plan, labels, choices)]
    failed_visits = {result.visit for result in results if isinstance(result, Problem)} - {None}
    applied_changes = (
        change
        for change in plan.changes
        if change.action != "refuse" and change.visit not in failed_visits
    )
    return [*results, *applied_changes]


def _preview_patient(
    store_directory: Path, planner: _Planner, patient: CohortPatient
) -> list[Change]:
    twin = Twin.open(patient.id, store_directory)
    return planner(_read_twin_index(twin), patient).changes


def _report_unlisted_patients(cohort: Cohort, store_directory: Path) -> list[Change]:
    listed_ids = {normalize_for_comparison(patient.id) for patient in cohort.patients}
    return [
        Change(patient_id, None, "unlisted", f"{patient_id} is not in the cohort, and is kept.")
        for patient_id in list_patients(store_directory)
        if normalize_for_comparison(patient_id) not in listed_ids
    ]
