"""A store's copies of bundled checkpoints, which pinned twins use after those have changed."""

import json
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from twin.core.atomic_write import write_atomically
from twin.core.errors import DamageError
from twin.stores.filesystem import read_bytes_or_empty, translate_os_errors
from twin.stores.schema.records import ModelRecord

WEIGHTS_DIRECTORY_NAME = ".weights"
_STORE_PINS_FILENAME = "pins.json"


def get_copy_path(store_directory: Path, fingerprint: str) -> Path:
    """Return the path of the store's copy of the checkpoint with `fingerprint`."""
    return store_directory.resolve() / WEIGHTS_DIRECTORY_NAME / f"{fingerprint}.safetensors"


def is_pinned_copy(record: ModelRecord) -> bool:
    """Return whether the argument of `record` is a checkpoint that a store holds."""
    return Path(record.argument or "").parent.name == WEIGHTS_DIRECTORY_NAME


def relocate_copy(store_directory: Path, record: ModelRecord) -> ModelRecord:
    """Return `record` with the path of its copy in `store_directory`, which may have been moved."""
    if is_pinned_copy(record):
        path = get_copy_path(store_directory, record.fingerprint)
        if path.is_file():
            return record.model_copy(update={"argument": str(path)})
    return record


def write_copy(store_directory: Path, checkpoint_path: Path, fingerprint: str) -> None:
    """Copy `checkpoint_path` into the store, or raise `StoreError`."""
    _write_file(get_copy_path(store_directory, fingerprint), checkpoint_path.read_bytes())


def read_store_pins(store_directory: Path) -> dict[str, str]:
    """Return the fingerprints that new twins use, by plug-in name; empty if there are none.

    Raises:
        DamageError: If the file is invalid.
    """
    path = store_directory / WEIGHTS_DIRECTORY_NAME / _STORE_PINS_FILENAME
    with translate_os_errors("read", path):
        content = read_bytes_or_empty(path)
    try:
        return TypeAdapter(dict[str, str]).validate_json(content or b"{}")
    except ValidationError as error:
        raise DamageError(f"{path} is damaged. Restore it from a backup.") from error


def write_store_pins(store_directory: Path, fingerprints: dict[str, str]) -> None:
    """Replace the value that `read_store_pins` returns, or raise `StoreError`."""
    path = store_directory / WEIGHTS_DIRECTORY_NAME / _STORE_PINS_FILENAME
    _write_file(path, json.dumps(fingerprints).encode())


def _write_file(path: Path, content: bytes) -> None:
    with translate_os_errors("write to", path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
