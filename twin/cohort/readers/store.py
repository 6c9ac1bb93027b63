"""Reader of an existing store as a cohort."""

from pathlib import Path

from twin.cohort.types import Cohort, CohortPatient, CohortVisit, Problem
from twin.core.errors import StoreError
from twin.engine.ingest.stored_visit import StoredVisit
from twin.stores.catalog import list_patients
from twin.stores.schema.serialization import read_index
from twin.stores.zarr.timeline import Timeline

STORE_LAYOUT = "store"


def read_store_cohort(path: Path) -> Cohort | None:
    """Read the store, or the single twin, at `path`. Return None if `path` is neither."""
    if not path.is_dir():
        return None
    store_directory, patient_ids = (
        (path.parent, [path.stem]) if path.suffix == ".zarr" else (path, None)
    )
    patients, problems = [], []
    simulated = False
    for patient_id in patient_ids or list_patients(store_directory):
        twin_path = store_directory / f"{patient_id}.zarr"
        try:
            index = read_index(Timeline(twin_path).load_snapshot())
        except StoreError as error:
            problems.append(Problem(patient_id, None, "unreadable-twin", str(error)))
            continue
        visits = tuple(
            CohortVisit(v.id, StoredVisit.from_record(twin_path, v)) for v in index.visits
        )
        enrolment = index.enrolment
        simulated |= enrolment.simulated
        patients.append(
            CohortPatient(
                patient_id,
                visits,
                index.treatments,
                enrolment.split,
                index.day_zero,
                enrolment.origin,
            )
        )
    if not (patients or problems):
        return None
    return Cohort(STORE_LAYOUT, tuple(patients), tuple(problems), simulated)
