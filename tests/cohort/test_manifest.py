import csv
import dataclasses

import openpyxl
import pytest

from twin.cohort.layouts import read_cohort
from twin.cohort.manifest import write_manifest
from twin.core.errors import InputError

NOTE = '=HYPERLINK("x"), then\nMüller'


@pytest.fixture
def cohort_directory(make_tree):
    return make_tree(
        *(f"007/{day}/{name}.nii.gz" for day in ("day-0", "day-90") for name in ("t1c", "mask")),
        "007/day-90/adc.nii.gz",
        "007/extra/flair.nii.gz",
        "-é/2024-01-02/t1c.nii.gz",
        "-é/2024-03-25/mask.nii.gz",
        texts={
            "007/day-0/session.json": '{"labels": "1=enhancing,2=flair", "same_patient": true}',
            "treatments.csv": "patient,kind,day,end_day,note\n"
            '007,surgery,-3,,"' + NOTE.replace('"', '""') + '"\n-é,steroids,1,9,NA\n',
            "splits.csv": "patient,split,origin\n007,test,@a\n-é,train,1E5\n",
            "cohort.json": '{"simulated": true}',
        },
    )


def read_manifest_text(cohort_directory, text):
    (cohort_directory / "list.csv").write_text(text, encoding="utf-8")
    return read_cohort(cohort_directory / "list.csv")


@pytest.mark.parametrize("name", ["list.csv", "list.tsv", "list.xlsx", "../list.csv"])
def test_manifest_round_trip_preserves_cohort(cohort_directory, name):
    cohort = read_cohort(cohort_directory)
    assert cohort.patients[0].treatments[0].note == NOTE
    write_manifest(cohort, cohort_directory / name)
    assert read_cohort(cohort_directory / name) == dataclasses.replace(cohort, layout="manifest")


def test_manifest_escapes_user_text_for_spreadsheets(cohort_directory):
    cohort = read_cohort(cohort_directory)
    write_manifest(cohort, cohort_directory / "list.csv")
    write_manifest(cohort, cohort_directory / "list.xlsx")
    with (cohort_directory / "list.csv").open(encoding="utf-8", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {"'007", "'-é", "'@a", "'1E5", f"'{NOTE}", "-3"} <= cells
    sheet = openpyxl.load_workbook(cohort_directory / "list.xlsx").active
    types = {cell.value: cell.data_type for row in sheet for cell in row}
    assert (types["007"], types[NOTE], types[-3]) == ("s", "s", "n")


def test_manifest_is_relocatable_and_never_overwritten(cohort_directory):
    write_manifest(read_cohort(cohort_directory), cohort_directory / "list.csv")
    moved = cohort_directory.rename(cohort_directory.with_name("moved"))
    original_bytes = (moved / "list.csv").read_bytes()
    cohort = read_cohort(moved / "list.csv")
    assert cohort.patients[0].visits[0].input.mask == moved / "007/day-0/mask.nii.gz"
    with pytest.raises(InputError, match="already exists"):
        write_manifest(cohort, moved / "list.csv")
    assert (moved / "list.csv").read_bytes() == original_bytes


def test_manifest_accepts_header_aliases_paths_and_local_dates(cohort_directory):
    cohort = read_manifest_text(
        cohort_directory,
        "Our cohort\n\nPatient ID;Scan date;Folder;T1ce;Seg\n"
        "a;25/03/2024;007/day-90;;\n"
        "a;01/02/2024;007/extra;;007/day-0/mask.nii.gz\n"
        f"b;;;{cohort_directory}/007/day-0/t1c.nii.gz;\n"
        "c;;-é/2024-01-02;;\n",
    )
    a, b, c = cohort.patients
    assert [(visit.name, visit.day) for visit in a.visits] == [("extra", 0), ("day-90", 53)]
    assert a.visits[0].input.mask == cohort_directory / "007/day-0/mask.nii.gz"
    assert list(a.visits[0].input.images) == ["flair"]
    assert (b.visits[0].day, b.visits[0].input.mask) == (None, None)
    assert str(c.day_zero) == "2024-01-02"


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("a,1.234,007/day-90,,", "bad-day"),
        ("a,9,007/absent,,", "no-folder"),
        ("a,9,007\\day-90,,", "no-folder"),
        ("a,9,,,", "no-folder"),
        ("a,9,,007/absent.nii,", "no-file"),
        ("a,9,007/day-0,,", "duplicate-visit"),
        ("a,9,007/day-90,,brats1999", "unusable-visit"),
        (",9,007/day-90,,", "no-patient"),
    ],
)
def test_invalid_row_is_excluded_with_line_number(cohort_directory, row, reason):
    cohort = read_manifest_text(
        cohort_directory, f"patient,day,folder,t1c,labels\na,0,007/day-0,,\n{row}\n"
    )
    (problem,) = cohort.problems
    assert problem.reason == reason
    assert "list.csv, line 3" in problem.message
    assert len(cohort.patients[0].visits) == 1


def test_day_that_contradicts_date_is_discarded(cohort_directory):
    rows = "a,0,2024-01-01,007/day-0\na,90,2024-01-05,007/day-90\n"
    cohort = read_manifest_text(cohort_directory, f"patient,day,date,folder\n{rows}")
    assert [visit.day for visit in cohort.patients[0].visits] == [0, None]
    assert [problem.reason for problem in cohort.problems] == ["day-contradicts-date"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("patient,date,folder\na,01/02/2024,007/day-0\n", "line 2: date '01/02/2024' is ambiguous"),
        ("patient,day\na,0\n", "lists no scans"),
        ("name,folder\na,007/day-0\n", "no 'patient' column"),
        ("patient,folder\na,absent\n", "no usable visit.*'absent' is not a directory"),
    ],
)
def test_unusable_manifest_raises_input_error(cohort_directory, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_manifest_text(cohort_directory, text)
