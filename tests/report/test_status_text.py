"""Tests of the status text, alerts and quality checks, without rendering a page."""

from dataclasses import replace

import pytest
from phantoms import make_lesion_labels, write_session

from twin import Twin
from twin.cli.formatters.patient import print_review
from twin.core.registration import Registration
from twin.report.status_text import format_current_status
from twin.review.alerts import collect_alerts
from twin.review.quality_checks import run_quality_checks


@pytest.fixture
def twin(tmp_path):
    return Twin.open("p", tmp_path / "twins")


@pytest.fixture
def ingest_mask(twin, tmp_path):
    def ingest_labels(name, labels, **options):
        twin.ingest(write_session(tmp_path / name, labels, **options), model="persistence")

    return ingest_labels


def get_alert_messages(twin):
    return [alert.message for alert in collect_alerts(twin.review())]


def capture_show_output(twin, capsys):
    print_review(twin.review())
    return capsys.readouterr().out


def test_unevaluable_visit_keeps_earlier_progression(twin, ingest_mask):
    ingest_mask("day-0", make_lesion_labels(10))
    ingest_mask("day-90", make_lesion_labels(20))
    assert "after progression" not in format_current_status(twin.review())
    ingest_mask("day-120", make_lesion_labels(20).clip(0, 1), scheme="1=flair")
    status = format_current_status(twin.review())
    assert "not evaluable" in status
    assert status.endswith("after progression at day 90.")
    assert get_alert_messages(twin) == ["progression at day 90"]


def test_same_day_visit_has_distinct_label_and_keeps_alerts(twin, ingest_mask):
    ingest_mask("day-0", make_lesion_labels(10))
    ingest_mask("day-90", make_lesion_labels(28))
    ingest_mask("again", make_lesion_labels(30), day=90)
    assert get_alert_messages(twin)[:2] == [
        "progression at day 90 (scan 2)",
        "enhancing volume above the 80% interval from day 0",
    ]


@pytest.mark.parametrize(("radius", "expected_alert_count"), [(0, 0), (34, 2)])
def test_only_growth_raises_interval_alert_after_surgery(
    twin, ingest_mask, radius, expected_alert_count
):
    ingest_mask("day-0", make_lesion_labels(16))  # no cavity, so the operation follows this scan
    twin.treat("surgery", day=0)
    ingest_mask("day-90", make_lesion_labels(radius, cavity_mm=8))
    assert (
        sum("80% interval" in output for output in get_alert_messages(twin)) == expected_alert_count
    )


def test_corrected_mask_outdates_forecast_without_alert(twin, ingest_mask, capsys):
    ingest_mask("day-0", make_lesion_labels(6))
    twin.forecast(90)
    assert "outdated" not in capture_show_output(twin, capsys)
    ingest_mask("day-0", make_lesion_labels(26))
    ingest_mask("day-90", make_lesion_labels(27))
    assert "outdated, as its visit has changed" in capture_show_output(twin, capsys)
    assert get_alert_messages(twin) == []


def test_changed_treatment_plan_outdates_forecast(twin, ingest_mask, capsys):
    ingest_mask("day-0", make_lesion_labels(10))
    twin.treat("chemotherapy", day=30)
    twin.forecast(90)
    twin.treat("steroids", day=91)
    assert "outdated" not in capture_show_output(twin, capsys)
    twin.treat("chemotherapy", day=30, remove=True)
    assert "outdated, as the treatments ahead have changed" in capture_show_output(twin, capsys)


def test_cancelled_surgery_raises_no_alert(twin, ingest_mask):
    ingest_mask("day-0", make_lesion_labels(30))
    twin.treat("surgery", day=10)
    twin.forecast(90)
    twin.treat("surgery", day=10, remove=True)
    ingest_mask("day-90", make_lesion_labels(32))
    assert twin.summary().forecasts[0].intervals_ml["enhancing"]["q90"] < 137  # a 32 mm sphere
    assert get_alert_messages(twin) == []


def test_unrecorded_surgery_is_reported_by_quality_checks(twin, ingest_mask, capsys):
    ingest_mask("day-0", make_lesion_labels(10))
    ingest_mask("day-200", make_lesion_labels(28, cavity_mm=14))
    output = capture_show_output(twin, capsys)
    assert "A new cavity at day 200 is treated as an unrecorded operation" in output
    assert "The mask was supplied without MRI, so it was not registered: every visit." in output
    twin.treat("surgery", day=190)
    assert not any("cavity" in check for check in run_quality_checks(twin.review()))


def test_doubtful_registration_outranks_below_forecast_alert(twin, ingest_mask):
    ingest_mask("day-0", make_lesion_labels(26))
    ingest_mask("day-90", make_lesion_labels(0))
    review = twin.review()
    first, last = review.summary.visits
    doubtful_visit = last.model_copy(
        update={"registration": Registration(status="moved", doubtful=True)}
    )
    review = replace(
        review, summary=review.summary.model_copy(update={"visits": (first, doubtful_visit)})
    )
    most_severe, *others = (alert.message for alert in collect_alerts(review))
    assert most_severe == "doubtful registration at day 90"
    assert "below" in others[0]
    assert next(run_quality_checks(review)).endswith("spatial changes may be artefacts: day 90.")


def test_show_reports_twin_without_visits(twin, capsys):
    twin.treat("surgery", day=0)
    assert capture_show_output(twin, capsys).startswith("p has no visit yet.\nTreatments")


def test_show_does_not_round_small_volume_to_zero(twin, ingest_mask, capsys):
    labels = make_lesion_labels(0)
    labels[20, 20, 20] = 3
    ingest_mask("day-0", labels)
    assert " 0.06 " in capture_show_output(twin, capsys)


def test_list_and_show_format_small_volume_identically(twin, ingest_mask, invoke):
    ingest_mask("day-0", make_lesion_labels(3))  # 0.064 mL enhances
    for command in (["list"], ["show", "p"]):
        assert " 0.06 " in invoke(*command, "--store", twin.path.parent)
