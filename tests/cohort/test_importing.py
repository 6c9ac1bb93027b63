"""A cohort is edited and imported again. Each phantom is identified by its lesion's radius."""

from unittest.mock import patch

import nibabel
import numpy as np
import pytest
from phantoms import (
    VOXEL_ML,
    make_lesion_labels,
    read_directory_contents,
    run_twin,
    write_session,
)

from twin import Twin
from twin.cohort.importing import import_cohort, preview_import
from twin.cohort.layouts import read_cohort
from twin.cohort.workers import Workers
from twin.engine.ingest import pipeline
from twin.engine.model_selection import ModelSelection
from twin.engine.recomputation import commit_index
from twin.stores.schema.serialization import read_index
from twin.stores.zarr.timeline import Timeline

RADII_MM = (0, 6, 8, 10, 12, 14)
RADIUS_BY_VOXEL_COUNT = {np.count_nonzero(make_lesion_labels(r)): r for r in RADII_MM}
MODELS = {"observer": "masks-only", "model": "persistence"}


class Site:
    """A directory with sessions r0 to r14, a manifest and a store."""

    def __init__(self, root):
        self.root, self.store = root, root / "twins"
        self.twin = Twin.open("p", self.store)
        for radius_mm in RADII_MM:
            self.write_session(f"r{radius_mm}", radius_mm)

    def write_session(self, name, radius_mm, **options):
        return write_session(self.root / name, make_lesion_labels(radius_mm), **options)

    def write_manifest(self, header, *rows):
        path = self.root / "manifest.csv"
        path.write_text("\n".join([f"patient,{header}", *(f"p,{row}" for row in rows)]))
        return path

    def import_path(self, path, store=None):
        choices = ModelSelection(**MODELS)
        return import_cohort(
            read_cohort(self.root / path), store or self.store, choices=choices, workers=Workers(1)
        )

    def import_rows(self, header, *rows):
        return self.import_path(self.write_manifest(header, *rows))

    def get_timeline(self, twin=None):
        return [
            (visit.day, RADIUS_BY_VOXEL_COUNT[round(visit.volumes_ml["whole"] / VOXEL_ML)])
            for visit in (twin or self.twin).summary().visits
        ]

    def get_treatments(self):
        return [(t.kind, t.day) for t in self.twin.summary().treatments]


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def get_actions(result):
    return [change.action for change in result.changes]


CORRECTIONS = {
    "day": ("day,folder", "0,r6 90,r8", "0,r6 95,r8", [(0, 6), (95, 8)]),
    "day of empty mask": ("day,folder", "0,r6 90,r0", "0,r6 95,r0", [(0, 6), (95, 0)]),
    "path": ("day,folder", "0,r6 90,r8", "0,r6 90,r10", [(0, 6), (90, 10)]),
    "only path": ("day,folder", "0,r6", "0,r10", [(0, 10)]),
    "swapped": ("day,folder", "0,r6 90,r8", "0,r8 90,r6", [(0, 8), (90, 6)]),
    "shifted": ("day,folder", "0,r8 90,r10", "0,r6 90,r8", [(0, 6), (90, 8)]),
    "renumbered": ("day,folder", "0,r8", "0,r6 90,r8", [(0, 6), (90, 8)]),
    "same-day order": ("visit,day,folder", "a,0,r6 b,0,r8", "b,0,r8 a,0,r6", [(0, 8), (0, 6)]),
    "undated": ("day,folder", ",r8 ,r10", ",r6 ,r8 ,r10", [(None, 6), (None, 8), (None, 10)]),
    "day and path": ("visit,day,folder", "a,0,r6 b,9,r8", "a,0,r6 b,7,r10", [(0, 6), (7, 10)]),
    "date": (
        "date,folder",
        "2024-01-01,r6 2024-02-01,r8",
        "2024-01-11,r6 2024-02-01,r8",
        [(10, 6), (31, 8)],
    ),
}


