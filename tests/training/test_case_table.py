import pytest
from phantoms import make_lesion_labels, write_session

from twin.cohort.layouts import read_cohort
from twin.core import InputError
from twin.training.case_table import read_case_table
from twin.training.config import CaseSettings


@pytest.fixture
def read_text(tmp_path, make_cohort):
    patients = make_cohort({"a": {0: 10}, "b": {0: 10}, "c": {0: 10}}).patients

    def read_cases(text):
        (tmp_path / "cases.csv").write_text(text)
        return read_case_table(tmp_path / "cases.csv", patients)

    return read_cases


def test_empty_cells_take_the_defaults(read_text):
    assert read_text("Case;Pre-operative;Convention;Weight\na;Yes;2018;0,5\nb;;;\n") == {
        "a": CaseSettings(pre_operative=True, early_convention=True, weight=0.5),
        "b": CaseSettings(),
    }


def test_pre_operative_does_not_apply_to_later_visit_if_first_has_no_mask(tmp_path):
    for day, has_mask in ((0, False), (90, True)):
        directory = tmp_path / f"cohort/a/day-{day}"
        write_session(directory, make_lesion_labels(10), sequences=("t1c",), mask=has_mask)
    (tmp_path / "cases.csv").write_text("patient,pre_operative,weight\na,yes,2\n")
    patients = read_cohort(tmp_path / "cohort").patients
    assert read_case_table(tmp_path / "cases.csv", patients) == {"a": CaseSettings(weight=2)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patient,weight\na,0\n", "weight '0' must be a number above 0"),
        ("patient,weight\na,heavy\n", "weight 'heavy' must be a number"),
        ("patient,convention\na,2019\n", "convention '2019'"),
        ("patient,weight\nz,1\n", "line 2: patient 'z' is not in the cohort"),
        ("patient,weight\na,1\n,2\n", "line 3: patient '' is not in the cohort"),
        ("patient,weight\na,1\na,2\n", "line 3 contradicts an earlier row of a"),
        ("patient,split\na,train\n", "no value under pre_operative"),
    ],
)
def test_invalid_table_raises_with_cause(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)
