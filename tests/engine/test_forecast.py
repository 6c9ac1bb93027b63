import json

import nibabel
import numpy as np
import pandas as pd
import pytest
from phantoms import make_lesion_labels, run_twin, write_session

from twin import Twin
from twin.cohort.layouts import read_cohort
from twin.cohort.workers import Workers
from twin.core import InputError
from twin.engine.trajectory import forecast_trajectory
from twin.evaluation.replay import replay
from twin.forecasters.uncertainty.calibration import DEFAULT_CALIBRATION_PATH
from twin.review.forecast_verification import score_forecasts, score_last_forecast

MASKS_ONLY = {"observer": "masks-only", "model": "persistence"}


def test_trajectory_is_written_and_scored_by_next_visit(tmp_path, make_session):
    twin = Twin.open("p", tmp_path / "twins")
    twin.ingest(make_session("a", 10, sequences=("t1c",)), day=0, **MASKS_ONLY)
    output_text = run_twin("forecast", "p", "--days", "180,30", "--out", "out", cwd=tmp_path).stdout
    assert "80% interval" in output_text
    short_forecast, long_forecast = json.loads((tmp_path / "out/trajectory.json").read_text())[
        "forecasts"
    ]
    assert (short_forecast["days"], long_forecast["days"]) == (30, 180)
    short_interval_ml, long_interval_ml = (
        forecast["intervals_ml"]["whole"] for forecast in (short_forecast, long_forecast)
    )
    assert (
        long_interval_ml["q10"]
        < short_interval_ml["q10"]
        < short_interval_ml["q90"]
        < long_interval_ml["q90"]
    )
    probability = nibabel.load(tmp_path / "out/180-days/probability.nii.gz").get_fdata()
    assert probability.sum() / 1000 == pytest.approx(long_forecast["probability_ml"], rel=1e-4)
    assert long_interval_ml["q25"] < long_forecast["probability_ml"] < long_interval_ml["q90"]
    assert (tmp_path / "out/trajectory.png").exists()

    visit = twin.ingest(make_session("b", 32, sequences=("t1c",)), day=160)
    score = score_last_forecast(twin.summary(), visit.id)
    assert (score.forecast, score.elapsed_days) == (long_forecast["id"], 160)
    whole = score.regions["whole"]
    assert (whole.observed_ml, whole.position) == (visit.volumes_ml["whole"], "above")
    assert short_interval_ml["q90"] < whole.interval_ml["q90"] < long_interval_ml["q90"]
    assert len(score_forecasts(twin.summary())) == 2


def test_replay_intervals_match_issued_forecast(tmp_path, twin, make_session):
    twin.ingest(make_session("cohort/p/day-0", 10), **MASKS_ONLY)
    issued = twin.forecast(70)
    visit = twin.ingest(make_session("cohort/p/day-70", 11))
    cohort = read_cohort(tmp_path / "cohort")
    replay(cohort, tmp_path / "out", models=["persistence"], workers=Workers(1))
    rows = pd.read_csv(tmp_path / "out/volume_forecasts.csv", index_col="region")
    score = score_last_forecast(twin.summary(), visit.id)
    for region, interval_ml in issued.intervals_ml.items():
        assert rows.loc[region, list(interval_ml)].to_dict() == interval_ml
        assert score.regions[region].interval_ml == interval_ml
        assert score.regions[region].position == "inside"
    assert not score.unforeseen_surgery
    twin.treat("surgery", day=60)
    assert score_last_forecast(twin.summary(), visit.id).unforeseen_surgery


def test_unknown_volume_is_neither_forecast_nor_scored(tmp_path, twin):
    def write_enhancing_only_session(name, radius_mm):
        return write_session(
            tmp_path / name, np.uint8(make_lesion_labels(radius_mm) == 3), scheme="enhancing"
        )

    twin.ingest(write_enhancing_only_session("a", 10), **MASKS_ONLY)
    issued = twin.forecast(900)
    assert (issued.intervals_ml["whole"], issued.growth_chance["whole"]) == (None, None)
    for fragment in ("undated", "classes are unknown", "extrapolated"):
        assert fragment in " ".join(issued.caveats)
    visit = twin.ingest(write_enhancing_only_session("b", 12), day=90)
    (score,) = score_forecasts(twin.summary())
    assert (score.visit, score.elapsed_days, score.regions["enhancing"]) == (visit.id, None, None)