@pytest.mark.parametrize(
    ("header", "old", "new", "expected"), CORRECTIONS.values(), ids=CORRECTIONS
)
def test_corrected_manifest_corrects_visits(site, header, old, new, expected):
    site.import_rows(header, *old.split())
    result = site.import_rows(header, *new.split())
    assert (site.get_timeline(), result.failures) == (expected, [])
    assert "correct" in get_actions(result)
    contents = read_directory_contents(site.store)
    assert set(get_actions(site.import_rows(header, *new.split()))) <= {"keep"}
    assert read_directory_contents(site.store) == contents


def test_renamed_directory_moves_visit_and_keeps_its_forecast(site):
    site.write_session("cohort/p/day-0", 6)
    directory = site.write_session("cohort/p/day-90", 8, sequences=("t1c",))
    site.import_path("cohort")
    site.twin.forecast(30)
    visit_ids = [visit.id for visit in site.twin.summary().visits]
    directory.rename(directory.with_name("day-60"))
    assert site.import_path("cohort").outcomes == {"corrected": 1, "unchanged": 1}
    assert site.get_timeline() == [(0, 6), (60, 8)]
    summary = site.twin.summary()
    assert ([visit.id for visit in summary.visits], len(summary.forecasts)) == (visit_ids, 1)


def test_corrected_mask_path_keeps_images_and_repeated_image_is_refused(site):
    site.write_session("scan", 6, sequences=("t1c",))
    site.write_session("copy", 6, sequences=("t1c",))
    site.import_rows("day,folder,mask,labels", "0,scan,,", "90,r8,,")
    result = site.import_rows(
        "day,folder,mask,labels", "0,scan,r10/mask.nii.gz,brats2024", "90,copy,,"
    )
    assert site.get_timeline() == [(0, 10), (90, 8)]
    assert site.twin.summary().visits[0].sequences == ("t1c",)
    assert [failure.reason for failure in result.failures] == ["duplicate-scan"]


def test_unlisted_visit_and_patient_are_reported_and_kept(site):
    site.import_rows("visit,day,folder", "latest,0,r6")
    Twin.open("q", site.store).treat("surgery", day=0)
    result = site.import_rows("visit,day,folder", "latest,90,r8")
    assert site.get_timeline() == [(0, 6), (90, 8)]
    unlisted = [(c.patient, c.visit) for c in result.changes if c.action == "unlisted"]
    assert unlisted == [("p", site.twin.summary().visits[0].id), ("q", None)]


def test_manually_ingested_visit_is_not_replaced_for_its_day(site):
    visit = site.twin.ingest(site.root / "r6", day=0, **MODELS)
    (failure,) = site.import_rows("day,folder", "0,r8").failures
    assert f"--visit {visit.id}" in failure.message
    assert site.get_timeline() == [(0, 6)]


def test_corrected_labels_survive_import_and_block_replacement(site):
    site.import_rows("day,folder", "0,r6")
    site.twin.ingest(site.root / "r8", visit=site.twin.summary().visits[0].id)
    site.import_rows("day,folder", "5,r6")
    (failure,) = site.import_rows("day,folder", "5,r10").failures
    assert "would replace labels" in failure.message
    assert site.get_timeline() == [(5, 8)]


def test_earlier_dated_scan_keeps_day_zero_and_treatment_dates(site):
    site.write_session("cohort/p/2024-04-01", 8)
    table = "patient,kind,day,date\np,surgery,,2024-04-11\np,steroids,20,\n"
    (site.root / "cohort/treatments.csv").write_text(table)
    site.import_path("cohort")
    site.write_session("cohort/p/2024-01-01", 6)
    (site.root / "cohort/treatments.csv").write_text(f"{table}p,chemo,50,\n")
    (failure,) = site.import_path("cohort").failures
    assert "day 50 of chemotherapy may count from" in failure.message
    assert site.get_timeline() == [(-91, 6), (0, 8)]
    assert site.get_treatments() == [("surgery", 10), ("steroids", 20)]


@pytest.mark.parametrize(("row", "offset_days"), [(",2024-01-11", 10), ("0,", 0)])
def test_stated_day_zero_replaces_the_twins(site, row, offset_days):
    site.import_rows("day,date,folder,day_zero", f"{row},r6,2024-01-11")
    site.twin.treat("steroids", day=5)
    site.twin.forecast(30)
    site.import_rows("day,date,folder,day_zero", f"{row},r6,2024-01-01")
    assert site.get_timeline() == [(offset_days, 6)]
    assert site.get_treatments() == [("steroids", 5 + offset_days)]
    assert site.twin.summary().forecasts[0].target_day == 30 + offset_days
    assert site.twin.treat("other", date="2024-01-02").day == 1


