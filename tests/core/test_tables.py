import datetime
import tracemalloc
import zipfile

import openpyxl
import pytest
from openpyxl.worksheet.cell_range import CellRange

from twin.core.errors import InputError
from twin.core.tables import read_table, write_table

COLUMNS = {"patient": ("case",), "end_day": ()}


@pytest.mark.parametrize("columns", [None, COLUMNS])
@pytest.mark.parametrize(
    "text",
    [
        "patient,end_day\n007,9\n",
        "\ufeff Patient ;END DAY\r\n007 ;9\r\n;\r\n",
        "patient\tend-day\r007\t9",
        'Our cohort\n\n"patient", "end_day",,\n="007", 9,,\n',
        "sep=;\npatient;end_day\n'007;9\n",
    ],
)
def test_read_table_accepts_spreadsheet_dialects(tmp_path, text, columns):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_table(tmp_path / "t.csv", columns) == [{"patient": "007", "end_day": "9"}]


def test_canonical_column_takes_precedence_over_alias(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("case\na\n")
    assert read_table(path, COLUMNS) == [{"patient": "a", "end_day": ""}]
    path.write_text("case,patient\na,b\n")
    assert read_table(path, COLUMNS)[0]["patient"] == "b"


def test_read_table_skips_cover_sheet_and_fills_merged_cells(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read", "me", "before", "use"])
    sheet = workbook.create_sheet()
    for row in [["Title"], ["Patient", "Date"], ["a", datetime.date(2024, 3, 1)], [None, 5]]:
        sheet.append(row)
    sheet.merge_cells("A3:A4")
    workbook.save(tmp_path / "t.xlsx")
    rows = read_table(tmp_path / "t.xlsx", COLUMNS)
    assert [(row["patient"], row["date"]) for row in rows] == [("a", "2024-03-01"), ("a", "5")]
    assert rows[1].location.endswith("t.xlsx, sheet 'Sheet1', line 4")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", "a,b\nMüller,1".encode("cp1252"), "Save it as CSV UTF-8"),
        ("t.csv", b"a,A\n1,2", "two columns named 'a'"),
        ("t.csv", b"a,b\n1,2\n1,2,3", "line 3 has more cells"),
        ("t.csv", b'a,b\n1,"2\n3,4\n', "line 2 has an unterminated quote"),
        ("t.xlsx", b"a,b\n1,2", "not an xlsx workbook"),
    ],
)
def test_malformed_table_raises(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / name)


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.xlsx"])
def test_written_text_round_trips(tmp_path, name):
    texts = ["=1+1", '="x"', "'=1", "'tis", "-", "007", "'007", "MAR1", "a;b,c\td", '"q"', "é\nx"]
    write_table(tmp_path / name, ["text", "n"], [[text, -1] for text in texts])
    assert read_table(tmp_path / name) == [{"text": text, "n": "-1"} for text in texts]


def test_csv_is_utf8_without_byte_order_mark(tmp_path):
    write_table(tmp_path / "t.csv", ["patient"], [["Zoë"]])
    assert (tmp_path / "t.csv").read_bytes() == b"patient\r\nZo\xc3\xab\r\n"


@pytest.mark.parametrize(
    "text", ["1001", "0", "-14", "101-001", "12-345-678", "Martin", "may", "marker1", "1e", "p01"]
)
def test_text_that_spreadsheets_preserve_is_not_escaped(tmp_path, text):
    write_table(tmp_path / "t.csv", ["patient"], [[text]])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == text


@pytest.mark.parametrize(
    "text",
    ["007", "123456789012", "1.10", "1E5", "3-4", "2024-03-01", "SEPT2", "1:30", "5%", "+1", "'12"],
)
def test_text_that_spreadsheets_change_is_escaped(tmp_path, text):
    write_table(tmp_path / "t.csv", ["patient"], [[text]])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == f"'{text}"
    assert read_table(tmp_path / "t.csv") == [{"patient": text}]


def test_redundant_escape_is_removed(tmp_path):
    (tmp_path / "t.csv").write_text("patient\n'1001\n'101-001\n")
    assert [row["patient"] for row in read_table(tmp_path / "t.csv")] == ["1001", "101-001"]


def test_far_formatted_cell_and_merged_range_allocate_little_memory(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["patient", "end_day"], ["a", 9]):
        workbook.active.append(row)
    workbook.active["XFD1048576"].number_format = "0.00"
    workbook.active.merged_cells.ranges.add(CellRange("D5:XFC1048575"))
    workbook.save(tmp_path / "t.xlsx")
    tracemalloc.start()
    rows = read_table(tmp_path / "t.xlsx", COLUMNS)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == [{"patient": "a", "end_day": "9"}]
    assert peak_bytes < 10 * 2**20


def test_table_beyond_size_limits_raises(tmp_path):
    with zipfile.ZipFile(tmp_path / "large.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(33 * 2**20))
    workbook = openpyxl.Workbook()
    for line_number in range(1, 200):
        workbook.active.cell(line_number, 16384, "x")
    workbook.save(tmp_path / "wide.xlsx")
    (tmp_path / "wide.csv").write_text("patient" + "," * 3000 + "\na" * 1000)
    for name in ("large.xlsx", "wide.xlsx", "wide.csv"):
        with pytest.raises(InputError, match="limit of 32 MiB uncompressed and 2,000,000 cells"):
            read_table(tmp_path / name, COLUMNS)


def test_formula_without_saved_result_is_not_read_as_empty(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["patient", "end_day"], ["a", 9], ["b", "=B2+90"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    assert [row["end_day"] for row in read_table(tmp_path / "t.xlsx", COLUMNS)] == ["9", "=B2+90"]
