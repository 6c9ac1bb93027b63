"""Tests of the operations that LUMIERE's ratings table supplies."""

import pytest

from twin.cohort.layouts import read_cohort
from twin.cohort.manifest import write_manifest
from twin.cohort.types import count_triplets
from twin.core import InputError

TABLE_NAME = "LUMIERE-ExpertRating.csv"
HEADER = 'Patient,Date,"Rating (according to RANO, PD: Progressive disease)",Rating rationale (L)\n'


def write_download(make_tree, weeks, ratings, texts=None):
    """Write one patient. `ratings` is "week=rating ..."; None omits the table."""
    texts = dict(texts or {})
    if ratings is not None:
        pairs = (token.split("=") for token in ratings.split())
        rows = "".join(f"Patient-001,week-{week},{rating},\n" for week, rating in pairs)
        texts[TABLE_NAME] = f"{HEADER}{rows}Patient-002,week-009,Post-Op,\n"
    paths = (f"Imaging/Patient-001/week-{week}/CT1.nii.gz" for week in weeks.split())
    return make_tree(*paths, texts=texts)


def get_operations(cohort):
    return [(t.day, t.same_day_scan) for t in cohort.patients[0].treatments]


@pytest.mark.parametrize(
    ("weeks", "ratings", "expected"),
    [
        ("000 003 020", "000=Pre-Op 003=Post-Op 020=PD", [(21, "postoperative")]),
        ("000-1 000-2", "000-1=Pre-Op 000-2=Post-Op", [(0, "between")]),
        ("040-1 040-2", "040-1=PD 040-2=Post-Op 040-2=postop", [(280, "between")]),
        ("000-2 020", "000-1=Pre-Op 000-2=Post-Op", [(0, "postoperative")]),
        ("000-1 020", "000-1=Pre-Op 000-2=Post-Op", [(0, "preoperative")]),
        ("000 020", "000=Pre-Op 001=Post-Op 020=SD", [(7, None)]),
        ("000 020", "000=Pre-Op 020=SD", [(0, "preoperative")]),
        ("000-1 000-2", "000-1=Pre-Op 000-2=", [(0, "between")]),
        ("001 030", "030=Post-Op 001=Post-Op", [(7, "postoperative"), (210, "postoperative")]),
    ],
)
def test_ratings_locate_operations(make_tree, weeks, ratings, expected):
    cohort = read_cohort(write_download(make_tree, weeks, ratings))
    assert (get_operations(cohort), cohort.problems) == (expected, ())


@pytest.mark.parametrize("subdirectory", ["Imaging", "Imaging/Patient-001"])
def test_table_is_found_above_the_patients(make_tree, subdirectory):
    root = write_download(make_tree, "000 003", "003=Post-Op")
    assert get_operations(read_cohort(root / subdirectory)) == [(21, "postoperative")]


def test_operation_between_scans_of_one_day_survives_a_manifest(make_tree, tmp_path):
    cohort = read_cohort(write_download(make_tree, "000-1 000-2", "000-1=Pre-Op 000-2=Post-Op"))
    write_manifest(cohort, tmp_path / "manifest.csv")
    assert get_operations(read_cohort(tmp_path / "manifest.csv")) == [(0, "between")]


def test_recorded_operation_is_not_repeated(make_tree):
    texts = {"treatments.csv": "patient,kind,day\nPatient-001,surgery,19\n"}
    root = write_download(make_tree, "000 003", "000=Pre-Op 003=Post-Op", texts)
    assert get_operations(read_cohort(root)) == [(19, None)]


@pytest.mark.parametrize(
    ("ratings", "reason"),
    [(None, "no-ratings-table"), ("", "no-ratings"), ("003=Pots-Op", "bad-rating")],
)
def test_unknown_operations_are_reported(make_tree, ratings, reason):
    cohort = read_cohort(write_download(make_tree, "000 003", ratings))
    assert (get_operations(cohort), [p.reason for p in cohort.problems]) == ([], [reason])


def test_table_without_ratings_is_refused(make_tree):
    root = write_download(
        make_tree, "000", None, {TABLE_NAME: "Patient,Date\nPatient-001,week-0\n"}
    )
    with pytest.raises(InputError, match="one Rating column"):
        read_cohort(root)


def test_real_masks_have_29_triplets_without_surgery(real_data):
    counts = count_triplets(read_cohort(real_data / "lumiere/masks"))
    assert (counts["candidates"], counts["no_new_treatment"]) == (45, 29)
