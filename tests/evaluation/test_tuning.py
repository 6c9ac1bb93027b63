import pandas as pd
import pytest

from twin import Twin
from twin.assimilation.oasa import OasaRule
from twin.cohort.layouts import read_cohort
from twin.cohort.workers import Workers
from twin.evaluation.replay import replay
from twin.evaluation.rows import SweepScores
from twin.evaluation.tuning import (
    CANDIDATE_BETAS,
    CANDIDATE_RADII_MM,
    CANDIDATE_THRESHOLDS,
    select_rule,
    tune,
)


def make_sweep_scores(burden, innovation, compute_dice_for_beta):
    gated = [
        [compute_dice_for_beta(beta) + 0.01 * (t == 0.15) for t in CANDIDATE_THRESHOLDS]
        for beta in CANDIDATE_BETAS
    ]
    dilated = [-abs(radius - 3) for radius in CANDIDATE_RADII_MM]
    return SweepScores(burden, innovation, gated, dilated)


def test_select_rule_recovers_generating_rule():
    rows = [
        make_sweep_scores(0.003, 0.006, lambda beta: beta),
        make_sweep_scores(0.003, None, lambda beta: -abs(beta - 0.25)),
        make_sweep_scores(0.0005, 0.05, lambda beta: -beta),
    ]
    rule, mean_dice_by_method = select_rule(rows)
    assert [rule.select_tier(r.change_burden, r.innovation).beta for r in rows] == [1, 0.25, 0]
    assert (rule.calibration_threshold, rule.dilation_radius_mm) == (0.15, 3)
    assert mean_dice_by_method["oasa, tuned"] == pytest.approx(1 / 3)


def test_select_rule_keeps_paper_tiers_on_ties():
    rule, _ = select_rule([make_sweep_scores(0.02, 0.05, lambda beta: 0.5)])
    assert rule.tiers == OasaRule().tiers


def test_tuned_rule_uses_only_validation_split_and_applies_to_replay_and_forecast(
    tmp_path, make_cohort, calls
):
    make_cohort({"val": {0: 10, 90: 12, 180: 18}, "test": {0: 10, 33: 20, 66: 10}})
    (tmp_path / "cohort/splits.csv").write_text("patient,split\nval,validation\ntest,test\n")
    cohort, options = (
        read_cohort(tmp_path / "cohort"),
        {"models": ["scaled-dilation"], "workers": Workers(1)},
    )
    mean_dice_by_method = tune(cohort, tmp_path / "tuned", **options).validation_mean_dice
    assert calls == [("propose", 90)] * 2
    assert mean_dice_by_method["oasa, tuned"] > mean_dice_by_method["oasa, the paper's rule"]
    tune(cohort, tmp_path / "tuned", **options)
    assert len(calls) == 2

    rule = tmp_path / "tuned/rule.json"
    summary = replay(cohort, tmp_path / "a", rule=rule, **options)
    assert [(e.patient, e.reason) for e in summary.exclusions] == [("val", "training-patient")]
    replay(cohort, tmp_path / "a", rule=rule, include_training=True, **options)
    row = (
        pd.read_csv(tmp_path / "a/metrics.csv").set_index(["patient", "method"]).loc["val", "oasa"]
    )
    assert (row["dice_02"] + row["dice_05"]) / 2 == pytest.approx(
        mean_dice_by_method["oasa, tuned"]
    )

    twin = Twin.open("val", tmp_path / "twins")
    for day in (0, 90):
        twin.ingest(tmp_path / f"cohort/val/day-{day}", model="scaled-dilation", rule=rule)
    assert (
        twin.forecast(90).tier == twin.forecast(90, rule=rule).tier == row["tier"] != "persistence"
    )
