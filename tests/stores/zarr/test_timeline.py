import json
import pickle
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import xarray
import zarr

from twin.core.errors import StoreError
from twin.core.grid import Grid
from twin.core.proxy import compute_tumour_proxy
from twin.stores.zarr.timeline import Timeline


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@pytest.fixture
def arrays(labels):
    rng = np.random.default_rng(1)
    proxy = labels.astype(np.float32) / 4
    proxy[0, 0, 0], proxy[69, 8, 7] = -0.0, np.nan
    return {
        "t1c": np.asfortranarray(labels.astype(np.int16) * -300),
        "proxy": proxy,
        "no_tumour": np.zeros_like(labels),
        "mask": rng.random((5, 6, 7))[::-1] > 0.5,
        "memory_slots": rng.random((2, 3, 4, 5)).astype(np.float16),
        "memory_ages": np.arange(300, dtype=np.uint8),
        "memory_count": np.array(3, dtype=np.float32),
        "memory_zero": np.array(0, dtype=np.float32),
        "memory_none": np.zeros((0, 4, 2), dtype=np.float32),
    }


@pytest.fixture
def grids(labels):
    grids = {name: Grid(labels.shape, np.eye(4)) for name in ("t1c", "proxy", "no_tumour")}
    return grids | {"mask": Grid((5, 6, 7), np.diag([-0.9, 1 / 3, 5, 1]))}


@pytest.fixture
def populated_timeline(timeline, arrays, grids):
    with timeline.begin_transaction() as transaction:
        transaction.write_group("visits/a", arrays, {"day": np.int64(3), "note": "é"}, grids)
        transaction.write_group("visits/a-b", {"memory_ages": np.ones(2)}, {})
        transaction.write_group("states/bare", {}, {"innovation": None})
        transaction.commit_index({"b": (1,), "a": 2}, ["visits/a", "visits/a-b", "states/bare"])
    return timeline


def test_arrays_and_metadata_round_trip_exactly(populated_timeline, arrays, grids):
    snapshot = pickle.loads(pickle.dumps(populated_timeline)).load_snapshot()
    assert list(snapshot.index.items()) == [("b", [1]), ("a", 2)]
    assert snapshot.get_attributes("visits/a") == {"day": 3, "note": "é"}
    assert snapshot.list_arrays("visits/a") == list(arrays)
    for name, array in snapshot.read_arrays("visits/a").items():
        assert_identical(array, arrays[name])
    assert snapshot.get_grid("visits/a", "mask").to_json() == grids["mask"].to_json()
    assert snapshot.read_arrays("states/bare") == {}
    assert populated_timeline.verify_integrity() == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"consolidated": False}])
def test_xarray_opens_store(populated_timeline, arrays, options):
    tree = xarray.open_datatree(populated_timeline.path, engine="zarr", **options)
    visit = tree["visits/a"]
    for name, array in arrays.items():
        assert_identical(visit[name].values, array)
    assert visit["t1c"].dims == visit["proxy"].dims == ("x", "y", "z")
    assert visit["mask"].dims == ("x2", "y2", "z2")
    assert tree["states/bare"].attrs == {"innovation": None}


def test_reading_missing_twin_creates_no_files(tmp_path):
    timeline = Timeline(tmp_path / "store" / "p.zarr")
    assert timeline.load_snapshot().index is None
    assert timeline.verify_integrity() == []
    timeline.delete_twin()
    assert not any(tmp_path.iterdir())


