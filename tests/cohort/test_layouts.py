import collections
import datetime

import pytest

from twin.cohort.layouts import read_cohort
from twin.core.errors import InputError
from twin.core.treatment import Treatment


def get_days_by_patient(cohort):
    return {patient.id: [visit.day for visit in patient.visits] for patient in cohort.patients}


def get_problem_reasons(cohort):
    return [(problem.patient, problem.visit, problem.reason) for problem in cohort.problems]


def make_image_paths(*directories):
    return [f"{directory}/t1c.nii.gz" for directory in directories]


@pytest.mark.parametrize("wrapper", ["", "one/", "one/two/"])
def test_directory_cohort_reads_metadata_files(make_tree, wrapper):
    root = make_tree(
        *make_image_paths(*(wrapper + f for f in ("a/day-100", "a/day-20", "b/scan"))),
        *make_image_paths("__MACOSX/a/day-20", ".trash/c/day-1", "a.zarr/day-1"),
        texts={
            wrapper + "b/scan/session.json": '{"day": -3}',
            wrapper + "treatments.csv": "patient,kind,day,end_day,note\n"
            "a,Radiation,30,72,60 Gy\na,surgery,-1,,\n",
            wrapper + "splits.csv": "patient,split,origin\na,train,x\nb,val,\n",
            wrapper + "cohort.json": '{"simulated": true, "seed": 1}',
        },
    )
    cohort = read_cohort(root)
    a, b = cohort.patients
    assert get_days_by_patient(cohort) == {"a": [20, 100], "b": [-3]}
    assert a.treatments == (Treatment("surgery", -1), Treatment("radiotherapy", 30, 72, "60 Gy"))
    assert (a.split, a.origin, b.split, b.origin) == ("train", "x", "validation", None)
    assert cohort.simulated
    assert not cohort.problems


def test_patient_directory_reads_metadata_files_from_parent(make_tree):
    root = make_tree(
        *make_image_paths("a/day-0", "a/day-90", "b/day-0"),
        texts={"treatments.csv": "patient,kind,day\na,surgery,5\nb,surgery,6\n"},
    )
    cohort = read_cohort(root / "a")
    assert get_days_by_patient(cohort) == {"a": [0, 90]}
    assert cohort.patients[0].treatments == (Treatment("surgery", 5),)
    assert not cohort.problems


def test_dates_convert_to_days_since_first_visit(make_tree):
    root = make_tree(
        *make_image_paths("a/2024-03-01", "a/2024-01-31", "a/0-extra"),
        texts={"treatments.csv": "patient,kind,date,end_date\na,steroids,2024-01-30,2024-02-02\n"},
    )
    cohort = read_cohort(root)
    (patient,) = cohort.patients
    assert get_days_by_patient(cohort) == {"a": [0, 30, None]}
    assert [visit.input.day for visit in patient.visits] == [0, 30, None]
    assert patient.day_zero == patient.visits[0].input.date == datetime.date(2024, 1, 31)
    assert patient.treatments == (Treatment("steroids", -1, 2),)
    assert get_problem_reasons(cohort) == [("a", "0-extra", "no-day")]


def test_mixed_days_and_dates_require_a_visit_with_both(make_tree):
    root = make_tree(
        *make_image_paths("a/day-5", "a/2024-01-11", "b/first", "b/2024-01-11"),
        texts={"b/first/session.json": '{"day": 5, "date": "2024-01-01"}'},
    )
    cohort = read_cohort(root)
    assert {patient_id: set(days) for patient_id, days in get_days_by_patient(cohort).items()} == {
        "a": {5, None},
        "b": {5, 15},
    }
    assert get_problem_reasons(cohort) == [("a", "2024-01-11", "days-and-dates-mixed")]


def test_lumiere_layout_converts_weeks_to_days(make_tree):
    atlas = "DeepBraTumIA-segmentation/atlas"
    names = [
        "CT1.nii.gz",
        f"{atlas}/segmentation/seg_mask.nii.gz",
        f"{atlas}/skull_strip/ct1_skull_strip.nii.gz",
    ]
    weeks = ["week-000-1", "week-000-2", "week-012"]
    cohort = read_cohort(make_tree(*(f"Imaging/Patient-001/{w}/{n}" for w in weeks for n in names)))
    assert (cohort.layout, get_days_by_patient(cohort)) == ("lumiere", {"Patient-001": [0, 0, 84]})
    assert [visit.name for visit in cohort.patients[0].visits] == weeks
    assert [problem.reason for problem in cohort.problems] == ["no-ratings-table"]


def test_brats_2024_visits_are_grouped_across_parts_and_undated(make_tree):
    cases = [("part2", "00005-100"), ("part1", "00005-101"), ("part1", "00006-100")]
    cohort = read_cohort(
        make_tree(*(f"{part}/BraTS-GLI-{n}/BraTS-GLI-{n}-t1c.nii.gz" for part, n in cases))
    )
    assert cohort.layout == "brats"
    assert get_days_by_patient(cohort) == {
        "BraTS-GLI-00005": [None, None],
        "BraTS-GLI-00006": [None],
    }
    assert [visit.input.rank for visit in cohort.patients[0].visits] == [100, 101]


