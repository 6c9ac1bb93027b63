"""All packages agree on which visits follow an operation."""

import json
from dataclasses import replace
from unittest.mock import patch

import pandas as pd
import pytest
from phantoms import make_lesion_labels, write_session

from twin import Twin
from twin.cohort.importing import import_cohort
from twin.cohort.layouts import read_cohort
from twin.cohort.workers import Workers
from twin.core import Treatment
from twin.core.progress import ignore_progress
from twin.engine.model_selection import ModelSelection
from twin.evaluation.protocol import DEFAULT_PROTOCOL
from twin.evaluation.replay import replay
from twin.review.forecast_verification import get_outdated_reason
from twin.review.quality_checks import run_quality_checks
from twin.stores.schema import serialization
from twin.training.dataset import load_cached_patients

MASKS_ONLY = {"observer": "masks-only", "model": "persistence"}
NO_CAVITY_CLASS = "brats2023"


def write_cohort(directory, radii_by_day, scheme, surgery=None):
    """Write one patient from {day: (tumour radius, cavity radius)}, in mm."""
    for day, radii_mm in radii_by_day.items():
        write_session(directory / f"p/day-{day}", make_lesion_labels(*radii_mm), scheme=scheme)
    cohort = read_cohort(directory)
    patient = replace(cohort.patients[0], treatments=(surgery,) if surgery else ())
    return replace(cohort, patients=(patient,))


def get_categories(twin):
    return [response.category.name for response in twin.review().follow_up.responses]


SCENARIOS = {
    "fall in volume on the day of surgery": (
        {0: (22, 0), 7: (6, 0), 100: (17, 0)},
        NO_CAVITY_CLASS,
        Treatment("surgery", 7),
        [False, True, False],
        ["BEFORE_BASELINE", "BASELINE", "PROGRESSION"],
    ),
    "unclear first scan": (
        {0: (20, 0), 30: (8, 0), 100: (17, 0)},
        NO_CAVITY_CLASS,
        Treatment("surgery", 0),
        [False, True, False],
        ["BEFORE_BASELINE", "BASELINE", "PROGRESSION"],
    ),
    "first scan stated to be post-operative": (
        {0: (12, 0), 30: (12, 0), 100: (17, 0)},
        NO_CAVITY_CLASS,
        Treatment("surgery", 0, same_day_scan="postoperative"),
        [False, False, False],
        ["BASELINE", "STABLE", "PROGRESSION"],
    ),
    "pre-operative last scan": (
        {0: (12, 0), 30: (12, 0), 100: (17, 0)},
        "brats2024",
        Treatment("surgery", 100),
        [False, False, False],
        ["BASELINE", "STABLE", "PROGRESSION"],
    ),
    "widening cavity with growing tumour": (
        {0: (14, 9), 60: (14, 9), 200: (28, 18)},
        "brats2024",
        None,
        [False, False, False],
        ["BASELINE", "STABLE", "PROGRESSION"],
    ),
    "cavity-detected resection": (
        {0: (20, 0), 100: (20, 0), 200: (16, 14)},
        "brats2024",
        None,
        [False, False, True],
        ["BASELINE", "STABLE", "BASELINE"],
    ),
}