def test_metadata_read_uses_only_root_and_no_heavy_imports(committed_timeline):
    for kind in ("visits", "states"):
        (committed_timeline.path / kind).rename(committed_timeline.path.parent / kind)
    script = """
import pathlib, sys
from twin.stores import catalog
from twin.stores.zarr import timeline
path = pathlib.Path(sys.argv[1])
print(catalog.list_patients(path.parent), timeline.Timeline(path).load_snapshot().index)
print({"zarr", "filelock", "torch"} & set(sys.modules))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script, committed_timeline.path], text=True
    )
    assert output.splitlines() == ["['patient042'] {'day': 180}", "set()"]


def test_uncommitted_writes_are_visible_only_to_transaction(committed_timeline, labels):
    with committed_timeline.begin_transaction() as transaction:
        transaction.write_group("states/new", {"labels": labels}, {})
        assert_identical(transaction.read_array("states/new", "labels"), labels)
        assert "states/new" not in committed_timeline.load_snapshot()


def test_commit_deletes_unreferenced_groups(timeline, labels):
    with timeline.begin_transaction() as transaction:
        for name in "ab":
            transaction.write_group(f"visits/{name}", {"labels": labels}, {})
            transaction.write_group("states/unused", {}, {})
            transaction.commit_index({"latest": name}, [f"visits/{name}"])
            assert transaction.index == {"latest": name}
            assert [path.name for path in timeline.path.glob("*/*/") if path.is_dir()] == [name]
            assert_identical(transaction.read_array(f"visits/{name}", "labels"), labels)


def test_get_attributes_returns_copy(committed_timeline):
    with committed_timeline.begin_transaction() as transaction:
        transaction.get_attributes("visits/old")["volume_ml"] = 0
        transaction.commit_index({}, ["visits/old"])
    assert committed_timeline.load_snapshot().get_attributes("visits/old") == {"volume_ml": 12.5}


@pytest.mark.parametrize("fixture_name", ["timeline", "committed_timeline"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, FileNotFoundError])
def test_uncommitted_transaction_rolls_back(request, fixture_name, error, labels, read_store_files):
    timeline = request.getfixturevalue(fixture_name)
    initial_files = read_store_files()
    with timeline.begin_transaction() as transaction:
        transaction.write_group("states/new", {"labels": labels}, {})
    assert read_store_files() == initial_files
    with pytest.raises(error), timeline.begin_transaction() as transaction:
        transaction.write_group("states/new", {"labels": labels}, {})
        raise error
    assert read_store_files() == initial_files
    with pytest.raises(RuntimeError, match="has ended"):
        transaction.commit_index({}, [])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda transaction: transaction.write_group("visits/old", {}, {}), "exists already"),
        (lambda transaction: transaction.write_group("scans/a", {}, {}), "KIND/NAME"),
        (lambda transaction: transaction.write_group("visits/..", {}, {}), "cannot name"),
        (
            lambda transaction: transaction.write_group("visits/a", {"zarr.json": np.ones(1)}, {}),
            "cannot name",
        ),
        (
            lambda transaction: transaction.write_group("visits/a", {"a": np.array(["text"])}, {}),
            "real numbers",
        ),
        (
            lambda transaction: transaction.write_group(
                "visits/a", {"a": np.ones(1), "a_dim0": np.ones(2)}, {}
            ),
            "dimension",
        ),
        (
            lambda transaction: transaction.write_group(
                "visits/a", {}, {}, {"a": Grid((1, 1, 1), np.eye(4))}
            ),
            "no arrays",
        ),
        (
            lambda transaction: transaction.write_group(
                "visits/a", {"a": np.ones(2)}, {}, {"a": Grid((1, 1, 1), np.eye(4))}
            ),
            "its grid has",
        ),
        (
            lambda transaction: transaction.write_group("visits/a", {}, {"ml": np.float32("nan")}),
            "JSON",
        ),
        (lambda transaction: transaction.commit_index({"ml": float("inf")}, []), "JSON"),
        (lambda transaction: transaction.commit_index({}, ["visits/never"]), "no such group"),
    ],
)
def test_invalid_transaction_call_raises(
    committed_timeline, read_store_files, invalid_call, message
):
    initial_files = read_store_files()
    with (
        pytest.raises(ValueError, match=message),
        committed_timeline.begin_transaction() as transaction,
    ):
        invalid_call(transaction)
    assert read_store_files() == initial_files


def assert_all_operations_raise(timeline, message):
    for action in (timeline.load_snapshot, timeline.verify_integrity, timeline.delete_twin):
        with pytest.raises(StoreError, match=message):
            action()
    with pytest.raises(StoreError, match=message), timeline.begin_transaction():
        pass


def test_newer_format_raises_and_is_unmodified(committed_timeline, read_store_files):
    root = json.loads((committed_timeline.path / "zarr.json").read_text())
    root["attributes"]["twin_format"] = 3
    (committed_timeline.path / "zarr.json").write_text(json.dumps(root))
    initial_files = read_store_files()
    assert_all_operations_raise(committed_timeline, "store format 3.*Upgrade")
    assert read_store_files() == initial_files


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_foreign_zarr_directory_raises_and_is_unmodified(timeline, read_store_files, zarr_format):
    zarr.create_group(timeline.path, zarr_format=zarr_format).create_group("visits")
    initial_files = read_store_files()
    assert_all_operations_raise(timeline, "is not a twin")
    assert read_store_files() == initial_files


def test_store_path_that_is_a_file_raises(tmp_path):
    (tmp_path / "store").touch()
    assert_all_operations_raise(
        Timeline(tmp_path / "store" / "p.zarr"), "is a file, not a directory"
    )


def test_delete_follows_symlink(committed_timeline, tmp_path, read_store_files):
    link = tmp_path / "link.zarr"
    link.symlink_to(committed_timeline.path)
    Timeline(link).delete_twin()
    assert read_store_files() == {}
    assert not link.is_symlink()


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_real_visit_is_no_larger_than_nifti_files(real_data, timeline, read_store_files, dtype):
    sources = sorted((real_data / "brats" / "BraTS-GLI-00000-000").glob("*.nii.gz"))
    arrays = {file.name: np.asarray(nibabel.load(file).dataobj, dtype) for file in sources[1:]}
    arrays["labels"] = np.asarray(nibabel.load(sources[0]).dataobj, np.uint8)
    arrays["proxy"] = compute_tumour_proxy(arrays["labels"])
    with timeline.begin_transaction() as transaction:
        transaction.write_group("visits/real", arrays, {})
        transaction.commit_index({}, ["visits/real"])
    stored_bytes = sum(len(content or b"") for content in read_store_files().values())
    assert stored_bytes <= sum(file.stat().st_size for file in sources)
    for name, array in timeline.load_snapshot().read_arrays("visits/real").items():
        assert_identical(array, arrays[name])
