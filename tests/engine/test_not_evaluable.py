"""A visit that fails a quality check is stored and shown, and changes no other result."""

import csv
import json

import numpy as np
import pytest
from phantoms import (
    AFFINE,
    BRAIN,
    make_lesion_labels,
    run_twin,
    run_twin_json,
    save_nifti,
    write_session,
)

from twin import Twin
from twin.cohort.layouts import read_cohort
from twin.cohort.workers import Workers
from twin.core import InputError
from twin.core.progress import ignore_progress
from twin.evaluation.replay import replay
from twin.review.alerts import collect_alerts
from twin.review.quality_checks import run_quality_checks
from twin.training.dataset import load_cached_patients

MODELS = {"observer": "masks-only", "model": "dilation"}


def write_slab_session(directory):
    """Write an empty mask whose grid ends below the lesion."""
    write_session(directory, make_lesion_labels(0))
    save_nifti(directory / "mask.nii.gz", make_lesion_labels(0)[:, :, :12], AFFINE)
    return directory


@pytest.fixture
def twin_with_slab(tmp_path, twin, make_session):
    twin.ingest(make_session("cohort/p/day-0", 12), **MODELS)
    twin.forecast(90)
    twin.ingest(write_slab_session(tmp_path / "cohort/p/day-90"))
    return twin


def test_visit_has_unknown_volumes_no_verdict_and_no_forecast_score(twin_with_slab):
    review = twin_with_slab.review()
    visit = review.summary.visits[-1]
    assert (visit.evaluable, visit.innovation) == (False, None)
    assert set(visit.volumes_ml.values()) == {None}
    assert review.follow_up.responses[-1].category == "not evaluable"
    assert review.scored_forecasts == ()
    messages = [alert.message for alert in collect_alerts(review)]
    assert messages == ["not evaluable (mask-coverage) at day 90"]
    assert twin_with_slab.verify() == []


def test_visit_fails_when_the_earlier_tumour_is_ingested_after_it(tmp_path, twin, make_session):
    assert twin.ingest(write_slab_session(tmp_path / "day-90"), **MODELS).evaluable
    twin.ingest(make_session("day-0", 12))
    assert [visit.evaluable for visit in twin.summary().visits] == [True, False]


def test_removal_rechecks_the_next_visit(tmp_path, twin, make_session):
    twin.ingest(make_session("day-0", 12), **MODELS)
    empty_visit = twin.ingest(write_session(tmp_path / "day-45", make_lesion_labels(0)))
    assert twin.ingest(write_slab_session(tmp_path / "day-90")).evaluable
    twin.remove(empty_visit.id)
    assert twin.review().follow_up.responses[-1].category == "not evaluable"
    twin.remove(twin.summary().visits[0].id)
    assert twin.summary().visits[0].evaluable
    assert twin.verify() == []


def test_new_mask_does_not_inherit_override_of_mask_check(tmp_path, twin_with_slab):
    directory = tmp_path / "cohort/p/day-90"
    assert twin_with_slab.ingest(directory, override_checks=["mask-coverage"]).evaluable
    labels = make_lesion_labels(4, centre=(20, 0, -56))
    save_nifti(directory / "mask.nii.gz", labels[:, :, :12], AFFINE)
    result = twin_with_slab.ingest(directory)
    assert (result.outcome, result.evaluable) == ("corrected", False)


def test_forecast_starts_from_last_evaluable_visit(twin_with_slab):
    (first_forecast,) = twin_with_slab.summary().forecasts
    forecast = Twin.open("p", twin_with_slab.path.parent).forecast(90)
    assert (forecast.visit, forecast.target_day) == (first_forecast.visit, 90)
    assert forecast.intervals_ml == first_forecast.intervals_ml
    assert "starts from the last evaluable visit" in forecast.caveats[0]


@pytest.mark.parametrize("surgery_day", [None, 60])
def test_later_results_equal_those_without_the_visit(
    tmp_path, twin_with_slab, make_session, surgery_day
):
    expected_twin = Twin.open("expected", tmp_path / "twins")
    expected_twin.ingest(tmp_path / "cohort/p/day-0", **MODELS)
    later = make_session("day-180", 16, cavity_mm=12 if surgery_day else 0)
    results = []
    for twin in (twin_with_slab, expected_twin):
        if surgery_day:
            twin.treat("surgery", day=surgery_day)
        visit, review = twin.ingest(later), twin.review()
        operations = [(operation.day, operation.recorded) for operation in review.surgeries]
        category = review.follow_up.responses[-1].category
        intervals_ml = Twin.open(twin.patient, twin.path.parent).forecast(30).intervals_ml
        results.append((visit.innovation, category, operations, intervals_ml))
    assert results[0] == results[1]
    assert results[0][0] > 0


