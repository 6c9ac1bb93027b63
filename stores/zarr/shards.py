"""Encoding of an array as a single Zarr shard, and decoding.

zarr runs in memory here, and callers do the file I/O, because zarr neither syncs files nor
distinguishes a missing shard from zeros.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from twin.core.boxes import bounding_box
from twin.core.grid import Box, Grid
from twin.stores.zarr.metadata import METADATA_FILE, JsonObject, compute_checksum, round_trip_json

CHUNK_SIDE = 64

# The lowest level at which float32 MRI is smaller than the same scan as int16 .nii.gz.
ZSTD_LEVEL = 4


def get_shard_key(node: JsonObject) -> str:
    """Return the path of the only shard of the array `node`, relative to the array's directory."""
    return "c" + "/0" * len(node["shape"])


def encode_array(
    array: np.ndarray, dimensions: Sequence[str], grid: Grid | None
) -> tuple[JsonObject, bytes]:
    """Return the Zarr metadata of `array` and its shard, which is empty if all values are zero.

    Args:
        array: A real or boolean array of any rank.
        dimensions: The name of each axis.
        grid: The grid whose affine is stored as an attribute, if any.
    """
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec

    chunk_shape = tuple(max(size, 1) for size in array.shape)
    shard_shape = None
    if array.ndim == 3:
        chunk_shape = tuple(min(size, CHUNK_SIDE) for size in chunk_shape)
        shard_shape = tuple(
            max(-(-size // side), 1) * side
            for size, side in zip(array.shape, chunk_shape, strict=True)
        )
    memory_store: dict[str, Any] = {}
    zarr_array = zarr.create_array(
        memory_store,
        shape=array.shape,
        dtype=array.dtype.newbyteorder("="),
        chunks=chunk_shape,
        shards=shard_shape,
        compressors=[BloscCodec(cname="zstd", clevel=ZSTD_LEVEL, shuffle="shuffle"), Crc32cCodec()],
        fill_value=array.dtype.type(0),
        dimension_names=dimensions,
        zarr_format=3,
    )
    box = _find_nonzero_box(array)
    if box is not None:
        zarr_array[box] = array[box]

    node = json.loads(memory_store[METADATA_FILE].to_bytes())
    shard = (
        memory_store[get_shard_key(node)].to_bytes() if get_shard_key(node) in memory_store else b""
    )
    node["attributes"] = {"shard_xxh128": compute_checksum(shard)}
    if box:
        node["attributes"]["nonzero_box"] = [[side.start, side.stop] for side in box]
    if grid is not None:
        node["attributes"]["affine"] = grid.affine
    return round_trip_json(node), shard


def matches_checksum(node: JsonObject, shard: bytes) -> bool:
    """Return whether `shard` has the checksum that `node` records."""
    return compute_checksum(shard) == node["attributes"]["shard_xxh128"]


def decode_array(node: JsonObject, shard: bytes) -> np.ndarray:
    """Return the array that `encode_array` encoded as `node` and `shard`."""
    import zarr
    from zarr.buffer.cpu import Buffer
    from zarr.storage import MemoryStore, StorePath

    array = np.zeros(node["shape"], dtype=node["data_type"])
    if shard:
        store = MemoryStore({get_shard_key(node): Buffer.from_bytes(shard)})
        box = tuple(slice(*side) for side in node["attributes"].get("nonzero_box", ()))
        array[box] = zarr.Array.from_dict(StorePath(store), node)[box]
    return array


def map_in_threads[T](function: Callable[[str], T], names: Iterable[str]) -> dict[str, T]:
    """Return `function(name)` by name, computed in threads; blosc and NumPy release the GIL."""
    with ThreadPoolExecutor(max_workers=4) as pool:
        futures = {name: pool.submit(function, name) for name in names}
        return {name: future.result() for name, future in futures.items()}


def _find_nonzero_box(array: np.ndarray) -> Box | None:
    """Return the box to encode: a 3D array's bounding box, else the whole; None if it is empty."""
    if array.ndim == 3:
        return bounding_box(array.view(f"u{array.itemsize}"))  # bitwise, to preserve -0.0
    return () if array.size else None
