import json

import nibabel
import numpy as np
import pytest
from browser import INJECTION_TEXT, open_page, read_canvas_pixels, read_table_rows
from phantoms import make_lesion_labels, write_session

from twin import Twin
from twin.core.errors import InputError
from twin.report.pages.rendering import read_page_digest

SEQUENCES = ("t1c", "flair")
YELLOW, VERMILLION = (240, 228, 66), (213, 94, 0)
NOTE = "</script><script>alert(2)</script>" + "x" * 200


def ingest_spheres(directory, radii, name="p", **options):
    twin = Twin.open(name, directory / "twins")
    for day, radius in radii.items():
        session = write_session(directory / f"day-{day}", make_lesion_labels(radius), **options)
        twin.ingest(session, model="persistence")
    return twin


def find_pixels(pixels, colour):
    return np.argwhere(np.abs(pixels - colour).sum(axis=-1) < 12)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    twin = ingest_spheres(directory, {0: 10}, INJECTION_TEXT, sequences=SEQUENCES)
    twin.forecast(90)
    ingest_spheres(directory, {100: 28}, INJECTION_TEXT, sequences=SEQUENCES)
    twin.treat("steroids", day=20, end_day=40, note=NOTE)
    twin.report(directory / "page.html")
    return twin, directory / "page.html"


def test_page_shows_twin_data_and_escapes_user_text(browser, report):
    twin, path = report
    first, last = (visit.volumes_ml["enhancing"] for visit in twin.summary().visits)
    with open_page(browser, path) as page:
        assert page.inner_text("h1") == page.title() == INJECTION_TEXT
        assert read_table_rows(page, "#treatments") == [["steroids", "20", "40", NOTE]]
        status = page.inner_text("#status")
        assert f"of which {last:.1f} mL enhances: progression" in status
        assert f"+{last / first - 1:.0%} over the nadir of day 0" in status
        doubling = 100 * np.log(2) / np.log(last / first)
        assert read_table_rows(page, "#volumes")[1][5] == (
            f"{last - first:+.1f} mL in 100 days, doubling in {doubling:.0f} days"
        )
        assert f"{last:.1f} after 100 days, above" in read_table_rows(page, "#verification")[0][3]
        assert read_table_rows(page, ".lesions")[0][:3] == ["E1 enhancing", "followed", "left"]
        assert "enhancing volume above the 80% interval from day 0" in page.inner_text("#alerts")
        assert "Progression gate: pgsmt" in page.inner_text("#provenance")
        assert "not stored" in page.inner_text("main")
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert len(twin.summary().forecasts) == 1


def test_viewer_responds_to_keyboard(browser, report):
    with open_page(browser, report[1]) as page:
        canvas, caption = page.locator("canvas").last, page.locator("figcaption").last
        canvas.focus()
        frames = [read_canvas_pixels(page, canvas)]
        for key, label, expected_caption in (
            ("ArrowDown", "Day 100: T1c", "Supplied labels"),
            ("s", "Day 100: FLAIR", "Supplied labels"),
            ("o", "Day 100: FLAIR", "Since day 0"),
            ("o", "Day 100: FLAIR", "Tumour probability after 90 days"),
            ("o", "Day 100: FLAIR", "Highest gate activation"),
            ("ArrowLeft", "Day 0: FLAIR", "There is no gate"),
        ):
            page.keyboard.press(key)
            frames.append(read_canvas_pixels(page, canvas))
            assert canvas.get_attribute("aria-label").startswith(label)
            assert caption.inner_text().startswith(expected_caption)
            assert (frames[-1] != frames[-2]).any()


def test_wheel_changes_slice_and_lesion_button_selects_its_slice(browser, report):
    twin, path = report
    lesion = twin.review().follow_up.visits[-1].get_region_lesions("enhancing").lesions[0]
    with open_page(browser, path) as page:
        canvas = page.locator("canvas").last
        canvas.click()
        start = int(page.input_value("#slice"))
        page.mouse.wheel(0, -100)
        page.wait_for_function(f"() => document.getElementById('slice').value == {start + 1}")
        page.get_by_role("button", name="E1").first.click()
        assert canvas.get_attribute("aria-label") == f"Day 100: T1c, slice {lesion.slice_index}"


