import pytest

from twin.cohort.readers.cell_parsers import CellError, DateParser, parse_day_cell
from twin.core.tables import TableRow


def make_row(text):
    return TableRow({"cell": text}, "table.csv, line 2")


def parse_dates(*texts):
    rows = [make_row(text) for text in texts]
    date_parser = DateParser(rows, "cell")
    return [str(date_parser(row, "cell")) for row in rows]


@pytest.mark.parametrize(
    ("texts", "expected_day"),
    [
        (["90", "+90", "90.0", "90,00", "090", "90 days", "9.00E+01"], 90),
        (["-14", "\u221214"], -14),
        (["1234", "1\u00a0234", "1'234", "1,234.00", "1.234,0", "1.234E+03"], 1234),
        (["", "NA", "n/a", "#N/A"], None),
    ],
)
def test_day_formats_parse_to_same_value(texts, expected_day):
    assert {parse_day_cell(make_row(text), "cell") for text in texts} == {expected_day}


@pytest.mark.parametrize(
    "text", ["1.234", "1,000", "90.5", "0.500", "1234.567", "1.23E+03", "45352", "2024-03-01"]
)
def test_ambiguous_or_invalid_day_raises(text):
    with pytest.raises(CellError, match="line 2"):
        parse_day_cell(make_row(text), "cell")


def test_date_formats_parse_to_same_value():
    texts = ["2024-03-01", "2024-03-01T09:30:00Z", "2024/3/1", "20240301", "01.03.2024", "45352"]
    texts += ["1-Mar-24", "March 1st, 2024", "1 Mar 2024 09:30"]
    assert set(parse_dates(*texts)) == {"2024-03-01"}


def test_unambiguous_date_determines_day_month_order():
    assert parse_dates("01/02/2024", "25/03/2024")[0] == "2024-02-01"
    assert parse_dates("1/2/24", "3/25/24")[0] == "2024-01-02"


@pytest.mark.parametrize("others", [[], ["2024-03-25"], ["25/03/2024", "03/25/2024"]])
def test_date_without_consistent_order_raises_as_ambiguous(others):
    with pytest.raises(CellError, match="2024-02-01 or 2024-01-02"):
        parse_dates("01/02/2024", *others)


@pytest.mark.parametrize("text", ["2024-02-30", "2024111", "90", "March"])
def test_invalid_date_raises(text):
    with pytest.raises(CellError, match="not a date"):
        parse_dates(text)