def test_bids_layout_reads_dates_from_sessions_table(make_tree):
    root = make_tree(
        *(f"sub-01/{s}/anat/sub-01_{s}_T1w.nii.gz" for s in ("ses-a", "ses-b")),
        "sub-02/anat/sub-02_T1w.nii.gz",
        "derivatives/tool/sub-01/ses-a/anat/sub-01_ses-a_T1w.nii.gz",
        texts={
            "sub-01/sub-01_sessions.tsv": "session_id\tacq_time\n"
            "ses-a\t2024-02-01T10:00:00\nses-b\t2024-01-01T09:00:00\n"
        },
    )
    cohort = read_cohort(root)
    assert (cohort.layout, get_days_by_patient(cohort)) == (
        "bids",
        {"sub-01": [0, 31], "sub-02": [None]},
    )
    assert cohort.patients[0].visits[0].name == "ses-b"


@pytest.mark.parametrize(
    ("paths", "expected_visit_counts"),
    [
        (make_image_paths("ann", "bob"), {"ann": 1, "bob": 1}),
        (make_image_paths("brats/patient1", "brats/patient2"), {"patient1": 1, "patient2": 1}),
        (["HGG/x1/x1_t1.nii", "HGG/x2/x2_t1.nii", "LGG/y/y_t1.nii"], {"x1": 1, "x2": 1, "y": 1}),
        (make_image_paths("GB1_preop", "GB1_day90", "GB2_preop"), {"GB1": 2, "GB2": 1}),
        (make_image_paths("ann/first", "ann/second"), {"ann": 2}),
        (make_image_paths("baseline", "recurrence"), {"download": 2}),
    ],
)
def test_sessions_are_grouped_by_patient(make_tree, paths, expected_visit_counts):
    cohort = read_cohort(make_tree(*paths))
    assert {patient.id: len(patient.visits) for patient in cohort.patients} == expected_visit_counts


def test_exclusions_are_reported_and_valid_visits_are_kept(make_tree):
    root = make_tree(
        *make_image_paths("a/day-0", "a/day-9", "b/day-0", "site/a/day-0", "a"),
        *("a/day-9/t1ce.nii.gz", "b/day-0/t1ce.nii.gz", "a/day-20/notes.txt", "c/notes.txt"),
    )
    cohort = read_cohort(root)
    assert get_days_by_patient(cohort) == {"a": [0]}
    assert set(get_problem_reasons(cohort)) >= {
        (None, None, "loose-images"),
        ("a", None, "duplicate-patient"),
        ("a", "day-9", "unusable-visit"),
        ("a", "day-20", "no-images"),
        ("b", "day-0", "unusable-visit"),
        ("b", None, "no-visits"),
        ("c", None, "no-images"),
    }


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("a,aspirin,1,,", "'aspirin' is not known"),
        ("a,surgery,,,", "has no start"),
        ("a,surgery,9,3,", "ends before it starts"),
        ("a,surgery,,,2024-01-01", "no visit of a has a date"),
        ("z,surgery,1,,", "no patient 'z'"),
    ],
)
def test_invalid_treatment_is_reported_with_line_number(make_tree, row, expected_message):
    table = f"patient,kind,day,end_day,date\na,steroids,2,,\n{row}\n"
    cohort = read_cohort(make_tree(*make_image_paths("a/day-0"), texts={"treatments.csv": table}))
    (problem,) = cohort.problems
    assert "treatments.csv, line 3" in problem.message
    assert expected_message in problem.message
    assert cohort.patients[0].treatments == (Treatment("steroids", 2),)


def test_unusable_cohort_raises_input_error(make_tree):
    root = make_tree("a/notes.txt")
    with pytest.raises(InputError, match="does not exist"):
        read_cohort(root / "absent")
    with pytest.raises(InputError, match="no usable visit"):
        read_cohort(root)
    with pytest.raises(InputError, match="must be true or false; got 'no'"):
        read_cohort(
            make_tree(*make_image_paths("a/day-0"), texts={"cohort.json": '{"simulated": "no"}'})
        )


def test_real_brats_cases_have_expected_splits(real_data):
    cohort = read_cohort(real_data / "brats", splits=real_data / "brats_split.csv")
    assert collections.Counter(p.split for p in cohort.patients) == {"train": 36, "validation": 8}
    assert [problem.reason for problem in cohort.problems] == ["unknown-column"]


def test_real_lumiere_masks_have_expected_visit_counts(real_data):
    cohort = read_cohort(real_data / "lumiere/masks")
    assert [len(patient.visits) for patient in cohort.patients] == [14, 18, 20]
    assert not cohort.problems
