import pandas as pd

from twin.cohort.workers import Workers
from twin.evaluation.observers import evaluate_observers


def test_observer_comparison_is_paired_by_patient(tmp_path, make_cohort):
    patients = {f"p{n}": {0: 10 + 2 * n, 90: 18 + n} for n in range(3)}
    cohort = make_cohort(patients, sequences=("t1c",), scheme="brats2023")
    summary = evaluate_observers(
        cohort, tmp_path / "out", observers=["threshold", "high-threshold"], workers=Workers(1)
    )
    regions = {(r.observer, r.region): r for r in summary.regions}
    assert ("threshold", "cavity") not in regions
    exact, undersegmented = (
        regions["threshold", "enhancing"],
        regions["high-threshold", "enhancing"],
    )
    assert exact.dice > 0.9 > undersegmented.dice > regions["high-threshold", "whole"].dice
    assert exact.temporal_variance < undersegmented.temporal_variance
    assert (exact.lesions, exact.lesions_found, exact.false_lesions) == (6, 6, 0)
    comparison = next(
        c for c in summary.comparisons if (c.region, c.metric) == ("enhancing", "dice")
    )
    assert comparison.pairs == 3
    assert comparison.t_p < 0.05 < comparison.effect_size
    assert len(pd.read_csv(tmp_path / "out/observers.csv")) == 6 * 2 * 3
