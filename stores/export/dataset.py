"""A timeline as one lazy xarray Dataset."""

import dask
import dask.array
import numpy as np
import xarray

from twin.core.grid import Grid
from twin.core.labels import REGIONS, Tissue
from twin.core.scan import SEQUENCES
from twin.stores.schema.serialization import read_index, summarize_visit
from twin.stores.zarr.timeline import Snapshot

_VARIABLE_ATTRIBUTES: dict[str, dict[str, object]] = {
    "labels": {
        "flag_values": np.array([0, *Tissue], np.uint8),
        "flag_meanings": " ".join(["background", *(tissue.scheme_name for tissue in Tissue)]),
        "comment": "See `known`. Where enhancement is unknown, 1 is the whole core.",
    },
    "proxy": {"long_name": "the state's tumour proxy, from 0 to 1"},
}


def build_timeline_dataset(snapshot: Snapshot) -> xarray.Dataset:
    """Return all visits of `snapshot` as a dataset with dimensions (visit, x, y, z).

    Arrays are read and checksummed only when computed. Unknown values are NaN.
    """
    index = read_index(snapshot)
    assert index.grid is not None
    grid = Grid.from_json(index.grid)
    visits = [summarize_visit(snapshot, visit) for visit in index.visits]

    def make_lazy_array(group: str, name: str, dtype: type) -> dask.array.Array:
        if name not in snapshot.list_arrays(group):
            return dask.array.full(grid.shape, np.nan, dtype=dtype, chunks=-1)
        read_delayed = dask.delayed(
            lambda: snapshot.read_array(group, name).astype(dtype, copy=False)
        )
        return dask.array.from_delayed(read_delayed(), grid.shape, dtype=dtype)

    arrays_by_variable = {
        "labels": [make_lazy_array(v.observation, "labels", np.uint8) for v in index.visits],
        "proxy": [make_lazy_array(v.state, "proxy", np.float32) for v in index.visits],
    } | {
        name: [make_lazy_array(v.scan, name, np.float32) for v in index.visits]
        for name in SEQUENCES
    }
    volumes_ml = np.array([list(visit.volumes_ml.values()) for visit in visits], dtype=float)
    known_by_visit = [snapshot.get_attributes(visit.observation)["known"] for visit in index.visits]
    return xarray.Dataset(
        {
            name: (
                ("visit", *"xyz"),
                dask.array.stack(visit_arrays),
                _VARIABLE_ATTRIBUTES.get(name),
            )
            for name, visit_arrays in arrays_by_variable.items()
        }
        | {
            "volume_ml": (("visit", "region"), volumes_ml),
            "known": (
                ("visit", "tissue"),
                [[t in known_tissues for t in Tissue] for known_tissues in known_by_visit],
            ),
            "innovation": ("visit", np.array([visit.innovation for visit in visits], dtype=float)),
        },
        coords={
            "visit": [visit.id for visit in visits],
            "day": ("visit", np.array([visit.day for visit in visits], dtype=float)),
            "observer": ("visit", [visit.observer for visit in visits]),
            "partial": ("visit", [visit.partial for visit in visits]),
            "evaluable": ("visit", [visit.evaluable for visit in visits]),
            "region": list(REGIONS),
            "tissue": [tissue.scheme_name for tissue in Tissue],
        }
        | {
            axis: (axis, origin + np.arange(size), {"units": "mm"})
            for axis, origin, size in zip("xyz", grid.affine[:3, 3], grid.shape, strict=True)
        },
        attrs={"space": "RAS", "simulated": int(index.enrolment.simulated)},
    )
