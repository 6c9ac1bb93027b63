"""Zarr metadata as plain JSON: the nodes, and the root `zarr.json` that lists the live ones."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

from twin.core.errors import DamageError, StoreError
from twin.stores import filesystem
from twin.stores.zarr.consolidation import NODE_PATHS_KEY, iterate_original_roots

JsonObject = dict[str, Any]

METADATA_FILE = "zarr.json"
GROUP_KINDS = ("visits", "observations", "states", "forecasts")

_NODE_NAME_PATTERN = re.compile(r"\w[\w.+-]*")

FORMAT_VERSION = 2  # Format 2 only adds optional fields, so format 1 is read as it is.

_VERSION_KEY = "twin_format"
_COMMIT_KEY = "twin_commit"
_CHECKSUM_KEY = "twin_checksum"
_ZARR_V2_FILES = {".zgroup", ".zarray"}


def make_group_node(attributes: JsonObject) -> JsonObject:
    """Return the Zarr v3 metadata of a group with `attributes`."""
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def serialize_json(document: JsonObject) -> bytes:
    """Return compact, strict JSON. NaN and infinity raise `ValueError`: readers reject them."""
    return json.dumps(
        document, allow_nan=False, separators=(",", ":"), default=_to_json_value
    ).encode()


def round_trip_json(document: JsonObject) -> JsonObject:
    """Return a deep copy of `document` as it would be deserialized from the store."""
    return json.loads(serialize_json(document))


def parse_json_object(content: bytes) -> JsonObject | None:
    """Return the JSON object in `content`; None for invalid JSON or another JSON type."""
    try:
        document = json.loads(content)
    except ValueError:
        return None
    return document if isinstance(document, dict) else None


def compute_checksum(content: bytes) -> str:
    """Return the XXH3-128 hex digest of `content`."""
    return xxhash.xxh3_128_hexdigest(content)


def validate_node_name(name: str) -> None:
    """Raise `ValueError` unless `name` is a valid name for a group or an array."""
    if not _NODE_NAME_PATTERN.fullmatch(name) or name == METADATA_FILE:
        raise ValueError(f"{name!r} cannot name a group or an array: use letters, digits and _.+-")


def validate_group_path(group: str) -> None:
    """Raise `ValueError` unless `group` is KIND/NAME, with KIND in `GROUP_KINDS`."""
    kind, _, name = group.partition("/")
    if kind not in GROUP_KINDS:
        raise ValueError(f"{group!r} is not KIND/NAME with KIND one of {', '.join(GROUP_KINDS)}")
    validate_node_name(name)


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy scalars and arrays
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be stored as JSON")


class ForeignDirectoryError(StoreError):
    """A directory has a twin's name, but another program created it."""


@dataclass(frozen=True)
class GroupMetadata:
    """The metadata of a group: its attributes, and the Zarr node of each array."""

    attributes: JsonObject
    arrays: dict[str, JsonObject] = field(default_factory=dict)

    def iterate_nodes(self, path: str) -> Iterator[tuple[str, JsonObject]]:
        """Yield (path, Zarr metadata) for the group at `path`, then for each of its arrays."""
        yield path, make_group_node(self.attributes)
        for name, node in self.arrays.items():
            yield f"{path}/{name}", node


@dataclass(frozen=True)
class RootMetadata:
    """The content of one commit. The default instance represents a twin with no commit.

    `is_rewritten` is True if another program has changed the serialization of the root on disk.
    """

    commit_id: str | None = None
    index: JsonObject | None = None
    groups: Mapping[str, GroupMetadata] = field(default_factory=dict)
    is_rewritten: bool = False

    @classmethod
    def create_commit(cls, index: JsonObject, groups: Mapping[str, GroupMetadata]) -> RootMetadata:
        """Return the root of a new commit, with a unique `commit_id`."""
        # A random ID lets a reader detect even a twin that was deleted and recreated.
        return cls(os.urandom(8).hex(), index, groups)

    def list_nodes(self) -> dict[str, JsonObject]:
        """Return every node below the root, by path. zarr requires siblings to be contiguous."""
        nodes = {kind: make_group_node({}) for kind in GROUP_KINDS}
        for path in sorted(self.groups):
            nodes.update(self.groups[path].iterate_nodes(path))
        return nodes

    def to_bytes(self) -> bytes:
        """Serialize the root `zarr.json`, with consolidated metadata and a checksum."""
        nodes = self.list_nodes()
        attributes = {
            _VERSION_KEY: FORMAT_VERSION,
            _COMMIT_KEY: self.commit_id,
            NODE_PATHS_KEY: list(nodes),
            "index": self.index,
        }
        consolidated = {"kind": "inline", "must_understand": False, "metadata": nodes}
        document = make_group_node(attributes) | {"consolidated_metadata": consolidated}
        attributes[_CHECKSUM_KEY] = compute_checksum(serialize_json(document))
        return serialize_json(document)


