import pytest

from twin.cohort.layouts import read_cohort
from twin.cohort.readers.volume_table import get_volume_series
from twin.cohort.types import count_triplets
from twin.core import InputError

HEADER = "patient,day,enhancing_ml,whole_ml"


@pytest.fixture
def read_volume_table(tmp_path):
    def write_and_read(*lines):
        (tmp_path / "volumes.csv").write_text("\n".join(lines), "utf-8")
        return read_cohort(tmp_path / "volumes.csv", volumes_suffice=True)

    return write_and_read


def get_visit_volumes(cohort):
    (patient,) = cohort.patients
    return [
        (v.day, *v.volumes_ml.values())
        for v in get_volume_series(patient).keep_last_visit_per_day().visits
    ]


@pytest.mark.parametrize(
    "lines",
    [
        (HEADER, "a,0,1.25,20", "a,90,0,"),
        (HEADER, "a,90,0.0,NA", "a,0,1.25 mL,2e1"),
        ("Volumes", "Subject;Day;ET volume (mL);Whole tumour [cm³]", "a;0;1,250;20", "a;90;0;-"),
        (HEADER, "a,0,1.25,20", "a,90,0,", "Total,90,1.25,2500"),
        (HEADER, "a 1,0,1.25,20", "a\N{NO-BREAK SPACE}1\N{ZERO WIDTH SPACE},90,0,"),
        ("patient,date,enhancing_ml,whole_ml", "a,2024-01-01,1.25,20", "a,2024-03-31,0,"),
    ],
)
def test_table_formats_parse_equally_and_missing_volume_is_none(read_volume_table, lines):
    assert get_visit_volumes(read_volume_table(*lines)) == [(0, 1.25, 20), (90, 0, None)]


def test_ratings_imply_surgery_and_last_same_day_row_is_kept(read_volume_table):
    rows = ("a,0,30,90,Pre-Op", "a,7,1,40,Post-Op", "a,90,5,50,SD", "a,90,6,60,PD")
    cohort = read_volume_table(f"{HEADER},rating", *rows)
    assert get_visit_volumes(cohort) == [(7, 1, 40), (90, 6, 60)]
    assert [(t.kind, t.day) for t in cohort.patients[0].treatments] == [("surgery", 7)]


def test_treatment_row_is_read_as_treatment(read_volume_table):
    cohort = read_volume_table(f"{HEADER},treatment", "a,0,1,20,", "a,30,,,surgery", "a,90,2,9,")
    assert get_volume_series(cohort.patients[0]).find_last_surgery_index() == 1


def test_surgery_row_and_postoperative_rating_count_once(read_volume_table):
    rows = ("a,0,9,40,,", "a,30,,,,surgery", "a,32,1,20,Post-Op,", "a,200,1,9,Post-Op,")
    (patient,) = read_volume_table(f"{HEADER},rating,treatment", *rows).patients
    assert [treatment.day for treatment in patient.treatments] == [30, 200]


def test_postoperative_row_follows_same_day_surgery_without_volume_decrease(read_volume_table):
    cohort = read_volume_table(
        f"{HEADER},rating", "a,0,1,20,SD", "a,90,1,20,SD", "a,200,5,40,Post-Op"
    )
    assert get_volume_series(cohort.patients[0]).find_last_surgery_index() == 2
    assert count_triplets(cohort)["no_new_treatment"] == 0


@pytest.mark.parametrize("cells", ["-1,20", "big,20", "inf,20", "30,20"])
def test_invalid_row_is_reported_and_valid_rows_are_kept(read_volume_table, cells):
    cohort = read_volume_table(HEADER, "a,0,1,20", f"a,45,{cells}", "a,90,2,30")
    (failure,) = cohort.failures
    assert "line 3: enhancing_ml" in failure.message
    assert get_visit_volumes(cohort) == [(0, 1, 20), (90, 2, 30)]


def test_volumes_in_cubic_millimetres_raise(read_volume_table):
    with pytest.raises(InputError, match=r"line 3.*divided by 1000"):
        read_volume_table(HEADER, "a,0,120,900", "a,90,1500,24000")


def test_volume_table_raises_when_images_are_required(read_volume_table, tmp_path):
    read_volume_table(HEADER, "a,0,1,20")
    with pytest.raises(InputError, match="volume table without images"):
        read_cohort(tmp_path / "volumes.csv")
