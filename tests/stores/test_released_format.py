"""Compatibility with a format 1 store whose model weights are no longer bundled."""

import json

import numpy as np
import pytest
import xarray
from sample_store import write_cube_session, write_store

from twin import Twin


@pytest.fixture
def store(extract_store):
    return extract_store("format1.tar.gz")


def get_enhancing_volumes_ml(patient):
    return [(visit.day, visit.volumes_ml["enhancing"]) for visit in patient.summary().visits]


def test_released_records_are_read_unchanged(store):
    mri_twin, mask_twin = Twin.all(store)
    assert mri_twin.verify() == mask_twin.verify() == []
    assert get_enhancing_volumes_ml(mri_twin) == [(0, 0.064), (60, 0.125)]
    assert get_enhancing_volumes_ml(mask_twin) == [(10, 0.027), (None, 0.064)]

    summary = mri_twin.summary()
    assert [v.sequences for v in summary.visits] == [(), ("t1c", "t1n", "flair", "t2w")]
    assert [t.get_key_fields() for t in summary.treatments] == [("radiotherapy", 70, 112, "60 Gy")]
    (forecast,) = summary.forecasts
    assert (forecast.visit, forecast.target_day) == (summary.visits[1].id, 120)
    assert forecast.planned == summary.treatments
    assert forecast.intervals_ml["enhancing"]["q95"] == 4.3556

    summary = mask_twin.summary()
    assert summary.simulated
    assert [t.get_key_fields() for t in summary.treatments] == [("surgery", -7, None, "")]


def test_released_arrays_are_read_unchanged(store):
    state = Twin.open("imaged", store).state()
    assert state.grid.shape == (184, 220, 184)
    assert np.bincount(state.anchor.segmentation.labels.ravel())[1:].tolist() == [0, 218, 125]
    t1c = state.anchor.scan.images["t1c"]
    assert np.unique(t1c[t1c > 0], return_counts=True)[1].tolist() == [13095, 386, 343]
    assert state.parameters["front_speed_mm_per_day"].mean() == pytest.approx(0.0232, abs=1e-4)

    tree = xarray.open_datatree(store / "imaged.zarr", engine="zarr")
    (forecast,) = tree["forecasts"].children.values()
    assert (forecast["probability"].values * 1024).sum(dtype=int) == 1833543
    assert any("memory_" in name for node in tree.subtree for name in node.data_vars)


def test_released_twin_accepts_ingest_and_forecast(store, tmp_path):
    patient = Twin.open("outlined", store)
    result = patient.ingest(write_cube_session(tmp_path / "new", 6), date="2024-04-20")
    assert (result.outcome, result.day, result.recomputed) == ("added", 60, 0)
    assert patient.forecast(days=30).target_day == 90
    assert patient.verify() == []


def test_twin_with_outdated_weights_is_upgraded_by_ingest(store, tmp_path):
    patient, session = Twin.open("imaged", store), write_cube_session(tmp_path / "new", 6, mri=True)
    assert patient.ingest(session, day=120).last_forecast is not None
    assert get_enhancing_volumes_ml(patient) == [(0, 0.064), (60, 0.125), (120, 0.216)]
    patient.forecast(days=30)
    assert [forecast.target_day for forecast in patient.summary().forecasts] == [120, 150]
    assert patient.verify() == []


def test_reissued_forecast_keeps_its_released_id(store):
    patient = Twin.open("imaged", store)
    (released,) = patient.summary().forecasts
    reissued = patient.forecast(days=60)
    assert reissued.caveats != released.caveats
    assert [forecast.id for forecast in patient.summary().forecasts] == [released.id]
    assert patient.forecast(days=61).id != released.id


def collect_keys(document):
    """Return every key in `document`, at any depth."""
    if isinstance(document, dict):
        return {*document, *collect_keys([*document.values()])}
    return (
        {key for part in document for key in collect_keys(part)}
        if type(document) is list
        else set()
    )


def test_current_version_writes_released_fields(store, tmp_path):
    """Added fields require a newer format version, or the release would report damage."""

    def read_attribute_keys(store_directory):
        root = json.loads((store_directory / "imaged.zarr/zarr.json").read_text())
        nodes = [root, *root["consolidated_metadata"]["metadata"].values()]
        return collect_keys([node["attributes"] for node in nodes])

    write_store(tmp_path / "today", tmp_path)
    assert read_attribute_keys(tmp_path / "today") > read_attribute_keys(store)
    root = json.loads((tmp_path / "today/imaged.zarr/zarr.json").read_text())
    assert root["attributes"]["twin_format"] == 2
