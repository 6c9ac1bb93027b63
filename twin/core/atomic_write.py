"""Atomic, durable file replacement: a reader never sees partially written content."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def write_atomically(path: Path, *, temporary_name: str | None = None) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is deleted otherwise.

    Args:
        path: The file to create or replace. Its directory must exist.
        temporary_name: The name of the temporary file, in the directory of `path`. The default is
            unique, so concurrent writers are safe. A sole writer may pass a fixed name, so that
            its next write reuses the file that a killed process left behind.

    Raises:
        OSError: If the file cannot be synced or renamed.
    """
    temporary_path = path.with_name(temporary_name or f".writing-{secrets.token_hex(8)}")
    try:
        yield temporary_path
        replace_file(temporary_path, path)
    except BaseException:
        with suppress(OSError):  # report the original error
            temporary_path.unlink()
        raise


def replace_file(source_path: Path, target_path: Path) -> None:
    """Sync the closed file `source_path`, then rename it to `target_path`, or raise `OSError`."""
    sync_file(source_path)
    rename_durably(source_path, target_path)


def rename_durably(source_path: Path, target_path: Path) -> None:
    """Rename a file or directory within one file system and sync the rename, or raise `OSError`."""
    source_path.replace(target_path)
    sync_directory(target_path.parent)


def sync_file(path: Path) -> None:
    """Flush the content of the file `path` to disk, or raise `OSError`."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, which syncing its files does not do.

    Raises:
        OSError: If the directory cannot be opened or synced.
    """
    if os.name == "nt":  # Windows cannot open a directory
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)
