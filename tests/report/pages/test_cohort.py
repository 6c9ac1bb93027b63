import shutil

import pytest
from browser import INJECTION_TEXT, open_page, read_table_rows
from phantoms import make_lesion_labels, write_session

from twin import Twin
from twin.cohort.reporting import report_cohort
from twin.cohort.workers import Workers

SPECIAL_PATIENT_ID = f"{INJECTION_TEXT} #1 100%"
PATIENTS = {
    "a-stable": {0: 12, 90: 12},
    "b-gone": {0: 26, 90: 0},
    SPECIAL_PATIENT_ID: {0: 10, 90: 28},
}


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    for index, (patient, visits) in enumerate(PATIENTS.items()):
        for day, radius in visits.items():
            session = write_session(
                directory / str(index) / f"day-{day}", make_lesion_labels(radius)
            )
            Twin.open(patient, directory / "twins").ingest(session, model="persistence")
    Twin.open("c-planned", directory / "twins").treat("surgery", day=0)
    report_cohort(directory / "cohort.html", directory / "twins", workers=Workers(1))
    return directory


def test_page_sorts_by_severity_and_links_to_patient_pages(browser, report_directory):
    with open_page(browser, report_directory / "cohort.html") as page:
        rows = read_table_rows(page, "table")
        assert [row[0] for row in rows] == [SPECIAL_PATIENT_ID, "b-gone", "a-stable", "c-planned"]
        assert rows[0][1].startswith("progression at day 90; enhancing volume above")
        assert "below the 80% interval" in rows[1][1]
        assert rows[2][1] == ""

        for expected_order in (
            [SPECIAL_PATIENT_ID, "a-stable", "b-gone"],
            ["b-gone", "a-stable", SPECIAL_PATIENT_ID],
        ):
            page.get_by_role("button", name="Whole, mL").press("Enter")
            assert [row[0] for row in read_table_rows(page, "table")] == [
                *expected_order,
                "c-planned",
            ]
        page.get_by_role("link", name=SPECIAL_PATIENT_ID).click()
        assert page.inner_text("h1") == SPECIAL_PATIENT_ID


def test_second_run_rewrites_changed_pages_and_deletes_removed_patients(
    report_directory, invoke, tmp_path
):
    def get_page_mtimes():
        return {
            path.stem: path.stat().st_mtime_ns for path in (tmp_path / "cohort_patients").iterdir()
        }

    store = shutil.copytree(report_directory, tmp_path, dirs_exist_ok=True) / "twins"
    before = get_page_mtimes()
    Twin.open("a-stable", store).treat("steroids", day=100)
    Twin.open("b-gone", store).remove()
    (store / "c-planned.zarr/zarr.json").write_text("{")
    arguments = "report", "--out", tmp_path / "cohort.html", "--store", store, "--workers", 1
    assert str(store / "c-planned.zarr") in invoke(*arguments, status=1)
    page = (tmp_path / "cohort.html").read_text("utf-8")
    assert "could not be made" in page
    assert not any(text in page for text in (str(tmp_path), "b-gone"))
    after = get_page_mtimes()
    assert after.keys() == {"a-stable", SPECIAL_PATIENT_ID}
    assert after[SPECIAL_PATIENT_ID] == before[SPECIAL_PATIENT_ID]
    assert after["a-stable"] != before["a-stable"]
