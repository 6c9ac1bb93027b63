"""A timeline as one NetCDF4 file, which is also plain HDF5."""

from pathlib import Path

import dask
import h5netcdf  # noqa: F401  the ImportError names the missing extra, which xarray would not

from twin.core.scan import SEQUENCES
from twin.stores.export.dataset import build_timeline_dataset
from twin.stores.schema.serialization import read_index
from twin.stores.zarr.timeline import Snapshot

_CHUNK_VOXELS = 64


def write_netcdf(path: Path, snapshot: Snapshot, patient: str) -> None:
    """Write the timeline of `patient` to `path`, omitting sequences that no visit has."""
    absent_sequences = set(SEQUENCES).difference(
        *(v.source.sequence_digests for v in read_index(snapshot).visits)
    )
    dataset = (
        build_timeline_dataset(snapshot).drop_vars(absent_sequences).assign_attrs(patient=patient)
    )
    chunk_shape = (1, *(min(dataset.sizes[axis], _CHUNK_VOXELS) for axis in "xyz"))
    array_encoding = {"zlib": True, "complevel": 1, "fletcher32": True, "chunksizes": chunk_shape}
    encoding = {name: array_encoding for name, array in dataset.items() if array.chunks}
    # Process one volume at a time, and bypass any Dask cluster that the caller has open.
    with dask.config.set(scheduler="synchronous"):
        dataset.to_netcdf(path, engine="h5netcdf", encoding=encoding)
