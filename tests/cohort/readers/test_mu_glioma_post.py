import collections
import dataclasses
import shutil

import openpyxl
import pytest

from twin.cohort.layouts import read_cohort
from twin.cohort.manifest import write_manifest
from twin.cohort.splits import assign_splits
from twin.cohort.types import count_triplets
from twin.core.tables import read_table
from twin.core.treatment import Treatment

DAY_HEADER_PREFIX = "Number of Days from Diagnosis to"


def write_visit(root, patient, visit, names=("brain_t1c", "tumorMask")):
    (root / patient / visit).mkdir(parents=True)
    for name in names:
        (root / patient / visit / f"{patient}_{visit}_{name}.nii.gz").touch()


@pytest.fixture
def synthetic_directory(tmp_path):
    root = tmp_path / "package/MU-Glioma-Post"
    for patient, number in [(1, 1), (1, 2), (1, 3), (2, 1), (2, 2), (3, 1)]:
        write_visit(root, f"PatientID_000{patient}", f"Timepoint_{number}")
    columns = {
        "Patient_ID": ["PatientID_0001", "PatientID_0002", "PatientID_0003", "PatientID_0004"],
        "Immuno therapy": ["Avastin w/ Temodar", "Avastin", "NA", "NA"],
        f"{DAY_HEADER_PREFIX} Start Immunotherapy ": [30, "NA", "NA", "NA"],
        f"{DAY_HEADER_PREFIX} Complete Immunotherapy ": ["Ongoing", "LTF", "NA", "NA"],
        "Other Types of Therapy (LITT, more chemo)": ["NA", "LITT, Optune", "NA", "NA"],
        f"{DAY_HEADER_PREFIX} Start Other Additional Therapy ": ["NA", "5, 8", "NA", "NA"],
        f"{DAY_HEADER_PREFIX} Complete Other Additional Therapy ": ["NA", "6, 9", "NA", "NA"],
        f"{DAY_HEADER_PREFIX} 1st MRI (Timepoint_1) ": [-4, 50, 1, 1],
        f"{DAY_HEADER_PREFIX} 2nd MRI (Timepoint_2) ": ["NA", -700, 2, "NA"],
        f"{DAY_HEADER_PREFIX} 3rd MRI (Timepoint_3) ": [80, "NA", "NA", "NA"],
    }
    workbook = openpyxl.Workbook()
    workbook.active.append(["Patient_ID", "The dictionary comes first"])
    sheet = workbook.create_sheet()
    for row in [list(columns), *zip(*columns.values(), strict=True)]:
        sheet.append(row)
    workbook.save(tmp_path / "renamed.xlsx")
    return root


def test_workbook_supplies_days_treatments_and_problems(synthetic_directory):
    cohort = read_cohort(synthetic_directory)
    first, second, _ = cohort.patients
    days = [[visit.day for visit in patient.visits] for patient in cohort.patients]
    assert (cohort.layout, days) == ("mu-glioma-post", [[-4, None, 80], [None, None], [1]])
    assert [(t.kind, t.day, t.end_day) for t in first.treatments] == [
        ("chemotherapy", 30, None),
        ("antiangiogenic", 30, None),
    ]
    assert second.treatments == (
        Treatment("surgery", 5, 6, "LITT"),
        Treatment("ttfields", 8, 9, "Optune"),
    )
    assert sorted((p.patient[-1], p.reason) for p in cohort.problems) == [
        ("1", "no-day"),
        ("2", "days-run-backwards"),
        ("2", "days-run-backwards"),
        ("2", "no-treatment-day"),
        ("3", "not-downloaded"),
        ("4", "not-downloaded"),
    ]


def test_patient_directory_finds_workbook_and_session_json_overrides_it(synthetic_directory):
    (synthetic_directory / "PatientID_0001/Timepoint_2/session.json").write_text('{"day": 7}')
    cohort = read_cohort(synthetic_directory / "PatientID_0001")
    assert [visit.day for visit in cohort.patients[0].visits] == [-4, 7, 80]
    assert not cohort.problems


def test_missing_workbook_leaves_visits_undated(synthetic_directory, tmp_path):
    (tmp_path / "renamed.xlsx").unlink()
    cohort = read_cohort(synthetic_directory)
    assert {visit.day for patient in cohort.patients for visit in patient.visits} == {None}
    assert cohort.problems[0].reason == "no-workbook"


@pytest.fixture(scope="module")
def real_cohort(real_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("download")
    for workbook in (real_data / "mu").glob("*.xlsx"):
        shutil.copy(workbook, root)
    for row in read_table(real_data / "mu/folders.csv"):
        names = ["brain_t1c", "tumorMask"][: 1 + int(row["has_mask"])]
        write_visit(root / "MU-Glioma-Post", row["patient"], row["folder"], names)
    return read_cohort(root)


def test_real_cohort_has_expected_triplet_counts(real_cohort):
    assert (len(real_cohort.patients), sum(len(p.visits) for p in real_cohort.patients)) == (
        203,
        596,
    )
    assert count_triplets(real_cohort) == {
        "candidates": 236,
        "no_new_treatment": 121,
        "patients": 73,
    }


def test_real_triplet_counts_with_masks_match_paper(real_cohort):
    masked = [
        dataclasses.replace(p, visits=tuple(visit for visit in p.visits if visit.input.mask))
        for p in real_cohort.patients
    ]
    counts = count_triplets(dataclasses.replace(real_cohort, patients=tuple(masked)))
    assert counts == {"candidates": 233, "no_new_treatment": 120, "patients": 72}


def test_real_cohort_has_expected_problem_counts(real_cohort):
    assert collections.Counter(problem.reason for problem in real_cohort.problems) == {
        "no-day": 3,
        "not-downloaded": 4,
        "no-mask": 3,
        "days-run-backwards": 2,
        "no-treatment-day": 16,
    }


def test_real_duplicate_patients_share_a_split(real_cohort):
    for seed in range(10):
        split = {p.id[-4:]: p.split for p in assign_splits(real_cohort, seed=seed).patients}
        assert (split["0060"], split["0113"]) == (split["0062"], split["0132"])


def test_real_manifest_round_trip_preserves_patients(real_cohort, tmp_path):
    write_manifest(real_cohort, tmp_path / "list.csv")
    assert read_cohort(tmp_path / "list.csv").patients == real_cohort.patients
