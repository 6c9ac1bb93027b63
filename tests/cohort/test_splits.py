import collections

import pytest

from twin.cohort.layouts import read_cohort
from twin.cohort.splits import assign_splits
from twin.cohort.types import Cohort, CohortPatient
from twin.core.errors import InputError


def assign_splits_by_id(patients, seed=0):
    cohort = assign_splits(Cohort("folders", tuple(patients), ()), seed=seed)
    return {patient.id: patient.split for patient in cohort.patients}


def make_patients(count):
    return [CohortPatient(f"p{index}", ()) for index in range(count)]


@pytest.mark.parametrize(("count", "sizes"), [(200, (140, 30, 30)), (3, (1, 1, 1)), (2, (2, 0, 0))])
def test_split_sizes_match_fractions(count, sizes):
    split_counts = collections.Counter(assign_splits_by_id(make_patients(count)).values())
    assert (split_counts["train"], split_counts["validation"], split_counts["test"]) == sizes


def test_splits_depend_on_seed_and_not_on_order():
    splits = assign_splits_by_id(make_patients(100))
    assert (
        assign_splits_by_id(reversed(make_patients(100)))
        == splits
        != assign_splits_by_id(make_patients(100), seed=1)
    )
    assert (
        sum(
            assign_splits_by_id(make_patients(101))[patient_id] != split
            for patient_id, split in splits.items()
        )
        <= 2
    )


def test_patients_of_one_origin_share_a_split_and_existing_splits_are_kept():
    copies = [CohortPatient(f"{p.id}-copy", (), origin=p.id) for p in make_patients(40)]
    splits = assign_splits_by_id(
        [CohortPatient("given", (), split="test", origin="p7"), *make_patients(40), *copies]
    )
    assert all(splits[copy.id] == splits[copy.origin] for copy in copies)
    assert splits["given"] == splits["p7"] == "test"


def test_split_table_replaces_splits_and_preserves_origins(make_tree):
    root = make_tree(
        *(f"{patient}/day-0/t1c.nii" for patient in ("007", "b", "c", "d", "e")),
        texts={
            "splits.csv": "patient,split,origin\n007,train,x\nb,train,x\nc,train,\n",
            "other.csv": "case,split\n7,Test\nB,train\nd,tset\ne,test\ne,train\nz,test\n",
        },
    )
    cohort = read_cohort(root, splits=root / "other.csv")
    assert {p.id: p.split for p in cohort.patients} == {"007": "test", "b": "train", "c": None}
    assert {problem.patient: problem.reason for problem in cohort.problems} == {
        "b": "origin-in-two-splits",
        "c": "no-split",
        "d": "bad-split",
        "e": "bad-split",
        "z": "unknown-patient",
    }


def test_split_table_without_matching_patient_raises(make_tree):
    root = make_tree("a/day-0/t1c.nii", texts={"other.csv": "patient,split\nz,test\n"})
    with pytest.raises(InputError, match="names no patient of this cohort"):
        read_cohort(root, splits=root / "other.csv")
