"""`zarr.consolidate_metadata` rewrites the root of a twin, and changes none of its values."""

import shutil

import numpy as np
import pytest
import xarray
import zarr

from twin import Twin
from twin.core import DamageError

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.mark.parametrize("archive_name", ["format1.tar.gz", "format1-pgsmt.tar.gz"])
def test_released_twin_is_intact_after_consolidation(extract_store, archive_name):
    for patient in Twin.all(extract_store(archive_name)):
        expected = patient.review()
        zarr.consolidate_metadata(patient.path)
        assert patient.review() == expected
        assert patient.verify() == []
        patient.treat("steroids", day=500, note="dexaméthasone")
        zarr.consolidate_metadata(patient.path)
        assert patient.summary().visits == expected.summary.visits


def test_consolidation_preserves_any_array_order(committed_timeline):
    names = list("zyxwvutsr")
    with committed_timeline.begin_transaction() as transaction:
        transaction.write_group("states/new", dict.fromkeys(names, np.ones(2)), {})
        transaction.commit_index({}, ["states/new"])
    zarr.consolidate_metadata(committed_timeline.path)
    assert committed_timeline.load_snapshot().list_arrays("states/new") == names


@pytest.mark.parametrize("group", ["", "observations/4be8779651da19c13efe"])
def test_consolidation_does_not_hide_edited_attributes(extract_store, group):
    patient = Twin.open("imaged", extract_store("format1.tar.gz"))
    zarr.open_group(patient.path / group, use_consolidated=False).attrs["edited"] = True
    zarr.consolidate_metadata(patient.path)
    with pytest.raises(DamageError, match="checksum"):
        patient.summary()


def test_consolidated_uncommitted_group_is_unlisted_before_its_deletion(extract_store):
    patient = Twin.open("outlined", extract_store("format1.tar.gz"))
    expected = {path.name for path in patient.path.glob("states/*/")}
    shutil.copytree(patient.path / "states" / min(expected), patient.path / "states/uncommitted")
    zarr.consolidate_metadata(patient.path)
    patient.rebuild()  # This has nothing to commit.
    assert set(xarray.open_datatree(patient.path, engine="zarr")["states"].children) == expected
    assert patient.verify() == []


def test_consolidated_subgroup_is_current_after_commit(committed_timeline, labels):
    for group in ("visits/old", "visits"):
        zarr.consolidate_metadata(committed_timeline.path, path=group)
    assert committed_timeline.verify_integrity() == []
    with committed_timeline.begin_transaction() as transaction:
        transaction.write_group("visits/new", {"labels": labels}, {})
        transaction.commit_index({}, ["visits/new"])
    assert list(zarr.open_group(committed_timeline.path / "visits", mode="r")) == ["new"]