def test_viewer_draws_left_lesion_at_left_marker(browser, tmp_path):
    session = write_session(tmp_path / "day-0", make_lesion_labels(12, centre=(-30, 40, 10)))
    mask = nibabel.load(session / "mask.nii.gz")
    orientation = nibabel.orientations.axcodes2ornt("LPS")
    nibabel.save(mask.as_reoriented(orientation), session / "mask.nii.gz")
    twin = Twin.open("p", tmp_path / "twins")
    twin.ingest(session, model="persistence")
    twin.report(tmp_path / "page.html")
    with open_page(browser, tmp_path / "page.html") as page:
        canvas = page.locator("canvas")
        pixels = read_canvas_pixels(page, canvas, on_screen=True)
        row, column = find_pixels(pixels, YELLOW).mean(axis=0)
        x = canvas.bounding_box()["x"] + column
        left, right = (page.get_by_text(side, exact=True).bounding_box()["x"] for side in "LR")
        assert abs(x - left) < abs(x - right)
        assert row < len(pixels) / 2  # anterior is up
        assert "No MRI" in canvas.get_attribute("aria-label")


def test_change_overlay_omits_regions_unknown_at_either_visit(browser, tmp_path):
    twin = ingest_spheres(tmp_path, {0: 10})
    labels = (make_lesion_labels(20) == 3).astype(np.uint8)
    twin.ingest(write_session(tmp_path / "day-90", labels, scheme="enhancing"))
    twin.report(tmp_path / "page.html")
    with open_page(browser, tmp_path / "page.html") as page:
        caption = page.locator("figcaption").last
        assert "(unknown: non-enhancing core, FLAIR abnormality, cavity)" in caption.inner_text()
        assert caption.locator(".key").all_inner_texts() == ["enhancing"]
        page.select_option("#overlay", "change")
        pixels = read_canvas_pixels(page, page.locator("canvas").last)
        assert len(find_pixels(pixels, YELLOW))
        assert not len(find_pixels(pixels, VERMILLION))
        assert "no longer tumour" not in caption.inner_text()
        assert read_table_rows(page, "#volumes")[1][2:5] == ["\N{EN DASH}"] * 3
        assert "Some tumour classes are unknown: day 90" in page.inner_text("#checks")


def test_page_renders_empty_undated_visit(browser, tmp_path):
    twin = Twin.open("p", tmp_path / "twins")
    twin.ingest(write_session(tmp_path / "visit", make_lesion_labels(0)), model="persistence")
    twin.report(tmp_path / "page.html")
    with open_page(browser, tmp_path / "page.html") as page:
        assert "which is undated, no tumour is labelled" in page.inner_text("#status")


def test_page_uses_issued_forecast_until_outdated(tmp_path):
    def render_page():
        twin.report(tmp_path / "page.html")
        return (tmp_path / "page.html").read_text("utf-8")

    twin = ingest_spheres(tmp_path, {0: 10})
    twin.forecast(30)
    twin.treat("surgery", day=10)
    assert "assume that the planned surgery is a resection" in render_page()
    twin.forecast(30)
    assert "In 30 days" in render_page()
    mirrored = write_session(tmp_path / "day-0", make_lesion_labels(10)[::-1])
    assert twin.ingest(mirrored).outcome == "corrected"
    assert "In 90 days" in render_page()


def test_page_with_missing_model_omits_paths_and_digest(tmp_path):
    (weights := tmp_path / "private").write_text("one")
    twin = Twin.open("p", tmp_path / "twins")
    twin.ingest(
        write_session(tmp_path / "day-0", make_lesion_labels(10)),
        model=f"scaled-dilation:{weights}",
    )
    weights.unlink()
    twin.report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "There is no forecast" in page
    assert str(tmp_path) not in page
    assert read_page_digest(tmp_path / "page.html") == ""


def test_report_rejects_foreign_file_and_wrong_suffix(tmp_path):
    twin = ingest_spheres(tmp_path, {0: 10})
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(InputError, match="not written by twin"):
        twin.report(tmp_path / "notes.html")
    with pytest.raises(InputError, match=r"must end in \.html or \.htm"):
        twin.report(tmp_path / "twins")
    assert (tmp_path / "notes.html").read_text() == "mine"


def test_show_prints_responses_and_report_prints_status(report, invoke, tmp_path):
    twin, _ = report
    store = ("--store", twin.path.parent)
    document = json.loads(invoke("show", INJECTION_TEXT, *store, "--json"))
    assert [response["category"] for response in document["responses"]] == [
        "baseline",
        "progression",
    ]
    assert document["times_to_progression"][0]["days"] == 100
    assert document["responses"][1]["reason"] in invoke("show", INJECTION_TEXT, *store)
    assert ": progression (" in invoke(
        "report", INJECTION_TEXT, "--out", tmp_path / "page.html", *store
    )
