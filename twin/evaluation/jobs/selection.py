"""Selection of the results to score: one split, no training patients, and each scan once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from twin.cohort.splits import assign_splits, find_split_leaks
from twin.cohort.types import Cohort, CohortPatient, Problem
from twin.cohort.workers import Workers
from twin.core.errors import InputError
from twin.core.progress import ProgressCallback
from twin.core.protocols import ModelInfo
from twin.core.volume_series import VolumeSeries
from twin.evaluation.jobs.runner import PatientJob, PatientResult, run_job
from twin.evaluation.rows import VisitRow
from twin.report.replay_summary import CohortSummary, ProblemRecord

Split = Literal["all", "train", "validation", "test"]


@dataclass(frozen=True)
class PatientVolumes:
    """A patient's volumes. The scans of `repeated_days` are scored under another ID."""

    id: str
    person: str
    series: VolumeSeries
    repeated_days: frozenset[int | None] = frozenset()


@dataclass(frozen=True)
class PatientRow[Row]:
    """A job's row and its patient. Patients who share a scan or an origin are one `person`."""

    patient: str
    person: str
    row: Row


@dataclass(frozen=True)
class EvaluationResult[Row]:
    """A job's results for a cohort, without training patients and repeated scans.

    Attributes:
        scan_digests: The content digests of the scans of every included patient.
        patient_volumes: The volumes of every included patient.
    """

    rows: list[PatientRow[Row]]
    scan_digests: list[str]
    exclusions: list[Problem]
    failures: list[Problem]
    patient_volumes: list[PatientVolumes]

    def with_exclusions(self, exclusions: list[Problem]) -> Self:
        """Return a copy that lists `exclusions` before its own."""
        return replace(self, exclusions=exclusions + self.exclusions)

    def summarize_cohort(self, cohort: Cohort) -> CohortSummary:
        """Return the exclusions, failures and problems of this result and of its `cohort`."""
        to_record = ProblemRecord.model_validate
        return CohortSummary(
            layout=cohort.layout,
            simulated=cohort.simulated,
            exclusion_counts=dict(sorted(Counter(p.reason for p in self.exclusions).items())),
            exclusions=[to_record(problem) for problem in self.exclusions],
            failures=[to_record(problem) for problem in (*cohort.failures, *self.failures)],
            problems=[to_record(problem) for problem in cohort.problems],
        )


def tabulate_rows[Row](rows: Iterable[PatientRow[Row]]) -> pd.DataFrame:
    """Return a table with the columns `patient`, `person` and the fields of the rows."""
    return pd.DataFrame({"patient": r.patient, "person": r.person, **vars(r.row)} for r in rows)


def select_split(cohort: Cohort, split: Split) -> tuple[list[CohortPatient], list[Problem]]:
    """Return the patients of `split`, and an exclusion for each other patient.

    Raises:
        InputError: If the split is empty, or one origin occurs in two splits.
    """
    if split == "all":
        return list(cohort.patients), []
    if leaks := find_split_leaks(cohort.patients):
        raise InputError(leaks[0].message)
    patients = assign_splits(cohort).patients
    exclusions = [
        Problem(p.id, None, "other-split", f"{p.id} is in the {p.split} split.")
        for p in patients
        if p.split != split
    ]
    if len(exclusions) == len(patients):
        raise InputError(f"No patient is in the {split} split. Give others with --splits FILE.")
    return [patient for patient in patients if patient.split == split], exclusions


def run_evaluation[Row: VisitRow](
    job: PatientJob[Row],
    patients: Sequence[CohortPatient],
    cache_directory: Path,
    *,
    models_under_test: Sequence[ModelInfo],
    workers: Workers,
    progress: ProgressCallback,
) -> EvaluationResult[Row]:
    """Run `job` on `patients`, and exclude repeated scans and training patients.

    A person is excluded if any model in `models_under_test` was trained on one of their scans.
    """
    results = run_job(job, patients, cache_directory.resolve(), workers, progress)
    person_by_patient = _group_patients_by_person(patients, results)
    training_people = {
        person_by_patient[p.id]
        for p in patients
        if _is_training_patient(p, results[p.id], models_under_test)
    }
    rows: list[PatientRow[Row]] = []
    scan_digests: list[str] = []
    exclusions: list[Problem] = []
    patient_by_digest: dict[str, str] = {}
    for patient in (p.id for p in patients):
        result, person = results[patient], person_by_patient[patient]
        if person in training_people:
            message = f"{patient} was used to train or tune a model under test."
            exclusions.append(Problem(patient, None, "training-patient", message))
            continue
        exclusions += result.exclusions
        scan_digests += result.marks
        duplicate_messages = {}
        for row in result.rows:
            other_patients = {
                patient_by_digest.setdefault(digest, patient) for digest in row.marks
            } - {patient}
            if other_patients:
                duplicate_messages[row.visit] = (
                    f"{patient}, {row.visit} is a scan of {min(other_patients)} too."
                )
            else:
                rows.append(PatientRow(patient, person, row))
        exclusions += [
            Problem(patient, visit_name, "duplicate-scan", message)
            for visit_name, message in duplicate_messages.items()
        ]
    failures = [failure for patient in patients for failure in results[patient.id].failures]
    included_patients = [
        patient for patient in patients if person_by_patient[patient.id] not in training_people
    ]
    patient_volumes = list(_iterate_patient_volumes(included_patients, results, person_by_patient))
    return EvaluationResult(rows, scan_digests, exclusions, failures, patient_volumes)


def _iterate_patient_volumes(
    patients: Sequence[CohortPatient],
    results: Mapping[str, PatientResult[Any]],
    person_by_patient: dict[str, str],
) -> Iterator[PatientVolumes]:
    patient_by_digest: dict[str, str] = {}
    for patient in patients:
        result = results[patient.id]
        repeated_days = frozenset(
            visit.measured.day
            for visit in result.visits[1:]
            if {patient_by_digest.setdefault(digest, patient.id) for digest in visit.marks}
            - {patient.id}
        )
        yield PatientVolumes(
            patient.id,
            person_by_patient[patient.id],
            result.get_volume_series(patient),
            repeated_days,
        )


def _is_training_patient(
    patient: CohortPatient, result: PatientResult[Any], models: Sequence[ModelInfo]
) -> bool:
    """Return whether any of `models` was trained on `patient`.

    A trained model that lists no scans is assumed to have used the cohort's training split.
    """
    return any(
        not info.training_scans.isdisjoint(result.marks)
        if info.training_scans
        else info.trained_on is not None and patient.split == "train"
        for info in models
    )


def _group_patients_by_person(
    patients: Sequence[CohortPatient], results: Mapping[str, PatientResult[Any]]
) -> dict[str, str]:
    people = DisjointSet(patient.id for patient in patients)
    patient_by_key: dict[str, str] = {}
    for patient in patients:
        for identity_key in filter(None, (patient.origin, *results[patient.id].marks)):
            people.merge(patient_by_key.setdefault(identity_key, patient.id), patient.id)
    return {patient.id: min(people.subset(patient.id)) for patient in patients}