def load_root(twin_path: Path) -> RootMetadata:
    """Read and validate the root of `twin_path`. A missing or empty directory has no commit.

    Raises:
        ForeignDirectoryError: If the directory is not a twin.
        DamageError: If the root is missing, unparsable or fails its checksum.
        StoreError: If the directory is unreadable or has a newer format version.
    """
    with filesystem.translate_os_errors("read", twin_path):
        content = filesystem.read_bytes_or_empty(twin_path / METADATA_FILE)
        document = parse_json_object(content)
        if document is None or "zarr_format" not in document:
            return _handle_missing_root(twin_path, content)
    # Search the raw bytes for two keys, so that a single bit flip cannot make a twin look foreign.
    if not any(f'"{key}"'.encode() in content for key in (_VERSION_KEY, _CHECKSUM_KEY)):
        raise _make_foreign_directory_error(twin_path)
    original = _validate_version_and_checksum(twin_path, document)

    groups: dict[str, GroupMetadata] = {}
    for path, node in original["consolidated_metadata"]["metadata"].items():
        parent, _, name = path.rpartition("/")
        if parent in GROUP_KINDS:
            groups[path] = GroupMetadata(node["attributes"])
        elif parent:
            groups[parent].arrays[name] = node
    attributes = original["attributes"]
    return RootMetadata(
        attributes[_COMMIT_KEY], attributes["index"], groups, is_rewritten=original is not document
    )


def make_damage_error(twin_path: Path, cause: str) -> DamageError:
    """Return the `DamageError` for `twin_path`, with the clause `cause` and the remedy."""
    return DamageError(
        f"{twin_path} is damaged: {cause}; restore the twin from a backup, or remove it and ingest "
        "its visits again."
    )


def _validate_version_and_checksum(twin_path: Path, document: JsonObject) -> JsonObject:
    """Return `document` in the form that its checksum covers, without the checksum."""
    attributes = document.get("attributes")
    if isinstance(attributes, dict):
        version = attributes.get(_VERSION_KEY)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise StoreError(
                f"{twin_path} is in store format {version}, and this version of twin reads format "
                f"{FORMAT_VERSION}. Upgrade twin to a newer version."
            )
        checksum = attributes.pop(_CHECKSUM_KEY, None)
        # Damage can turn a number into infinity, or change the structure.
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            for candidate in chain([document], iterate_original_roots(document, GROUP_KINDS)):
                if checksum == compute_checksum(serialize_json(candidate)):
                    return candidate
    raise make_damage_error(twin_path, f"its root {METADATA_FILE} does not match its checksum")


def _handle_missing_root(twin_path: Path, content: bytes) -> RootMetadata:
    """Classify a directory that has no valid root as absent, foreign or damaged.

    A first commit creates the directory atomically with its root, so a non-empty one is never new.
    """
    try:
        entry_names = {entry.name for entry in twin_path.iterdir()}
    except FileNotFoundError:
        return RootMetadata()
    if not entry_names:
        return RootMetadata()
    if filesystem.read_bytes_or_empty(twin_path / METADATA_FILE) != content:
        return load_root(twin_path)  # a concurrent first commit has completed
    has_twin_layout = not entry_names.isdisjoint(GROUP_KINDS) and entry_names.isdisjoint(
        _ZARR_V2_FILES
    )
    if not has_twin_layout:
        raise _make_foreign_directory_error(twin_path)
    cause = "unreadable" if METADATA_FILE in entry_names else "missing"
    raise make_damage_error(twin_path, f"its root {METADATA_FILE} is {cause}")


def _make_foreign_directory_error(twin_path: Path) -> ForeignDirectoryError:
    return ForeignDirectoryError(
        f"{twin_path} is not a twin: another program created this directory, so it was not "
        "modified. Move it, or choose another patient ID or store."
    )