@pytest.mark.parametrize(
    ("radii_by_day", "scheme", "surgery", "expected", "categories"),
    SCENARIOS.values(),
    ids=SCENARIOS,
)
def test_packages_agree_on_postoperative_visits(
    tmp_path, radii_by_day, scheme, surgery, expected, categories
):
    cohort = write_cohort(tmp_path / "cohort", radii_by_day, scheme, surgery)
    twin = Twin.open("p", tmp_path / "twins")
    if surgery:
        twin.treat("surgery", day=surgery.day, same_day_scan=surgery.same_day_scan)
    ingested, assimilated = [], []
    for visit in cohort.patients[0].visits:
        ingested.append(twin.ingest(visit.input, **MASKS_ONLY).after_surgery)
        assimilated.append(twin.state().maybe_after_surgery)
    assert ingested == assimilated == expected

    assert get_categories(twin) == categories
    growth = twin.review().follow_up.growth["whole"]
    assert [rate is None for rate in growth[1:]] == expected[1:]

    history = twin.forecast(30, keep=False).series.get_volumes_since_surgery("whole")
    first_index = expected.index(True) if any(expected) else 0
    assert [day for day, _ in history] == list(radii_by_day)[first_index:]

    patients = load_cached_patients(cohort.patients, None, tmp_path, ignore_progress)
    (cached_visits,) = patients.values()
    assert [visit.newly_treated for visit in cached_visits] == expected

    replay(cohort, tmp_path / "out", models=["persistence"], workers=Workers(1))
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    reasons = [exclusion["reason"] for exclusion in summary["exclusions"]]
    assert reasons == ["new-treatment"] * any(expected)


def test_keep_treated_marks_triplet_across_detected_resection(tmp_path):
    cohort = write_cohort(tmp_path / "cohort", *SCENARIOS["cavity-detected resection"][:2])
    protocol = replace(DEFAULT_PROTOCOL, keep_treated=True)
    replay(cohort, tmp_path / "out", models=["persistence"], protocol=protocol, workers=Workers(1))
    assert set(pd.read_csv(tmp_path / "out/metrics.csv")["new_treatment"]) == {True}


def test_unclear_scan_is_reported_until_the_user_states_the_order(tmp_path):
    twin = Twin.open("p", tmp_path / "twins")
    session = write_session(tmp_path / "scan", make_lesion_labels(20), scheme=NO_CAVITY_CLASS)
    observed_ml = twin.ingest(session, day=0, **MASKS_ONLY).volumes_ml["enhancing"]
    for stated, expected_timing in ((None, "unclear"), ("postoperative", "postoperative")):
        twin.treat("surgery", day=0, same_day_scan=stated)
        forecast, review, is_unclear = twin.forecast(30), twin.review(), stated is None
        assert review.to_json()["operations"][0]["same_day_scan"] == expected_timing
        assert any("unclear" in check for check in run_quality_checks(review)) == is_unclear
        assert any("unclear" in caveat for caveat in forecast.caveats) == is_unclear
        assert (forecast.intervals_ml["enhancing"]["q50"] < observed_ml / 2) == is_unclear
        assert get_categories(twin) == ["BEFORE_BASELINE" if is_unclear else "BASELINE"]
    summary = Twin.open("p", tmp_path / "twins").summary()
    assert summary.treatments == (Treatment("surgery", 0, same_day_scan="postoperative"),)
    assert [bool(get_outdated_reason(summary, f)) for f in summary.forecasts] == [True, False]


@pytest.mark.parametrize(
    "name", ["fall in volume on the day of surgery", "widening cavity with growing tumour"]
)
def test_stale_stored_flag_is_ignored(tmp_path, name):
    """The first release stored `after_surgery` for the last visit of both scenarios."""
    radii_by_day, scheme, surgery, expected, categories = SCENARIOS[name]
    cohort = write_cohort(tmp_path / "cohort", radii_by_day, scheme, surgery)
    write_state = serialization.write_state

    def write_stale_state(store, group, state, anchor):
        is_flagged = state.after_surgery or state.day == max(radii_by_day)
        write_state(store, group, replace(state, after_surgery=is_flagged), anchor)

    with patch.object(serialization, "write_state", write_stale_state):
        import_cohort(
            cohort, tmp_path / "twins", choices=ModelSelection(**MASKS_ONLY), workers=Workers(1)
        )
    twin = Twin.open("p", tmp_path / "twins")
    assert [visit.after_surgery for visit in twin.summary().visits] == expected
    assert not twin.state().maybe_after_surgery
    assert get_categories(twin) == categories
