"""A read-only view of one commit of a twin."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np

from twin.core.errors import StoreError
from twin.core.grid import Grid
from twin.stores import filesystem
from twin.stores.zarr import shards
from twin.stores.zarr.metadata import (
    METADATA_FILE,
    JsonObject,
    RootMetadata,
    load_root,
    make_damage_error,
    parse_json_object,
)


class StaleSnapshotError(StoreError):
    """A later commit deleted or replaced a file that a snapshot tried to read."""


class Snapshot:
    """One commit. Metadata comes from the root; arrays are read and checksummed on demand.

    A `group` argument is a path such as "visits/NAME". An unknown group or array raises `KeyError`.

    Attributes:
        index: The committed index as JSON; None if the twin has no commit.
    """

    def __init__(self, directory: Path, root: RootMetadata) -> None:
        self.index: JsonObject | None = root.index
        self._directory = directory
        self._root = root
        self._groups = dict(root.groups)

    def __contains__(self, group: str) -> bool:
        return group in self._groups

    @property
    def store_directory(self) -> Path:
        """The directory that contains the twin, with symbolic links resolved."""
        return self._directory.resolve().parent

    def get_attributes(self, group: str) -> JsonObject:
        """Return a copy of the attributes of `group`."""
        return deepcopy(self._groups[group].attributes)

    def list_arrays(self, group: str) -> list[str]:
        """Return the names of the arrays in `group`."""
        return list(self._groups[group].arrays)

    def get_grid(self, group: str, name: str) -> Grid:
        """Return the grid that was stored with the array `name` of `group`."""
        node = self._groups[group].arrays[name]
        return Grid(tuple(node["shape"][:3]), np.array(node["attributes"]["affine"], dtype=float))

    def read_array(self, group: str, name: str) -> np.ndarray:
        """Read and verify the array `name` of `group`.

        Raises:
            DamageError: If its shard is missing or fails its checksum.
            StaleSnapshotError: If that happens after a later commit.
            StoreError: If the shard is unreadable.
        """
        node = self._groups[group].arrays[name]
        shard = self._read_file(f"{group}/{name}/{shards.get_shard_key(node)}")
        if not shards.matches_checksum(node, shard):
            cause = "differs from what was written" if shard else "is missing"
            raise self._make_read_error(f"the data of {group}/{name} {cause}")
        return shards.decode_array(node, shard)

    def read_arrays(self, group: str) -> dict[str, np.ndarray]:
        """Read all arrays of `group` in parallel, by name. Raises the errors of `read_array`."""
        return shards.map_in_threads(partial(self.read_array, group), self.list_arrays(group))

    def find_integrity_errors(self) -> list[str]:
        """Verify every file of this commit, and return one message per failure."""
        nodes = {} if self._root.commit_id is None else self._root.list_nodes()
        errors_by_path = shards.map_in_threads(
            lambda path: self._find_node_errors(path, nodes[path]), nodes
        )
        return [message for messages in errors_by_path.values() for message in messages]

    def _find_node_errors(self, path: str, node: JsonObject) -> list[str]:
        checks: list[Callable[[], object]] = [partial(self._check_metadata, path, node)]
        if node["node_type"] == "array":
            checks.append(partial(self.read_array, *path.rsplit("/", 1)))
        messages = []
        for check in checks:
            try:
                check()
            except StaleSnapshotError:
                raise
            except StoreError as error:
                messages.append(str(error))
        return messages

    def _check_metadata(self, path: str, node: JsonObject) -> None:
        stored_node = parse_json_object(self._read_file(f"{path}/{METADATA_FILE}")) or {}
        stored_node.pop("consolidated_metadata", None)  # zarr may add it to any group
        if stored_node != node:
            raise self._make_read_error(f"the metadata of {path} is missing or altered")

    def _read_file(self, path: str) -> bytes:
        with filesystem.translate_os_errors("read", self._directory / path):
            return filesystem.read_bytes_or_empty(self._directory / path)

    def _make_read_error(self, cause: str) -> StoreError:
        """Return a `DamageError` for `cause`, unless a later commit can explain the mismatch."""
        if self._is_stale():
            return StaleSnapshotError(
                f"{self._directory} changed while it was being read. Try again."
            )
        return make_damage_error(self._directory, cause)

    def _is_stale(self) -> bool:
        return load_root(self._directory).commit_id != self._root.commit_id
