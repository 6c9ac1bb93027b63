"""Pin a twin or a store to its weights, so that no command upgrades them."""

from pathlib import Path
from typing import cast

from twin.core.errors import InputError
from twin.engine.plugins import MODEL_REGISTRY, OBSERVER_REGISTRY
from twin.stores import pinned_weights
from twin.stores.schema.records import ModelRecord, TwinIndex
from twin.stores.schema.serialization import read_index
from twin.stores.zarr.timeline import Snapshot

# The default plug-in of these roles has bundled weights.
_REGISTRY_BY_BUNDLED_NAME = {
    registry.default: registry for registry in (OBSERVER_REGISTRY, MODEL_REGISTRY)
}


def set_pinned(store_directory: Path, index: TwinIndex, *, pinned: bool) -> TwinIndex:
    """Return `index` with its bundled weights read from copies in the store, or from the package.

    No fingerprint changes, so nothing is recomputed.
    """

    def update_record(record: ModelRecord) -> ModelRecord:
        if pinned:
            return _copy_bundled_weights(store_directory, record)
        if pinned_weights.is_pinned_copy(record):
            return record.model_copy(update={"argument": None})
        return record

    return index.map_model_records(update_record).model_copy(update={"pinned": pinned})


def set_store_pinned(store_directory: Path, *, pinned: bool) -> None:
    """Pin the store's new twins to the bundled weights, or unpin them. An existing pin is kept."""
    fingerprints = pinned_weights.read_store_pins(store_directory) if pinned else {}
    if pinned and not fingerprints:
        for name, registry in _REGISTRY_BY_BUNDLED_NAME.items():
            record = _copy_bundled_weights(store_directory, registry.resolve_spec(None))
            fingerprints[name] = record.fingerprint
    pinned_weights.write_store_pins(store_directory, fingerprints)


def apply_pins(store: Snapshot, index: TwinIndex) -> TwinIndex:
    """Return `index` with the pinned weights substituted for newly selected bundled ones.

    A twin takes the store's pins at its first visit, and afterwards follows its own.

    Raises:
        InputError: If the store's copy of its pinned weights is missing.
    """
    if index.models is None:
        return index
    fingerprints = {
        record.name: record.fingerprint
        for _, record in index.models
        if index.pinned and pinned_weights.is_pinned_copy(record)
    }
    if read_index(store).models is None:
        fingerprints = pinned_weights.read_store_pins(store.store_directory)
    if not (index.pinned or fingerprints):
        return index

    def substitute_copy(record: ModelRecord) -> ModelRecord:
        if record.argument or record.name not in fingerprints:
            return record
        fingerprint = fingerprints[record.name]
        path = pinned_weights.get_copy_path(store.store_directory, fingerprint)
        if not path.is_file():
            raise InputError(
                f"The pinned weights {path} are missing. Restore them, or run `twin pin --remove`."
            )
        return ModelRecord(name=record.name, argument=str(path), fingerprint=fingerprint)

    return set_pinned(store.store_directory, index.map_model_records(substitute_copy), pinned=True)


def list_unavailable_weights(index: TwinIndex) -> list[str]:
    """Return the name of each bundled model of a pinned `index` whose weights have no copy."""
    records = [record for _, record in index.models or ()]
    return [record.name for record in records if index.pinned and _is_bundled(record)]


def _is_bundled(record: ModelRecord) -> bool:
    return record.name in _REGISTRY_BY_BUNDLED_NAME and record.argument is None


def _copy_bundled_weights(store_directory: Path, record: ModelRecord) -> ModelRecord:
    """Return `record` with the store's copy as its argument; unchanged if no copy can be made."""
    from twin.networks.checkpoint import Architecture, Checkpoint

    if not _is_bundled(record):
        return record
    path = pinned_weights.get_copy_path(store_directory, record.fingerprint)
    if not path.is_file():
        bundled = Checkpoint.from_path_or_default(cast(Architecture, record.name), None)
        if bundled.info.fingerprint != record.fingerprint:
            return record
        pinned_weights.write_copy(store_directory, bundled.path, record.fingerprint)
    return record.model_copy(update={"argument": str(path)})
