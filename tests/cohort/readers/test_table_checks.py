import datetime

import openpyxl
import pytest

from twin.cohort.layouts import read_cohort
from twin.cohort.manifest import write_manifest
from twin.core.errors import InputError

DAY_HEADER = ["patient", "day", "whole_ml"]
DATE_HEADER = ["patient", "date", "whole_ml"]


@pytest.fixture
def read_workbook(tmp_path):
    def write_and_read(hidden=(), **rows_by_sheet):
        workbook = openpyxl.Workbook()
        for name, rows in rows_by_sheet.items():
            sheet = workbook.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for row in rows:
                sheet.append(row)
        workbook.save(tmp_path / "volumes.xlsx")
        return read_cohort(tmp_path / "volumes.xlsx", volumes_suffice=True)

    return write_and_read


def get_days(cohort):
    return {patient.id: [visit.day for visit in patient.visits] for patient in cohort.patients}


def test_sheets_with_same_columns_are_read_and_others_are_named(read_workbook):
    cohort = read_workbook(
        north=[DAY_HEADER, ["a", 0, 1], DAY_HEADER, ["a", 90, 2]],
        south=[["Site 2"], ["WT (mL)", "Case", "Days", "Scanner"], [3, "b", 7, "x"]],
        ages=[["patient", "age"], ["a", 60]],
        old=[DAY_HEADER, ["c", 0, 1]],
        hidden=["old"],
    )
    assert get_days(cohort) == {"a": [0, 90], "b": [7]}
    assert [p.reason for p in cohort.problems] == ["unknown-column", *["unread-sheet"] * 2]
    for problem, name in zip(cohort.problems, ("Scanner", "ages", "old"), strict=True):
        assert repr(name) in problem.message


def test_patient_on_two_sheets_is_reported_and_refused_if_days_repeat(read_workbook):
    cohort = read_workbook(first=[DAY_HEADER, ["a", 0, 1]], second=[DAY_HEADER, ["a", 90, 2]])
    assert get_days(cohort) == {"a": [0, 90]}
    assert [problem.reason for problem in cohort.problems] == ["patient-on-several-sheets"]
    with pytest.raises(InputError, match=r"sheet 'north', line 2 and .* sheet 'south', line 2"):
        read_workbook(north=[DAY_HEADER, ["1", 0, 1]], south=[DAY_HEADER, ["1", 0, 2]])


def test_date_order_is_determined_per_sheet(read_workbook):
    north = [DATE_HEADER, ["a", "01/02/2024", 1], ["a", "25/02/2024", 1]]
    south = [DATE_HEADER, ["b", "01/02/2024", 1], ["b", "01/25/2024", 1]]
    assert get_days(read_workbook(north=north, south=south)) == {"a": [0, 24], "b": [0, 23]}
    with pytest.raises(InputError, match="sheet 'south', line 2: date '01/02/2024' is ambiguous"):
        read_workbook(north=north, south=south[:2])


@pytest.mark.parametrize(
    "dates",
    [
        ["24-03-01", "24-06-01"],
        ["23/11/02", "24/03/15"],
        ["01.02.2024", "03.25.2024"],
        [datetime.date(2024, 1, 2), "25/03/2024"],
    ],
)
def test_ambiguous_dates_are_refused(read_workbook, dates):
    with pytest.raises(InputError, match=r"line 2: date .* is ambiguous"):
        read_workbook(visits=[DATE_HEADER, *(["a", date, 1] for date in dates)])


@pytest.mark.parametrize(
    "dates",
    [["01/02/24", "25/02/24"], ["01.02.24", "25.02.24"], [datetime.date(2024, 2, 13), "8.3.2024"]],
)
def test_unambiguous_dates_are_read(read_workbook, dates):
    cohort = read_workbook(visits=[DATE_HEADER, *(["a", date, 1] for date in dates)])
    assert get_days(cohort) == {"a": [0, 24]}


def test_ids_that_differ_only_in_case_are_refused(read_workbook, make_tree):
    with pytest.raises(InputError, match=r"'p01' \(.*line 2\) and 'P01' \(.*line 3\) differ"):
        read_workbook(visits=[DAY_HEADER, ["p01", 0, 1], ["P01", 90, 1]])
    with pytest.raises(InputError, match="differ only in case"):
        read_cohort(make_tree("p01/day-0/t1c.nii", "P01/day-9/t1c.nii"))


def test_unknown_columns_of_sidecar_tables_are_listed(make_tree):
    texts = {
        "treatments.csv": "patient,kind,day,Stop\np1,steroids,1,9\n",
        "splits.csv": "patient,split,Person\np1,test,x\n",
    }
    treatments, splits = read_cohort(make_tree("p1/day-0/t1c.nii", texts=texts)).problems
    assert ("'Stop'" in treatments.message, "'Person'" in splits.message) == (True, True)


def test_same_day_scan_column_is_read_and_written(make_tree):
    table = "patient,kind,day,same_day_scan\np1,surgery,0,Post-Op\np1,surgery,9,\np1,rt,20,pre\n"
    root = make_tree("p1/day-0/t1c.nii", texts={"treatments.csv": table})
    cohort = read_cohort(root)
    assert [t.same_day_scan for t in cohort.patients[0].treatments] == ["postoperative", None]
    assert "applies only to surgery" in cohort.failures[0].message
    write_manifest(cohort, root / "list.csv")
    assert read_cohort(root / "list.csv").patients == cohort.patients


def test_footnote_below_volumes_is_not_a_patient(read_workbook):
    cohort = read_workbook(visits=[DAY_HEADER, ["a", 0, 1], ["Exported from the registry"]])
    assert get_days(cohort) == {"a": [0]}