def test_forecast_from_corrected_mask_is_not_scored(twin, make_session):
    first = twin.ingest(make_session("a", 6), day=0, **MASKS_ONLY)
    twin.forecast(90)
    twin.ingest(make_session("redrawn", 24), visit=first.id)
    assert twin.ingest(make_session("b", 25), day=90).last_forecast is None
    assert score_forecasts(twin.summary()) == ()


def test_forecast_with_cancelled_surgery_is_not_scored(twin, make_session):
    twin.ingest(make_session("a", 20), day=0, **MASKS_ONLY)
    without_surgery = twin.forecast(90)
    twin.treat("surgery", day=80)
    with_surgery = twin.forecast(90)
    visit = twin.ingest(make_session("b", 21), day=90)
    assert visit.last_forecast.forecast == with_surgery.id
    twin.treat("surgery", day=80, remove=True)
    assert score_last_forecast(twin.summary(), visit.id).forecast == without_surgery.id


def test_later_of_two_same_day_scans_scores_forecast(twin, make_session):
    twin.ingest(make_session("a", 10), day=0, **MASKS_ONLY)
    twin.forecast(90)
    for name, radius_mm in (("b", 12), ("c", 14)):
        twin.ingest(make_session(name, radius_mm), day=90)
    summary = twin.summary()
    assert [score.visit for score in score_forecasts(summary)] == [summary.visits[2].id]


def test_same_day_scan_with_cavity_is_reported_as_postoperative(twin, make_session):
    twin.treat("surgery", day=0)
    twin.ingest(make_session("a", 12, cavity_mm=8), day=0, **MASKS_ONLY)
    (caveat,) = twin.forecast(keep=False).caveats
    assert caveat.endswith("The scan on that day is classified as postoperative.")


def test_treatment_end_day_distinguishes_forecasts(twin, make_session):
    models = {"model": "reaction-diffusion", "assimilation": "direct"}
    twin.ingest(make_session("a", 10), day=0, observer="masks-only", **models)
    for end_day in (15, 80):
        twin.treat("radiotherapy", day=10, end_day=end_day)
        twin.forecast(90)
    short_course, long_course = twin.summary().forecasts
    assert long_course.proxy_ml < short_course.proxy_ml


def test_trajectory_with_other_models_assimilates_once_and_reports_latest_scan(
    tmp_path, make_session
):
    progress_messages = []
    twin = Twin.open("p", tmp_path / "twins", progress=progress_messages.append)
    for day, radius_mm in ((0, 6), (90, 14)):
        twin.ingest(make_session(f"day-{day}", radius_mm), day=day, **MASKS_ONLY)
    progress_messages.clear()
    short_forecast, _ = forecast_trajectory(twin, (30, 90), assimilation="open-loop", keep=False)
    assert progress_messages.count("Assimilating visit 2 of 2") == 1
    assert short_forecast.observed_proxy_ml == pytest.approx(
        twin.state().proxy.sum() / 1000, rel=1e-4
    )
    assert short_forecast.proxy_ml < short_forecast.observed_proxy_ml / 2


@pytest.mark.parametrize("days", [(), range(1, 14)])
def test_trajectory_rejects_invalid_horizon_count(twin, days):
    with pytest.raises(InputError, match="1 to 12 horizons"):
        forecast_trajectory(twin, days)


def test_point_forecast_outside_interval_adds_caveat(twin, make_session):
    twin.ingest(make_session("a", 10), day=0, **MASKS_ONLY)
    assert twin.forecast(30, keep=False).caveats == ()
    dilated = twin.forecast(30, model="dilation:10", assimilation="direct", keep=False)
    assert dilated.point_ml["whole"] > dilated.intervals_ml["whole"]["q90"]
    assert "above the 80% interval" in " ".join(dilated.caveats)


def test_custom_calibration_changes_intervals_and_maps(tmp_path, twin, make_session):
    calibration = json.loads(DEFAULT_CALIBRATION_PATH.read_text())
    calibration["whole"]["model"]["drift"]["constant"] += 1
    calibration["whole"]["fitted_on"] = "our site"
    (tmp_path / "custom.json").write_text(json.dumps(calibration))
    twin.ingest(make_session("a", 10), day=0, **MASKS_ONLY)
    bundled, custom = (twin.forecast(calibration=c) for c in (None, tmp_path / "custom.json"))
    bundled_ml, custom_ml = (
        forecast.intervals_ml["whole"]["q50"] + 0.5 for forecast in (bundled, custom)
    )
    assert custom_ml / bundled_ml == pytest.approx(np.e, rel=1e-3)
    assert custom.probability.sum() > bundled.probability.sum()
    assert "our site" in custom.calibration
    assert len(twin.summary().forecasts) == 2