def test_findings_reach_terminal_page_and_export(tmp_path, twin_with_slab):
    shown = run_twin("show", "p", "--store", twin_with_slab.path.parent).stdout
    assert "The visit of day 90 is not evaluable" in shown
    twin_with_slab.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "grid lacks 100% of the region" in page
    assert "90 days after the last evaluable visit" in page

    _, visit_id = twin_with_slab.export(tmp_path / "out")
    assert [path.name for path in (tmp_path / "out" / visit_id).iterdir()] == ["session.json"]
    assert not json.loads((tmp_path / "out" / visit_id / "session.json").read_text())["evaluable"]
    with (tmp_path / "out/quality.csv").open() as file:
        failed = [row for row in csv.DictReader(file) if row["outcome"] == "failed"]
    assert [(row["visit"], row["check"]) for row in failed] == [(visit_id, "mask-coverage")]
    timeline = twin_with_slab.timeline()
    assert timeline["evaluable"].values.tolist() == [True, False]
    assert np.isnan(timeline["volume_ml"][1]).all()


def test_shared_remedy_is_shown_once(tmp_path, twin):
    directory = write_session(tmp_path / "day-0", make_lesion_labels(12))
    for offset, sequence in enumerate(("t1c", "flair")):
        image = BRAIN * (100 + offset + 200 * (make_lesion_labels(12) > 1))
        image[:, :, 10:13] = 0
        save_nifti(directory / f"{sequence}.nii.gz", image.astype(np.int16))
    twin.ingest(directory, **MODELS)
    text = next(run_quality_checks(twin.review()))
    assert (text.count("zeroed slices"), text.count("Supply the complete image")) == (2, 1)


def test_override_makes_visit_evaluable_and_persists(tmp_path, twin_with_slab):
    directory = tmp_path / "cohort/p/day-90"
    assert twin_with_slab.ingest(directory).outcome == "unchanged"
    result = twin_with_slab.ingest(directory, override_checks=["mask-coverage"])
    assert (result.outcome, result.evaluable, result.volumes_ml["whole"]) == ("corrected", True, 0)
    assert twin_with_slab.ingest(directory).evaluable


def test_import_lists_the_visit_unless_its_check_is_overridden(tmp_path, twin_with_slab):
    arguments = ("import", tmp_path / "cohort", "--store", tmp_path / "imported", "--workers", 1)
    arguments += ("--observer", "masks-only", "--model", "persistence")
    (problem,) = run_twin_json(*arguments)["not_evaluable"]
    assert "grid lacks 100%" in problem["message"]
    result = run_twin_json(*arguments, "--override-check", "mask-coverage")
    assert (result["not_evaluable"], result["outcomes"]["corrected"]) == ([], 1)


def test_training_and_replay_omit_the_visit(tmp_path, twin_with_slab, make_session, caplog):
    make_session("cohort/p/day-180", 16)
    for cohort in map(read_cohort, (tmp_path / "cohort", twin_with_slab.path.parent)):
        visits = load_cached_patients(cohort.patients, None, tmp_path, ignore_progress)["p"]
        assert 90 not in [visit.day for visit in visits]
        assert visits[0].day == 0
    cohort = read_cohort(tmp_path / "cohort")
    caplog.clear()
    load_cached_patients(cohort.patients, None, tmp_path, ignore_progress)  # from the cache
    assert "no voxels: p/day-90." in caplog.text
    replay(cohort, tmp_path / "replay", models=["persistence"], workers=Workers(1))
    assert "not-evaluable" in (tmp_path / "replay/summary.json").read_text()
    assert len((tmp_path / "replay/metrics.csv").read_text().splitlines()) == 1


def test_twin_without_evaluable_visit_has_no_forecast(tmp_path, twin):
    directory = write_session(tmp_path / "day-0", make_lesion_labels(12))
    save_nifti(directory / "mask.nii.gz", make_lesion_labels(12)[:, :, :23], AFFINE)
    assert not twin.ingest(directory, **MODELS).evaluable
    with pytest.raises(InputError, match="Every visit of this twin failed"):
        twin.forecast(90)
    twin.report(tmp_path / "report.html")
    assert "failed a quality check" in (tmp_path / "report.html").read_text()
