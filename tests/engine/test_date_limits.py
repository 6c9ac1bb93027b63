"""A day or date outside the supported range is an input error, never an overflow."""

import pytest

from twin.cohort.layouts import read_cohort
from twin.core import InputError


@pytest.mark.parametrize(
    "time",
    [
        {"day": 5, "date": "0001-01-01"},
        {"day": -5, "date": "9999-12-31"},
        {"day": 10**400},
        {"date": "9999-12-31", "day_zero": "0001-01-01"},
    ],
)
def test_out_of_range_time_is_refused(twin, make_session, time):
    with pytest.raises(InputError, match="day"):
        twin.treat("surgery", **time)
    with pytest.raises(InputError, match="day"):
        twin.ingest(make_session("visit", 8), **time)
    assert not twin.path.exists()


def test_cohort_reports_out_of_range_times(tmp_path, make_session):
    make_session("visit", 8)
    make_session("later", 12)
    (tmp_path / "manifest.csv").write_text(
        "patient,day,date,folder,treatment\n"
        "a,5,0001-01-01,visit,\n"
        "b,,2024-01-01,visit,\nb,,9999-12-31,later,\nb,,9999-12-31,,surgery\n"
        f"c,{'9' * 5000},,visit,\n"
    )
    cohort = read_cohort(tmp_path / "manifest.csv")
    assert {(problem.patient, problem.reason) for problem in cohort.problems} >= {
        ("a", "day-contradicts-date"),
        ("b", "bad-day"),
        ("b", "bad-treatment"),
        ("c", "bad-day"),
    }
    (patient,) = (patient for patient in cohort.patients if patient.id == "b")
    assert ([visit.day for visit in patient.visits], patient.treatments) == ([0], ())
