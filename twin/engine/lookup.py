"""Read a twin's index and find its visits, with an error that says what is missing."""

from pathlib import Path

from twin.core.errors import InputError
from twin.stores.catalog import list_patients
from twin.stores.schema.records import TwinIndex, VisitRecord
from twin.stores.schema.serialization import read_index
from twin.stores.zarr.timeline import Snapshot


def require_index(store: Snapshot, twin_path: Path) -> TwinIndex:
    """Return the index of the twin at `twin_path`. Raises `InputError` if there is no such twin."""
    if store.index is None:
        raise make_unknown_patient_error(twin_path)
    return read_index(store)


def require_visits(store: Snapshot, twin_path: Path) -> TwinIndex:
    """As `require_index`, but also raises `InputError` if the twin has no visit."""
    index = require_index(store, twin_path)
    if not index.visits:
        raise InputError(f"{twin_path.stem} has no visit yet. Add one with `twin ingest`.")
    return index


def require_evaluable_visits(index: TwinIndex) -> TwinIndex:
    """Return `index.with_evaluable_visits()`. Raises `InputError` if no visit is evaluable."""
    index = index.with_evaluable_visits()
    if not index.visits:
        raise InputError(
            "Every visit of this twin failed a quality check, so it has no state. Run `twin show` "
            "for the findings, and correct a visit or add another."
        )
    return index


def find_visit(index: TwinIndex, visit_id: str) -> VisitRecord:
    """Return the visit with ID `visit_id`. Raises `InputError` if there is none."""
    for visit in index.visits:
        if visit.id == visit_id:
            return visit
    raise InputError(f"This twin has no visit {visit_id!r}. Run `twin show` to list its visits.")


def make_unknown_patient_error(twin_path: Path) -> InputError:
    """Return the error for a twin that does not exist at `twin_path`."""
    return InputError(
        f"There is no patient {twin_path.stem!r} in {twin_path.parent}. Run `twin list` to list "
        "the patients, or select another directory with --store."
    )


def require_patients(store_directory: Path) -> list[str]:
    """Return the patient IDs in `store_directory`. Raises `InputError` if there are none."""
    if not (patients := list_patients(store_directory)):
        raise InputError(f"{store_directory} contains no twins. Specify the store with --store.")
    return patients
