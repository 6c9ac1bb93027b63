import tracemalloc
from importlib import import_module

import h5py
import numpy as np
import pytest
import xarray

from twin.core.errors import DamageError


def test_netcdf_opens_in_xarray_and_h5py_and_is_written_with_bounded_memory(
    tmp_path, twin, make_session
):
    first = make_session("day-0", 8, 4, sequences=("t1c",))
    twin.ingest(first, observer="masks-only", model="persistence")
    twin.ingest(make_session("day-60", 10))
    twin.ingest(make_session("undated", 12, scheme="brats2023"))
    import_module("twin.stores.export.netcdf")  # Its imports must not count towards the peak.
    tracemalloc.start()
    visits = twin.export(tmp_path / "out", netcdf=True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    path, image = tmp_path / "out/timeline.nc", twin.observation(visits[0]).scan.images["t1c"]
    assert peak_bytes < 4 * image.nbytes  # The file holds 6 such volumes and 3 label maps.
    assert path.stat().st_size < image.nbytes / 2
    with xarray.open_dataset(path) as timeline:
        assert list(timeline.visit) == visits
        assert timeline.attrs == {"space": "RAS", "simulated": 0, "patient": "p"}
        assert np.array_equal(timeline.day, [0, 60, np.nan], equal_nan=True)
        assert timeline.known.sel(tissue="cavity").values.tolist() == [True, True, False]
        assert np.isnan(timeline.volume_ml.sel(region="cavity")[2])
        samples = timeline.sel(x=[-22, 22], y=4, z=10, method="nearest")
        assert samples.labels.dtype == np.uint8
        assert samples.labels.values.tolist() == [[4, 0], [3, 0], [3, 0]]
        assert samples.t1c.isnull().all("x").values.tolist() == [False, True, True]
    with h5py.File(path) as file:
        assert "flair" not in file
        assert np.array_equal(file["t1c"][0], image)
        assert np.array_equal(file["proxy"][2], twin.state().proxy)


def test_damaged_store_writes_no_netcdf(tmp_path, twin, make_session):
    twin.ingest(make_session("day-0", 8), model="persistence")
    next(path for path in twin.path.glob("states/*/proxy/**/0*") if path.is_file()).unlink()
    with pytest.raises(DamageError):
        twin.export(tmp_path / "out", netcdf=True)
    assert not any((tmp_path / "out").iterdir())
