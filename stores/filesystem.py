"""Durable file writes, and the translation of OS errors to user-facing ones."""

import errno
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from twin.core.atomic_write import sync_directory, sync_file
from twin.core.errors import StoreError

_DISK_FULL_REMEDY = "Free some space and try again."
_NOT_A_DIRECTORY_REMEDY = (
    "A component of the path is a file, not a directory. Move it, or choose another store."
)
_PERMISSION_REMEDY = "Check its permissions, or choose another store."
_REMEDY_BY_ERRNO = {
    errno.ENOSPC: _DISK_FULL_REMEDY,
    errno.EDQUOT: _DISK_FULL_REMEDY,
    errno.EROFS: "Copy the store to a writable disk, or choose another store.",
    errno.EACCES: _PERMISSION_REMEDY,
    errno.EPERM: _PERMISSION_REMEDY,
    errno.ENOTDIR: _NOT_A_DIRECTORY_REMEDY,
    errno.EEXIST: _NOT_A_DIRECTORY_REMEDY,
}


@contextmanager
def translate_os_errors(action: str, path: Path) -> Iterator[None]:
    """Re-raise an `OSError` as a `StoreError`: "Cannot <action> <path>: <cause>. <remedy>"."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDY_BY_ERRNO.get(error.errno or 0, "Check the disk and try again.")
        raise StoreError(f"Cannot {action} {path}: {error.strerror or error}. {remedy}") from error


def read_bytes_or_empty(path: Path) -> bytes:
    """Return the content of `path`, or b"" if it does not exist or is a directory."""
    try:
        return path.read_bytes()
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:
        return b""


def write_tree_durably(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write and sync `files`, keyed by path relative to `directory`, and sync their parents."""
    for relative_path, content in files.items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_bytes(content)
        sync_file(directory / relative_path)
    for parent in sorted(
        {parent for relative_path in files for parent in Path(relative_path).parents}
    ):
        sync_directory(directory / parent)


def remove_tree(directory: Path) -> None:
    """Delete `directory` recursively if it exists."""
    if directory.exists():
        shutil.rmtree(directory)