def test_dates_join_a_twin_with_days_only_through_a_shared_scan(site):
    site.import_rows("day,folder", "30,r6")
    assert "no day zero" in site.import_rows("date,folder", "2024-01-11,r8").failures[0].message
    site.import_rows("date,folder", "2024-01-01,r6", "2024-01-11,r8")
    assert site.get_timeline() == [(30, 6), (40, 8)]


def test_treatments_edited_in_twin_and_cohort_are_not_duplicated(site):
    def import_treatments(*rows):
        site.import_rows("day,folder,treatment,note", "0,r6,,", *rows)
        return [(t.kind, t.day, t.same_day_scan) for t in site.twin.summary().treatments]

    import_treatments("0,,surgery,", "20,,steroids,")
    site.twin.treat("surgery", day=0, same_day_scan="postoperative")
    site.twin.treat("steroids", day=20, remove=True)
    site.twin.treat("steroids", day=25)
    expected = [("surgery", 0, "postoperative"), ("steroids", 25, None)]
    assert import_treatments("0,,surgery,", "20,,steroids,") == expected
    assert import_treatments("0,,surgery,total", "25,,steroids,4 mg") == expected
    assert import_treatments("2,,surgery,total") == [("surgery", 2, None)]


def test_corrected_day_survives_ingest_and_import_until_the_session_changes(site):
    directory = site.write_session("cohort/p/scan", 6, day=90)
    site.import_path("cohort")
    site.twin.ingest(directory, day=95)
    assert site.twin.ingest(directory).outcome == "unchanged"
    assert get_actions(site.import_path("cohort")) == ["keep"]
    site.twin.ingest(site.write_session("cohort/p/scan", 8, day=90))
    assert site.get_timeline() == [(95, 8)]
    site.twin.ingest(site.write_session("cohort/p/scan", 8, day=100))
    assert site.get_timeline() == [(100, 8)]


def test_manifest_day_survives_ingest_of_its_directory(site):
    directory = site.write_session("day-90", 6)
    site.import_rows("day,folder", "95,day-90")
    assert site.twin.ingest(directory).day == 95
    site.import_rows("day,folder", "90,day-90")
    assert site.get_timeline() == [(90, 6)]


def test_day_corrected_without_superseded_day_survives_ingest(site):
    directory = site.write_session("day-90", 6)
    site.twin.ingest(directory, day=95, **MODELS)
    with Timeline(site.twin.path).begin_transaction() as store:  # as format 1 stored it
        index = read_index(store)
        visit = index.visits[0].model_copy(update={"superseded_day": None})
        commit_index(store, index.with_visit(visit))
    assert site.twin.ingest(directory).day == 95


def test_import_from_store_carries_corrected_day_and_mask(site):
    visit = site.twin.ingest(site.root / "r6", day=90, **MODELS)
    site.import_path("twins", site.root / "copy")
    site.twin.ingest(site.root / "r8", visit=visit.id, day=95)
    site.import_path("twins", site.root / "copy")
    assert site.get_timeline(Twin.open("p", site.root / "copy")) == [(95, 8)]


def test_dry_run_lists_the_changes_of_the_import_and_writes_nothing(site):
    site.import_rows("day,folder,treatment", "0,r6,", "90,r8,", "180,r10,", "9,,surgery")
    path = site.write_manifest("day,folder,treatment", "5,r6,", "90,r12,", "270,r14,", "7,,surgery")
    contents = read_directory_contents(site.store)
    changes = preview_import(read_cohort(path), site.store)
    printed = run_twin("import", path, "--dry-run", "--store", site.store).stdout
    assert "from day 0 to day 5" in printed
    assert read_directory_contents(site.store) == contents
    assert [c.action for c in changes] == ["remove", "add", "correct", "correct", "add", "unlisted"]
    assert site.import_path(path).changes == changes


