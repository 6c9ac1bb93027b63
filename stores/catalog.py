"""Resolution of the store directory, and the patient IDs in it."""

import os
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from twin.core.errors import InputError, StoreError
from twin.stores import filesystem
from twin.stores.zarr.metadata import METADATA_FILE, ForeignDirectoryError, load_root

TWIN_SUFFIX = ".zarr"
# Begins the names of lock files and scratch directories.
LOCK_PREFIX = ".twin-"

# File systems allow 255 bytes per name; the remainder is reserved for suffixes.
MAX_ID_BYTES = 200


def resolve_store_directory(store: str | Path | None) -> Path:
    """Return `store` if given, else `$TWIN_STORE`, else ./twins, with `~` expanded."""
    return Path(store or os.environ.get("TWIN_STORE") or "twins").expanduser()


def resolve_patient_path(store_directory: Path, patient: str) -> Path:
    """Return the path of the twin of `patient` in `store_directory`, which need not exist.

    Raises:
        InputError: If `patient` is not a safe path segment on every file system, or differs only in
            case from an existing ID, or `store_directory` is inside a twin.
        StoreError: If `store_directory` cannot be listed.
    """
    if id_error := _find_id_error(patient):
        raise InputError(
            f"{patient!r} cannot be a patient ID: it {id_error}. Use one such as 'patient042'."
        )
    if twin_path := find_enclosing_twin(store_directory):
        raise InputError(
            f"The store {store_directory} is, or is inside, the twin {twin_path.name}, which "
            "deletes directories that it does not list. Pass the twin's parent directory, or "
            "another one, to --store."
        )
    colliding_ids = [
        existing_id
        for existing_id in _list_candidate_ids(store_directory)
        if normalize_for_comparison(existing_id) == normalize_for_comparison(patient)
    ]
    for existing_id in colliding_ids:
        if _normalize_nfc(existing_id) == _normalize_nfc(patient):
            return store_directory / (existing_id + TWIN_SUFFIX)
    if colliding_ids:
        raise InputError(
            f"{patient!r} differs only in case from {colliding_ids[0]!r} in {store_directory}, "
            f"and many file systems would merge the two. Use {colliding_ids[0]!r} for that "
            "patient, or another ID."
        )
    return store_directory / (_normalize_nfc(patient) + TWIN_SUFFIX)


def list_patients(store_directory: Path) -> list[str]:
    """Return the IDs of all twins, including damaged ones, in natural order (p2 before p10)."""
    patients = [
        patient
        for patient in _list_candidate_ids(store_directory)
        if _is_twin(store_directory / (patient + TWIN_SUFFIX))
    ]
    return sorted(patients, key=make_natural_sort_key)


def find_enclosing_twin(path: Path) -> Path | None:
    """Return the twin that is `path` or contains it, following symbolic links; None if none is."""
    resolved_path = Path(os.path.realpath(path))
    for directory in (resolved_path, *resolved_path.parents):
        # The target of a linked twin may have any name. These checks raise no `OSError`.
        is_candidate = directory.suffix == TWIN_SUFFIX or os.path.isfile(directory / METADATA_FILE)  # noqa: PTH113
        if is_candidate and _is_twin(directory):
            return directory
    return None


def is_dedicated_store(directory: Path) -> bool:
    """Return whether `directory` contains a twin, and otherwise only hidden entries."""
    paths = []
    with suppress(OSError):
        for path in directory.iterdir():
            if not path.name.startswith("."):
                if path.suffix != TWIN_SUFFIX:
                    return False
                paths.append(path)
    return any(map(_is_twin, paths))


def is_reserved_by_store(path: Path) -> bool:
    """Return whether `path` is beside a twin, and is named like a twin or a scratch directory."""
    is_reserved_name = path.suffix == TWIN_SUFFIX or path.name.startswith(LOCK_PREFIX)
    return is_reserved_name and any(map(_is_twin, path.parent.glob(f"*{TWIN_SUFFIX}")))


def normalize_for_comparison(name: str) -> str:
    """Return `name` case-folded and NFC-normalized, for case-insensitive comparison."""
    return _normalize_nfc(_normalize_nfc(name).casefold())


def _normalize_nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _find_id_error(patient: str) -> str | None:
    if not patient:
        return "is empty"
    if "/" in patient or "\\" in patient:
        return "contains a slash"
    if not patient.isprintable():
        return "contains a control or invisible character"
    if patient.startswith("."):
        return "starts with a dot"
    if patient != patient.strip():
        return "starts or ends with a space"
    if len(patient.encode()) > MAX_ID_BYTES:
        return f"is longer than {MAX_ID_BYTES} bytes"
    return None


def _list_candidate_ids(store_directory: Path) -> list[str]:
    with filesystem.translate_os_errors("read the store", store_directory):
        try:
            names = [entry.name for entry in store_directory.iterdir()]
        except FileNotFoundError:
            return []
    ids = [name.removesuffix(TWIN_SUFFIX) for name in names if name.endswith(TWIN_SUFFIX)]
    return [patient for patient in ids if not _find_id_error(patient)]


def _is_twin(path: Path) -> bool:
    try:
        return load_root(path).commit_id is not None
    except ForeignDirectoryError:
        return False
    except StoreError:
        return os.path.isdir(path)  # noqa: PTH112


def make_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a case-insensitive sort key for `name` that puts visit2 before visit10."""
    from natsort import natsort_key  # only commands that list patients or visits need it

    # natsort decomposes accents. Recompose them, because the order of undated visits is stored.
    parts: Any = natsort_key(normalize_for_comparison(name))
    return [_normalize_nfc(part) if isinstance(part, str) else part for part in parts], name
