"""Execution of a job per patient, with cached results from which a rerun resumes."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Protocol
from uuid import uuid4

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from twin.cohort.importing import ingest_visits, make_quality_problem
from twin.cohort.types import CohortPatient, Problem
from twin.cohort.workers import Workers
from twin.core.atomic_write import write_atomically
from twin.core.errors import InputError
from twin.core.hashing import compute_content_key
from twin.core.progress import ProgressCallback
from twin.core.quality import QUALITY_CHECKS_VERSION
from twin.core.surgery import SURGERY_RULE_VERSION
from twin.core.volume_series import Measurement, VolumeSeries
from twin.engine.ingest.types import IngestResult
from twin.engine.model_selection import ModelSelection
from twin.engine.twin import Twin
from twin.stores.filesystem import translate_os_errors
from twin.stores.output_directory import create_output_directory


@dataclass(frozen=True)
class MeasuredVisit:
    """An ingested visit: `measured` is its day and volumes, and `marks` its scan digests."""

    measured: Measurement
    marks: tuple[str, ...]


@dataclass(frozen=True)
class PatientResult[Row]:
    """What a job found for one patient. Field names are the keys of the job file.

    Attributes:
        rows: The job's scores.
        marks: The content digests of every scan that was ingested.
        exclusions: What was not scored.
        failures: Supplied input that could not be used.
        visits: The visits that were added to the twin, in time order.
    """

    rows: list[Row] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)
    exclusions: list[Problem] = field(default_factory=list)
    failures: list[Problem] = field(default_factory=list)
    visits: list[MeasuredVisit] = field(default_factory=list)

    def record_visit(self, visit: IngestResult | Problem) -> None:
        """Record the digests and volumes of an ingested visit, or the failure to ingest it."""
        if isinstance(visit, IngestResult):
            self.marks.extend(visit.scan_digests)
            if visit.outcome == "added":
                measurement = Measurement(visit.day, visit.volumes_ml, visit.after_surgery)
                self.visits.append(MeasuredVisit(measurement, visit.scan_digests))
        elif visit.is_failure and visit not in self.failures:
            self.failures.append(visit)

    def get_volume_series(self, patient: CohortPatient) -> VolumeSeries:
        """Return the volumes recorded so far, with the treatments of `patient`."""
        visits = tuple(visit.measured for visit in self.visits)
        return VolumeSeries(visits, patient.treatments)


def ingest_evaluable_visits(
    twin: Twin, patient: CohortPatient, labels: str | None, choices: ModelSelection
) -> Iterator[IngestResult | Problem]:
    """As `ingest_visits`, but a visit that failed a quality check yields a `Problem`."""
    results = ingest_visits(twin, patient, labels, choices)
    for visit, result in zip(patient.visits, results, strict=True):
        if isinstance(result, IngestResult) and not result.evaluable:
            yield make_quality_problem(patient.id, visit.name, result)
        else:
            yield result


class PatientJob[Row](Protocol):
    """Work that runs once per patient, possibly in another process."""

    @property
    def result_adapter(self) -> TypeAdapter[PatientResult[Row]]:
        """Validates the content of a job file."""
        ...

    @property
    def identity(self) -> object:
        """JSON that changes whenever the job's results would."""
        ...

    def run_patient(
        self, patient: CohortPatient, scratch_directory: Path
    ) -> PatientResult[Row]: ...


def run_job[Row](
    job: PatientJob[Row],
    patients: Sequence[CohortPatient],
    cache_directory: Path,
    workers: Workers,
    progress: ProgressCallback,
) -> dict[str, PatientResult[Row]]:
    """Run `job` on each of `patients`, and return the results by patient ID.

    A result in `cache_directory`, for the same files and settings, is reused.

    Raises:
        InputError: If another run is using `cache_directory`, or it cannot be created.
        StoreError: If a result cannot be written.
    """
    settings_key = compute_content_key(
        version("glioma-twin"), SURGERY_RULE_VERSION, QUALITY_CHECKS_VERSION, job.identity
    )
    result_paths = {
        p.id: cache_directory / f"{compute_content_key(settings_key, p.cache_key_parts)}.json"
        for p in patients
    }
    with _lock_scratch_directory(cache_directory) as scratch_directory:
        results = {
            patient_id: cached
            for patient_id, path in result_paths.items()
            if (cached := _load_result(job, path))
        }
        pending = [patient for patient in patients if patient.id not in results]
        for patient, result in workers.map_patients(
            partial(_run_in_scratch_directory, job, scratch_directory), pending
        ):
            if isinstance(result, Problem):
                result = PatientResult(
                    exclusions=[replace(result, reason="failed")], failures=[result]
                )
            results[patient.id] = result
            if not result.failures:  # A failure may be transient, so it is not cached.
                with (
                    translate_os_errors("write to", cache_directory),
                    write_atomically(result_paths[patient.id]) as path,
                ):
                    path.write_text(json.dumps(asdict(result)))
            progress(f"Finished {len(results)} of {len(patients)} patients")
    return results


@contextmanager
def _lock_scratch_directory(cache_directory: Path) -> Iterator[Path]:
    """Lock `cache_directory`, and yield a scratch directory that is deleted on exit.

    The path is fixed, so that the files of a killed run are deleted too.
    """
    create_output_directory(cache_directory)
    scratch_directory = cache_directory / ".twin-scratch"
    try:
        lock = FileLock(cache_directory / ".twin-lock").acquire(timeout=0)
    except Timeout as error:
        raise InputError(
            f"Another run is writing to {cache_directory.parent}. Choose another --out."
        ) from error
    with lock:
        try:
            yield scratch_directory
        finally:
            shutil.rmtree(scratch_directory, ignore_errors=True)


def _run_in_scratch_directory[Row](
    job: PatientJob[Row], scratch_directory: Path, patient: CohortPatient
) -> PatientResult[Row]:
    patient_directory = scratch_directory / uuid4().hex
    try:
        return job.run_patient(patient, patient_directory)
    finally:
        shutil.rmtree(patient_directory, ignore_errors=True)


def _load_result[Row](job: PatientJob[Row], path: Path) -> PatientResult[Row] | None:
    """Return the result in the job file `path`, or None if the file is missing or invalid."""
    try:
        return job.result_adapter.validate_python(json.loads(path.read_bytes()))
    except FileNotFoundError, ValueError:
        return None
