"""The commit protocol: write and sync new groups, replace the root, delete unreferenced groups."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from twin.core.atomic_write import rename_durably, sync_directory, write_atomically
from twin.core.errors import StoreError
from twin.core.grid import Grid
from twin.stores import filesystem
from twin.stores.zarr import shards
from twin.stores.zarr.dimensions import assign_dimension_names
from twin.stores.zarr.metadata import (
    GROUP_KINDS,
    METADATA_FILE,
    GroupMetadata,
    JsonObject,
    RootMetadata,
    load_root,
    make_group_node,
    parse_json_object,
    round_trip_json,
    serialize_json,
    validate_group_path,
    validate_node_name,
)
from twin.stores.zarr.snapshot import Snapshot

_NEXT_ROOT_FILENAME = METADATA_FILE + ".next"


class Transaction(Snapshot):
    """A writable snapshot, created by `Timeline.begin_transaction`. It may commit repeatedly.

    A new twin is built in `scratch_path` and renamed atomically. An interrupted first commit
    therefore leaves no directory, and a directory without a root always indicates damage.
    """

    def __init__(self, twin_path: Path, scratch_path: Path) -> None:
        root = load_root(twin_path)
        super().__init__(scratch_path if root.commit_id is None else twin_path, root)
        self._twin_path = twin_path
        self._closed = False

    def write_group(
        self,
        group: str,
        arrays: Mapping[str, np.ndarray],
        attributes: JsonObject,
        grids: Mapping[str, Grid] = {},
    ) -> None:
        """Write an immutable group, which other readers see only after a commit lists it.

        Args:
            group: The path of the new group, as KIND/NAME.
            arrays: Real or boolean arrays, by name.
            attributes: JSON-serializable metadata, without NaN or infinity.
            grids: The grid of each spatial array, by array name.

        Raises:
            ValueError: If `group` exists, or a name, dtype, grid or attribute is invalid.
            StoreError: If a file cannot be written.
            RuntimeError: If the transaction has ended.
        """
        self._check_open()
        validate_group_path(group)
        if group in self:
            raise ValueError(f"Group {group} exists already, and groups are immutable")
        metadata, contents = _encode_group(group, arrays, attributes, grids)
        with filesystem.translate_os_errors("write to", self._twin_path):
            filesystem.remove_tree(self._directory / group)  # left by a killed writer
            filesystem.write_tree_durably(self._directory, contents)
        self._groups[group] = metadata

    def commit_index(self, index: JsonObject, live_groups: Iterable[str]) -> None:
        """Atomically publish `index` and `live_groups`, then delete all other groups.

        Raises:
            ValueError: If a group was never written, or `index` is not strict JSON.
            StoreError: If the root cannot be replaced, which ends the transaction.
            RuntimeError: If the transaction has ended.
        """
        self._check_open()
        groups = set(live_groups)
        if unknown_groups := groups - self._groups.keys():
            raise ValueError(f"{sorted(unknown_groups)} cannot be live: no such group was written")
        root = RootMetadata.create_commit(
            round_trip_json(index), {group: self._groups[group] for group in groups}
        )
        # If the replacement fails, either root may be on disk, so further writes are rejected.
        self._closed = True
        with filesystem.translate_os_errors("write to", self._twin_path):
            self._remove_consolidated_kinds()
            self._replace_root(root)
        super().__init__(self._twin_path, root)
        self._closed = False
        self._collect_garbage(root)

    def close(self) -> None:
        """End the transaction, and delete every group that the root does not list."""
        commit_failed, self._closed = self._closed, True
        if self._directory != self._twin_path:  # the lock deletes the scratch directory
            return
        with suppress(OSError, StoreError):  # the next writer deletes any remainder
            (self._twin_path / _NEXT_ROOT_FILENAME).unlink(missing_ok=True)
            # The writer that replaced the root may have been killed before syncing it.
            sync_directory(self._twin_path)
            root = load_root(self._twin_path) if commit_failed else self._root
            # Metadata that zarr consolidated may list the groups that are about to be deleted.
            self._remove_consolidated_kinds()
            if root.is_rewritten:
                self._replace_root(root)
            self._collect_garbage(root)

    def _remove_consolidated_kinds(self) -> None:
        """Remove metadata that zarr consolidated in `visits` or a sibling, before it is stale."""
        for kind in GROUP_KINDS:
            path = self._directory / kind / METADATA_FILE
            node = parse_json_object(filesystem.read_bytes_or_empty(path)) or {}
            if node.pop("consolidated_metadata", None):
                with write_atomically(path, temporary_name=_NEXT_ROOT_FILENAME) as temporary_path:
                    temporary_path.write_bytes(serialize_json(node))

    def _replace_root(self, root: RootMetadata) -> None:
        if self._directory == self._twin_path:
            with write_atomically(
                self._twin_path / METADATA_FILE, temporary_name=_NEXT_ROOT_FILENAME
            ) as path:
                path.write_bytes(root.to_bytes())
            return
        kind_nodes = {
            f"{kind}/{METADATA_FILE}": serialize_json(make_group_node({})) for kind in GROUP_KINDS
        }
        filesystem.write_tree_durably(
            self._directory, kind_nodes | {METADATA_FILE: root.to_bytes()}
        )
        # The store directory may be new, and its parent may be unreadable.
        with suppress(PermissionError):
            sync_directory(self._twin_path.parent.parent)
        rename_durably(self._directory, self._twin_path)

    def _collect_garbage(self, root: RootMetadata) -> None:
        for kind in GROUP_KINDS:
            for group_directory in filter(Path.is_dir, (self._twin_path / kind).glob("*")):
                if f"{kind}/{group_directory.name}" in root.groups:
                    continue
                try:
                    filesystem.remove_tree(group_directory)
                except OSError as error:  # the commit succeeded, so this must not raise
                    logging.getLogger(__name__).warning(
                        "Cannot delete %s, which is no longer used: %s.",
                        group_directory,
                        error.strerror,
                    )

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("This transaction has ended; start another")

    def _is_stale(self) -> bool:
        return self._closed and super()._is_stale()


def _encode_group(
    group: str, arrays: Mapping[str, np.ndarray], attributes: JsonObject, grids: Mapping[str, Grid]
) -> tuple[GroupMetadata, dict[str, bytes]]:
    """Return the group's metadata, and its file contents by path relative to the twin."""
    for name, array in arrays.items():
        validate_node_name(name)
        if array.dtype.kind not in "biuf":
            raise ValueError(
                f"Array {name} has dtype {array.dtype}; expected real numbers or booleans"
            )
    dimensions = assign_dimension_names(arrays, grids)
    encoded = shards.map_in_threads(
        lambda name: shards.encode_array(arrays[name], dimensions[name], grids.get(name)), arrays
    )
    metadata = GroupMetadata(
        round_trip_json(attributes), {name: node for name, (node, _) in encoded.items()}
    )
    contents = {
        f"{path}/{METADATA_FILE}": serialize_json(node)
        for path, node in metadata.iterate_nodes(group)
    }
    for name, (node, shard) in encoded.items():
        if shard:
            contents[f"{group}/{name}/{shards.get_shard_key(node)}"] = shard
    return metadata, contents
