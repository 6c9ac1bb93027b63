"""Staged writes to a user's output directory that never overwrite the user's own files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from pydantic import BaseModel

from twin.core.atomic_write import replace_file
from twin.core.errors import InputError
from twin.core.hashing import compute_file_digest
from twin.stores.catalog import find_enclosing_twin, is_dedicated_store, is_reserved_by_store
from twin.stores.filesystem import translate_os_errors

OUTPUT_INDEX_FILENAME = ".twin-output.json"


class _OutputIndex(BaseModel):
    """The record that distinguishes earlier output from files that a user edited.

    Attributes:
        files: The SHA-256 digest of each file as written, by relative path.
        owner: The hash of the identifier of the patient whose export the directory holds.
        owned: The relative paths of that export's files.
    """

    files: dict[str, str] = {}
    owner: str | None = None
    owned: list[str] = []


def check_outside_store(output_path: Path) -> None:
    """Raise `InputError` if `output_path` is in a twin, or in a directory that holds only twins.

    A directory that also holds the user's files, as with `--store .`, accepts output, except under
    a name that the store reserves.
    """
    if twin_path := find_enclosing_twin(output_path):
        raise InputError(
            f"The output path {output_path} is inside the twin {twin_path.name}, where the next "
            "write could delete it. Choose a path outside the store."
        )
    resolved_path = Path(os.path.realpath(output_path))
    for path in (resolved_path, *resolved_path.parents):
        if is_dedicated_store(path) or is_reserved_by_store(path):
            raise InputError(
                f"The output path {output_path} is inside a store, at {path}. Choose a path "
                "outside the store."
            )


def create_output_directory(output_directory: Path) -> None:
    """Create `output_directory` and its parents if needed.

    Raises:
        InputError: If it is inside a store, or cannot be created.
    """
    check_outside_store(output_directory)
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The output directory {output_directory} cannot be created: {error.strerror}. "
            "Choose another path."
        ) from error


@contextmanager
def stage_output_directory(output_directory: Path, owner: str | None = None) -> Iterator[Path]:
    """Yield a staging directory whose files move to `output_directory` if the block succeeds.

    A staged file replaces only unmodified earlier output, never, for example, a corrected mask.

    Args:
        output_directory: The destination, which is created if needed.
        owner: The identifier of the exported patient. A directory has at most one owner, whose
            earlier files are deleted if they are unmodified and were not staged again.

    Raises:
        InputError: If the directory is inside a store, cannot be created or has another owner, or a
            staged file would replace an edited or foreign one.
        StoreError: If a file cannot be written.
    """
    create_output_directory(output_directory)
    with translate_os_errors("write to", output_directory):
        output_index = _read_output_index(output_directory)
        owner = owner and xxhash.xxh3_64_hexdigest(os.fsencode(owner))
        if owner and output_index.owner not in (None, owner):
            raise InputError(
                f"{output_directory} holds another patient's export. Use a separate directory for "
                "each patient."
            )
        with tempfile.TemporaryDirectory(
            dir=output_directory, prefix=".writing-"
        ) as temporary_name:
            staging_directory = Path(temporary_name)
            yield staging_directory
            staged_digests = {
                path.relative_to(staging_directory).as_posix(): compute_file_digest(path)
                for path in staging_directory.rglob("*")
                if path.is_file()
            }
            for relative_path, digest in staged_digests.items():
                if compute_file_digest(output_directory / relative_path) not in (
                    "",
                    digest,
                    output_index.files.get(relative_path),
                ):
                    raise InputError(
                        f"{output_directory / relative_path} was edited, or was not written by "
                        "twin, and would be replaced. Move it, or choose another directory."
                    )
            if owner:
                _remove_unmodified_files(
                    output_directory, set(output_index.owned) - staged_digests.keys(), output_index
                )
                output_index.owner, output_index.owned = owner, sorted(staged_digests)
            output_index.files = dict(sorted((output_index.files | staged_digests).items()))
            (staging_directory / OUTPUT_INDEX_FILENAME).write_text(
                output_index.model_dump_json(), "utf-8"
            )
            for relative_path in (*staged_digests, OUTPUT_INDEX_FILENAME):
                (output_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
                replace_file(staging_directory / relative_path, output_directory / relative_path)


def _remove_unmodified_files(
    output_directory: Path, relative_paths: set[str], output_index: _OutputIndex
) -> None:
    for relative_path in relative_paths:
        path = output_directory / relative_path
        is_inside = path.resolve().is_relative_to(output_directory.resolve())
        if is_inside and compute_file_digest(path) == output_index.files.get(relative_path):
            with suppress(OSError):
                path.unlink()
                path.parent.rmdir()


def _read_output_index(output_directory: Path) -> _OutputIndex:
    try:
        return _OutputIndex.model_validate_json(
            (output_directory / OUTPUT_INDEX_FILENAME).read_bytes()
        )
    except FileNotFoundError, ValueError:
        return _OutputIndex()
