import itertools
import shutil

import numpy as np
import pytest
from phantoms import VOXEL_ML, make_lesion_labels, read_directory_contents, write_session

from twin import Twin
from twin.core import InputError

MRI_SEQUENCES = ("t1c", "flair")


def get_visit_days(twin):
    return [visit.day for visit in twin.summary().visits]


def test_states_are_independent_of_ingest_order(tmp_path, make_session):
    directories = [
        make_session("day-0", 8),
        make_session("day-60-1", 14, day=60),
        make_session("day-60-2", 11, day=60),
    ]
    results = []
    for order_index, order in enumerate(itertools.permutations(directories)):
        twin = Twin.open(f"p{order_index}", store=tmp_path / "twins")
        for directory in order:
            twin.ingest(directory, model="scaled-dilation")
        results.append((twin.summary().visits, twin.state().proxy))
    for visits, proxy in results:
        assert visits == results[0][0]
        assert np.array_equal(proxy, results[0][1])
    assert [visit.volumes_ml["enhancing"] for visit in visits] == pytest.approx(
        [np.sum(make_lesion_labels(radius_mm) == 3) * VOXEL_ML for radius_mm in (8, 14, 11)]
    )


def test_repeated_ingest_leaves_store_unchanged(tmp_path, twin, make_session):
    directories = [make_session("a", 8), make_session("b", 12), make_session("c", 0)]
    for directory, day in zip(directories, (0, 90, None), strict=True):
        twin.ingest(directory, day=day, model="scaled-dilation")
    before = read_directory_contents(twin.path)
    copy = shutil.copytree(directories[1], tmp_path / "elsewhere")
    for directory, day in (
        (directories[0], 0),
        (directories[0], None),
        (directories[2], None),
        (copy, 90),
    ):
        assert twin.ingest(directory, day=day).outcome == "unchanged"
    assert read_directory_contents(twin.path) == before