def test_corrected_and_swapped_rows_with_images(site):
    for radius_mm in (6, 8, 10, 12):
        site.write_session(f"r{radius_mm}", radius_mm, sequences=("t1c",))
    site.import_rows("day,folder", "0,r12")
    for first_mm, second_mm in ((6, 8), (8, 6), (8, 10)):
        result = site.import_rows("day,folder", f"0,r{first_mm}", f"90,r{second_mm}")
        assert (site.get_timeline(), result.failures) == ([(0, first_mm), (90, second_mm)], [])
    assert site.twin.verify() == []


@pytest.mark.parametrize("sequences", [(), ("t1c",)])
def test_replaced_masks_are_retained_and_exported(site, sequences):
    for radius_mm in (6, 8, 10):
        site.write_session(f"r{radius_mm}", radius_mm, sequences=sequences)
        site.import_rows("day,folder", f"0,r{radius_mm}")
    site.twin.ingest(site.root / "r12", visit=site.twin.summary().visits[0].id)
    assert (site.get_timeline(), site.twin.verify()) == ([(0, 12)], [])
    assert len([*site.twin.path.glob("visits/*/t1c")]) == len(sequences)
    (visit_id,) = site.twin.export(site.root / "export", superseded=True)
    for version, radius_mm in enumerate((6, 8, 10), start=1):
        exported = nibabel.load(site.root / f"export/superseded/{visit_id}-{version}/labels.nii.gz")
        supplied = nibabel.load(site.root / f"r{radius_mm}/mask.nii.gz")
        assert np.array_equal(exported.dataobj, supplied.dataobj)
        assert np.allclose(exported.affine, supplied.affine)
    site.twin.ingest(site.root / f"export/superseded/{visit_id}-3")
    assert site.get_timeline() == [(0, 10)]


def test_unchanged_import_reads_each_session_once(site):
    site.write_session("scan", 6, sequences=("t1c",))
    site.import_rows("day,folder", "0,scan", "90,r8")
    with patch.object(pipeline, "load_session", wraps=pipeline.load_session) as load_session:
        assert site.import_rows("day,folder", "0,scan", "90,r8").outcomes == {"unchanged": 2}
    assert load_session.call_count == 2


def test_empty_masks_follow_their_directories_when_days_shift(site):
    site.write_session("empty", 0)
    site.import_rows("day,folder", "0,r0", "90,empty")
    site.import_rows("day,folder", "90,r0", "180,empty")
    assert site.get_timeline() == [(90, 0), (180, 0)]


def test_invalid_rows_remove_no_treatment_and_suggest_no_deletion(site):
    header = "day,folder,treatment"
    site.import_rows(header, "0,r6,", "90,r8,", "9,,surgery", "20,,steroids")
    result = site.import_rows(header, "0,r6,", "90,missing,", "9.5,,surgery", "25,,steroids")
    assert site.get_treatments() == [("surgery", 9), ("steroids", 25)]
    assert not any("twin remove" in change.message for change in result.changes)
    site.import_rows(header, "0,r6,", "90,r8,", "10,,surgery")
    assert site.get_treatments() == [("surgery", 10)]


def test_manifest_of_new_visits_keeps_treatments_and_split(site):
    header = "day,folder,treatment,split"
    site.import_rows(header, "0,r6,,test", "9,,surgery,")
    for _ in range(2):
        site.import_rows(header, "90,r8,,", "80,,surgery,")
        assert site.get_treatments() == [("surgery", 9), ("surgery", 80)]
        assert read_index(Timeline(site.twin.path).load_snapshot()).enrolment.split == "test"
    site.import_rows(header, "90,r8,,", "82,,surgery,")
    assert site.get_treatments() == [("surgery", 9), ("surgery", 82)]


def test_day_zero_in_another_century_is_refused_until_it_is_confirmed(site):
    site.import_rows("date,folder", "1024-01-01,r6")
    (failure,) = site.import_rows("date,folder", "2024-01-01,r6").failures
    assert "with the right day_zero" in failure.message
    site.import_rows("date,folder,day_zero", "2024-01-01,r6,2024-01-01")
    (failure,) = site.import_rows("day,folder,day_zero", "90,r8,1024-01-01").failures
    assert site.get_timeline() == [(0, 6)]
    assert site.twin.treat("other", date="2024-01-02").day == 1
