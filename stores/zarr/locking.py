"""The per-patient write lock and its scratch directory, both deleted on release."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from twin.stores import filesystem
from twin.stores.catalog import LOCK_PREFIX, normalize_for_comparison
from twin.stores.zarr.metadata import compute_checksum


@contextmanager
def acquire_write_lock(twin_path: Path) -> Iterator[Path]:
    """Block until the lock of `twin_path` is held, and yield a scratch path beside the twin.

    The scratch path does not exist on entry, and is deleted on exit.

    Raises:
        StoreError: If the store directory is not writable.
    """
    lock_stem = twin_path.with_name(
        LOCK_PREFIX + compute_checksum(os.fsencode(normalize_for_comparison(twin_path.name)))
    )
    with ExitStack() as stack:
        with filesystem.translate_os_errors("write to", twin_path.parent):
            twin_path.parent.mkdir(parents=True, exist_ok=True)
            _remove_stale_locks(twin_path.parent)
            scratch_path = stack.enter_context(_hold_lock(lock_stem, blocking=True))
        yield scratch_path


@contextmanager
def _hold_lock(lock_stem: Path, *, blocking: bool) -> Iterator[Path]:
    from filelock import FileLock  # slow to import, and readers never lock

    lock_file, scratch_path = lock_stem.with_suffix(".lock"), lock_stem.with_suffix(".scratch")
    with FileLock(lock_file, timeout=-1 if blocking else 0):
        try:
            filesystem.remove_tree(scratch_path)
            yield scratch_path
        finally:
            with suppress(OSError):  # the next writer deletes any remainder
                filesystem.remove_tree(scratch_path)
                # Unlink while holding the lock: filelock retries if it acquired an unlinked file.
                lock_file.unlink()


def _remove_stale_locks(store_directory: Path) -> None:
    """Delete what killed writers left for any patient, who may never be written again."""
    for lock_stem in {path.with_suffix("") for path in store_directory.glob(f"{LOCK_PREFIX}*")}:
        with suppress(OSError), _hold_lock(lock_stem, blocking=False):  # an active lock times out
            pass