def test_out_of_order_visit_recomputes_only_later_states(twin, make_session, calls):
    for day in (0, 30, 100):
        twin.ingest(make_session(f"day-{day}", 8 + day // 10), model="scaled-dilation")
    calls.clear()
    result = twin.ingest(make_session("day-70", 20))
    assert calls == [("propose", 40), ("propose", 30)]
    assert (result.outcome, result.recomputed) == ("added", 1)


def test_undated_visit_keeps_its_index_until_dated(twin, make_session):
    twin.ingest(make_session("day-0", 8), model="scaled-dilation")
    undated = twin.ingest(make_session("later", 12))
    after = twin.ingest(make_session("day-200", 16))
    assert get_visit_days(twin) == [0, None, 200]
    assert (undated.innovation, after.innovation) == (None, None)

    dated = twin.ingest(make_session("later", 12), day=300)
    assert (dated.id, dated.outcome) == (undated.id, "corrected")
    assert get_visit_days(twin) == [0, 200, 300]
    assert all(visit.innovation > 0 for visit in twin.summary().visits[1:])


def test_corrected_mask_matches_direct_ingest(tmp_path, twin, make_session):
    reference_twin = Twin.open("clean", store=tmp_path / "twins")
    twin.ingest(make_session("day-0", 20), model="scaled-dilation")
    twin.ingest(make_session("day-90", 12))
    assert twin.ingest(make_session("day-0", 8)).outcome == "corrected"
    for name in ("day-0", "day-90"):
        reference_twin.ingest(tmp_path / name, model="scaled-dilation")
    assert twin.summary().visits[1] == reference_twin.summary().visits[1]
    assert len(list((twin.path / "visits").glob("*/"))) == 3  # with the superseded mask


def test_reused_directory_requires_day_or_visit_id(twin, make_session):
    first = twin.ingest(make_session("incoming", 8), day=0, model="scaled-dilation")
    twin.ingest(make_session("incoming", 12), day=90)
    assert get_visit_days(twin) == [0, 90]
    with pytest.raises(InputError, match="--visit"):
        twin.ingest(make_session("incoming", 16))
    assert twin.ingest(make_session("incoming", 16), visit=first.id).day == 0
    assert get_visit_days(twin) == [0, 90]


def test_empty_masks_on_different_days_are_different_visits(twin, make_session):
    for day in (0, 50):
        visit = twin.ingest(make_session(f"day-{day}", 0), model="scaled-dilation")
    assert get_visit_days(twin) == [0, 50]
    assert (visit.volumes_ml["whole"], visit.innovation) == (0, 0)


def test_same_image_on_another_day_raises(twin, make_session):
    twin.ingest(
        make_session("day-0", 8, sequences=MRI_SEQUENCES),
        observer="threshold",
        model="scaled-dilation",
    )
    with pytest.raises(InputError, match="already has"):
        twin.ingest(make_session("day-90", 8, sequences=MRI_SEQUENCES))


def test_edited_export_replaces_mask_and_keeps_images(tmp_path, twin, make_session):
    directory = make_session("day-0", 8, sequences=MRI_SEQUENCES, mask=False)
    visit = twin.ingest(directory, observer="threshold", model="scaled-dilation")
    twin.export(tmp_path / "out")
    edited = write_session(tmp_path / "edit", make_lesion_labels(12)) / "mask.nii.gz"
    edited.replace(tmp_path / "out" / visit.id / "labels.nii.gz")
    result = twin.ingest(tmp_path / "out" / visit.id)
    assert (result.id, result.observer, result.sequences) == (visit.id, "mask", MRI_SEQUENCES)
    assert result.volumes_ml["whole"] == pytest.approx(
        np.count_nonzero(make_lesion_labels(12)) * VOXEL_ML
    )
    assert twin.ingest(directory).outcome == "unchanged"


@pytest.mark.parametrize("day", [0, None])
def test_correction_survives_reingest_unless_visit_is_given(twin, make_session, day):
    visit = twin.ingest(make_session("first", 8), day=day, model="scaled-dilation")
    edited = twin.ingest(make_session("edit", 12), visit=visit.id)
    assert twin.ingest(make_session("first", 8), day=day).volumes_ml == edited.volumes_ml
    assert twin.ingest(make_session("first", 8), visit=visit.id).volumes_ml == visit.volumes_ml
    assert get_visit_days(twin) == [day]


def test_label_scheme_is_inferred_from_earlier_visits(twin, make_session):
    with pytest.raises(InputError, match="--labels"):
        twin.ingest(make_session("day-0", 8, scheme=None))
    assert not twin.path.exists()
    twin.ingest(make_session("day-0", 8, scheme=None), labels="brats2023", model="scaled-dilation")
    visit = twin.ingest(make_session("day-9", 12, scheme=None))
    assert visit.volumes_ml["enhancing"] > 0
    assert visit.volumes_ml["cavity"] is None


def test_removing_visit_matches_twin_without_it(tmp_path, twin, make_session):
    reference_twin = Twin.open("clean", store=tmp_path / "twins")
    for day, radius_mm in ((0, 8), (50, 20), (90, 12)):
        twin.ingest(make_session(f"day-{day}", radius_mm), model="scaled-dilation")
        if day == 50:
            twin.forecast(30)
        else:
            reference_twin.ingest(tmp_path / f"day-{day}", model="scaled-dilation")
    shutil.rmtree(tmp_path / "day-90")
    twin.remove(twin.summary().visits[1].id)
    assert twin.summary().visits == reference_twin.summary().visits
    assert (
        read_directory_contents(twin.path).keys()
        == read_directory_contents(reference_twin.path).keys()
    )
    twin.remove()
    assert [handle.patient for handle in Twin.all(tmp_path / "twins")] == ["clean"]


def test_first_dated_scan_sets_day_zero(twin, make_session):
    twin.ingest(make_session("2024-03-01", 8), model="scaled-dilation")
    twin.ingest(make_session("a", 12), date="2024-02-01")
    twin.ingest(make_session("b", 16), day=45)
    assert get_visit_days(twin) == [-29, 0, 45]
    assert twin.treat("surgery", date="2024-03-03").day == 2


def test_date_on_twin_with_days_requires_day_zero(twin, make_session):
    twin.ingest(make_session("day-10", 8), model="scaled-dilation")
    with pytest.raises(InputError, match="--day-zero"):
        twin.ingest(make_session("2024-03-01", 12))
    assert twin.ingest(make_session("2024-03-01", 12), day_zero="2024-01-01").day == 60
    with pytest.raises(InputError, match="day zero is 2024-01-01"):
        twin.ingest(make_session("c", 16), day=1, date="2024-06-01")


def test_store_and_export_omit_source_directory_name(tmp_path, twin, make_session):
    twin.ingest(make_session("Surname_2024-03-01", 8), model="scaled-dilation")
    twin.export(tmp_path / "out")
    exported = read_directory_contents(tmp_path / "out")
    for path, content in (read_directory_contents(twin.path) | exported).items():
        assert b"Surname" not in bytes(path) + content
    assert not any(b"2024-03" in content for content in exported.values())


def test_reingested_export_reverts_labels_but_keeps_day(tmp_path, twin, make_session):
    visit = twin.ingest(make_session("first", 8), day=30, model="scaled-dilation")
    twin.export(tmp_path / "out")
    twin.ingest(make_session("first", 8), day=45)
    twin.ingest(make_session("edit", 12), visit=visit.id)
    reverted = twin.ingest(tmp_path / "out" / visit.id)
    assert (reverted.day, reverted.volumes_ml) == (45, visit.volumes_ml)


def test_correction_survives_replaced_sequence(tmp_path, twin, make_session):
    directory = make_session("day-0", 8, sequences=MRI_SEQUENCES)
    visit = twin.ingest(directory, observer="masks-only", model="scaled-dilation")
    edited = twin.ingest(make_session("edit", 12), visit=visit.id)
    (make_session("other", 9, sequences=MRI_SEQUENCES) / "flair.nii.gz").replace(
        directory / "flair.nii.gz"
    )
    result = twin.ingest(directory)
    assert (result.outcome, result.volumes_ml) == ("corrected", edited.volumes_ml)


def test_undivided_core_round_trips_through_export(tmp_path, twin, make_session):
    directory = make_session("day-0", 8, scheme="2=flair,3=undivided core")
    visit = twin.ingest(directory, model="scaled-dilation")
    assert visit.volumes_ml["whole"] == pytest.approx(
        np.count_nonzero(make_lesion_labels(8)) * VOXEL_ML
    )
    assert visit.volumes_ml["core"] is None
    twin.export(tmp_path / "out")
    assert twin.ingest(tmp_path / "out" / visit.id).outcome == "unchanged"


def test_removing_last_dated_visit_clears_day_zero(twin, make_session):
    twin.remove(twin.ingest(make_session("a", 8), date="2042-03-01", model="scaled-dilation").id)
    assert b"2042-03" not in (twin.path / "zarr.json").read_bytes()
    assert twin.ingest(make_session("a", 8), date="2024-03-01").day == 0
