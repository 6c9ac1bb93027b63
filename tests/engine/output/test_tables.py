import csv
import json

import numpy as np
import pandas
import pytest
from phantoms import VOXEL_ML, make_lesion_labels, read_directory_contents

from twin import Twin
from twin.cohort.layouts import read_cohort
from twin.stores.schema.records import Enrolment

TABLE_NAMES = ("volumes", "lesions", "treatments", "forecasts")


def compute_enhancing_ml(radius_mm):
    return np.count_nonzero(make_lesion_labels(radius_mm) == 3) * VOXEL_ML


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_export_writes_expected_csv_rows(tmp_path, twin, make_session):
    first = twin.ingest(make_session("2024-03-01", 10), model="persistence")
    issued = twin.forecast(90)
    later = twin.ingest(make_session("2024-05-20", 22))
    twin.treat("chemotherapy", date="2024-05-22", end_day=120)
    twin.forecast(30)
    twin.export(tmp_path / "out")
    volumes, lesions, treatments, forecasts = (
        pandas.read_csv(tmp_path / f"out/{name}.csv") for name in TABLE_NAMES
    )

    assert list(volumes.columns[:10]) == [
        *("patient", "visit", "day", "observer", "enhancing_ml", "core_ml", "whole_ml"),
        *("cavity_ml", "innovation", "partial"),
    ]
    before_ml, after_ml = compute_enhancing_ml(10), compute_enhancing_ml(22)
    assert list(volumes.enhancing_ml) == pytest.approx([before_ml, after_ml])
    assert volumes.enhancing_ml_per_day[1] == pytest.approx((after_ml - before_ml) / 80, rel=1e-3)
    doubling_days = 80 / np.log2(after_ml / before_ml)
    assert volumes.enhancing_doubling_days[1] == pytest.approx(doubling_days, rel=1e-3)
    assert list(volumes.response) == ["baseline", "progression"]
    assert (volumes.days_to_progression[0], volumes.progression_status[0]) == (80, "progressed")
    assert volumes.innovation[1] == pytest.approx(later.innovation)

    lesion_row = lesions.query("lesion == 'E1'").iloc[-1]
    assert (lesion_row.visit, lesion_row.change, lesion_row.target) == (later.id, "followed", True)
    assert lesion_row.longest_mm == pytest.approx(44, abs=5)
    assert treatments[["kind", "day", "end_day"]].values.tolist() == [["chemotherapy", 82, 120]]

    assert list(forecasts.region) == ["enhancing", "whole"] * 2
    scored = forecasts.iloc[0]
    assert (scored.visit, scored.target_day) == (first.id, 90)
    assert (scored.scored_visit, scored.scored_days) == (later.id, 80)
    assert [scored.start_ml, scored.observed_ml] == pytest.approx([before_ml, after_ml])
    assert scored["q05":"q95"].to_dict() == pytest.approx(issued.intervals_ml["enhancing"])
    assert scored.scored_q10 < before_ml < scored.scored_q90 < after_ml
    assert scored.position == "above"
    assert forecasts.loc[2:, "scored_visit":"unforeseen_surgery"].isna().all(axis=None)
    assert not any(
        b"2024-" in content for content in read_directory_contents(tmp_path / "out").values()
    )

    (reloaded_patient,) = read_cohort(tmp_path / "out/volumes.csv", volumes_suffice=True).patients
    assert (reloaded_patient.id, [visit.day for visit in reloaded_patient.visits]) == ("p", [0, 80])


def test_csv_leaves_unknown_empty_escapes_formulas_and_marks_simulation(tmp_path, make_session):
    twin, note = Twin.open("=1+1", tmp_path / "twins"), '=HYPERLINK("x"), <b>é</b>\nnext'
    twin.record_enrolment(Enrolment(simulated=True))
    twin.ingest(make_session("undated", 10, scheme="2=background,3=enhancing"), model="persistence")
    twin.treat("other", day=-5, note=note)
    twin.forecast(90)
    (visit,) = twin.export(tmp_path / "out")
    volumes, lesions, treatments, forecasts = (
        read_csv_rows(tmp_path / f"out/{n}.csv") for n in TABLE_NAMES
    )

    for table in (volumes, lesions, treatments, forecasts):
        assert {(row["patient"], row["simulated"]) for row in table} == {("'=1+1", "True")}
    assert json.loads((tmp_path / "out" / visit / "session.json").read_text())["simulated"]
    assert [(r["day"], r["end_day"], r["note"]) for r in treatments] == [("-5", "", f"'{note}")]
    unknown = ("day", "whole_ml", "cavity_ml", "innovation", "enhancing_ml_per_day")
    assert {volumes[0][column] for column in unknown} == {""}
    assert {row["region"] for row in lesions} == {"enhancing"}
    assert [(row["target_day"], bool(row["q50"]), bool(row["start_ml"])) for row in forecasts] == [
        ("", True, True),
        ("", False, False),
    ]


def test_empty_table_keeps_its_header(tmp_path, twin, make_session):
    twin.ingest(make_session("day-0", 0), model="persistence")
    twin.export(tmp_path / "out")
    tables = [pandas.read_csv(tmp_path / f"out/{name}.csv") for name in TABLE_NAMES]
    assert [len(table) for table in tables] == [1, 0, 0, 0]
    assert tables[0].whole_ml[0] == 0
    assert all("day" in table for table in tables)
