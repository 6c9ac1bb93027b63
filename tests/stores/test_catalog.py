from pathlib import Path

import pytest
import zarr

from twin.core.errors import InputError, StoreError
from twin.stores.catalog import (
    list_patients,
    make_natural_sort_key,
    resolve_patient_path,
    resolve_store_directory,
)
from twin.stores.zarr.timeline import Timeline


def create_twin(store, patient):
    timeline = Timeline(resolve_patient_path(store, patient))
    with timeline.begin_transaction() as transaction:
        transaction.commit_index({}, [])
    return timeline.path


def test_store_argument_overrides_environment_and_default(monkeypatch):
    monkeypatch.delenv("TWIN_STORE", raising=False)
    assert resolve_store_directory(None) == Path("twins")
    monkeypatch.setenv("TWIN_STORE", "~/mine")
    assert resolve_store_directory(None) == Path.home() / "mine"
    assert resolve_store_directory("given") == Path("given")


@pytest.mark.parametrize("patient", ["Zoë 7", "<b>[red]&*", "患者1", "a.zarr", "é" * 100])
def test_unusual_patient_ids_round_trip(tmp_path, patient):
    assert create_twin(tmp_path, patient) == tmp_path / f"{patient}.zarr"
    assert list_patients(tmp_path) == [patient]


@pytest.mark.parametrize(
    "patient", ["", "..", ".p", "a/b", "a\\b", "a\0", "a\nb", "a\u202e", "\udcff", "a ", "é" * 101]
)
def test_unsafe_patient_id_raises(tmp_path, patient):
    with pytest.raises(InputError, match="cannot be a patient ID"):
        resolve_patient_path(tmp_path, patient)


def test_ids_are_unicode_normalized_and_case_collisions_raise(tmp_path):
    path = create_twin(tmp_path, "Zo\u00eb")
    assert resolve_patient_path(tmp_path, "Zoe\u0308") == path
    with pytest.raises(InputError, match="differs only in case"):
        resolve_patient_path(tmp_path, "zo\u00eb")


def test_list_patients_is_naturally_sorted_and_includes_damaged_twins(tmp_path):
    for patient in ("p10", "P3", "p2", "7"):
        create_twin(tmp_path, patient)
    (tmp_path / "p2.zarr" / "zarr.json").unlink()
    (tmp_path / "empty.zarr").mkdir()
    (tmp_path / "file.zarr").touch()
    zarr.create_group(tmp_path / "foreign.zarr")
    assert list_patients(tmp_path) == ["7", "p2", "P3", "p10"]


def test_natural_order_compares_numbers_by_value_and_letters_by_code_point():
    expected = ["7", "day-9", "day-10", "diagnostic", "début", "v", "v01", "v1", "v1.9", "V1.10"]
    assert sorted(set(expected), key=make_natural_sort_key) == expected


def test_missing_store_is_empty_and_file_store_raises(tmp_path):
    assert list_patients(tmp_path / "store") == []
    (tmp_path / "store").touch()
    with pytest.raises(StoreError, match="is a file, not a directory"):
        list_patients(tmp_path / "store")
