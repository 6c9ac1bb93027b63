"""One patient's Zarr directory: immutable groups under a root that is replaced atomically.

This layer does not interpret visits or states. docs/store.md describes the format.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from twin.core.atomic_write import rename_durably
from twin.core.errors import DamageError
from twin.stores import filesystem
from twin.stores.zarr.locking import acquire_write_lock
from twin.stores.zarr.metadata import load_root
from twin.stores.zarr.snapshot import Snapshot, StaleSnapshotError
from twin.stores.zarr.transaction import Transaction

__all__ = ["Snapshot", "Timeline", "Transaction"]


class Timeline:
    """A picklable handle to a twin's directory. Writers are serialized; readers never block."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def load_snapshot(self) -> Snapshot:
        """Return the latest commit.

        To read arrays during concurrent writes, use `read_with_retry`.
        """
        # A lazy array may be read after a `chdir`, or in another process.
        return Snapshot(self.path.absolute(), load_root(self.path))

    def read_with_retry[T](self, reader: Callable[[Snapshot], T]) -> T:
        """Return `reader(snapshot)`, retrying on a new snapshot after a `StaleSnapshotError`."""
        while True:
            with suppress(StaleSnapshotError):
                return reader(self.load_snapshot())

    @contextmanager
    def begin_transaction(self) -> Iterator[Transaction]:
        """Yield a transaction under the patient's write lock.

        Uncommitted writes are rolled back.
        """
        twin_path = self._resolve_path()
        with (
            acquire_write_lock(twin_path) as scratch_path,
            closing(Transaction(twin_path, scratch_path)) as transaction,
        ):
            yield transaction

    def verify_integrity(self) -> list[str]:
        """Verify all live arrays and metadata, and return one message per failure."""
        try:
            return self.read_with_retry(Snapshot.find_integrity_errors)
        except DamageError as error:
            return [str(error)]

    def delete_twin(self) -> bool:
        """Delete the twin atomically, even if it is damaged, and return whether it existed.

        If it does not exist, acquiring the lock still completes an interrupted deletion.

        Raises:
            StoreError: If the directory is foreign, has a newer format, or cannot be deleted.
        """
        twin_path = self._resolve_path()
        with filesystem.translate_os_errors("delete", self.path):
            if not twin_path.parent.exists():
                return False
            with acquire_write_lock(twin_path) as scratch_path:
                with suppress(DamageError):
                    load_root(twin_path)  # rejects a foreign directory or a newer format
                if existed := twin_path.exists():
                    rename_durably(twin_path, scratch_path)
                    filesystem.remove_tree(scratch_path)
                if self.path.is_symlink():
                    self.path.unlink()
                return existed

    def _resolve_path(self) -> Path:
        # All symbolic links to a twin must resolve to the same lock.
        with filesystem.translate_os_errors("find", self.path):
            return self.path.resolve()
