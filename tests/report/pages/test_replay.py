from browser import INJECTION_TEXT, open_page

from twin.cohort.workers import Workers
from twin.evaluation.replay import replay


def test_page_loads_offline_and_escapes_patient_ids(browser, tmp_path, make_cohort):
    cohort = make_cohort({INJECTION_TEXT: {0: 10, 60: 14, 150: 20}, "<b>short": {0: 10}})
    summary = replay(cohort, tmp_path / "out", models=["scaled-dilation"], workers=Workers(1))
    with open_page(browser, tmp_path / "out/report.html") as page:
        page.get_by_text("Each exclusion").click()
        text = page.inner_text("main")
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 5
    assert all(widths)
    for expected_text in (
        INJECTION_TEXT,
        "<b>short",
        "too few to tell",
        f"{summary.methods['oasa'].rmse:.4f}",
    ):
        assert expected_text in text
    assert (tmp_path / "out/metrics.csv").read_text().splitlines()[1].startswith("'=")
