"""Aggregation of a replay's rows into per-method means and paired comparisons."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from twin.evaluation.jobs.selection import PatientRow, tabulate_rows
from twin.evaluation.methods import ALL_METHODS
from twin.evaluation.metrics.forecast import (
    FORECAST_METRICS,
    LOWER_IS_BETTER,
    TRAJECTORY_CATEGORIES,
)
from twin.evaluation.protocol import EvaluationProtocol
from twin.evaluation.rows import ForecastRow
from twin.evaluation.statistics import (
    MIN_BOOTSTRAP_CLUSTERS,
    classify_difference,
    compute_bootstrap_interval,
)
from twin.report.formatting import METRIC_TITLES
from twin.report.replay_summary import (
    MethodComparison,
    MethodGains,
    MethodSummary,
    MetricValues,
    TripletCounts,
    TripletSummary,
)

TRIPLET_KEY_COLUMNS = ["person", "patient", "day"]
COMPARED_METRICS = ("dice_02", "dice_05", "rmse", "brier")
# Each method against persistence, the OASA paper's other contrasts, and the probabilistic pair.
METHOD_CONTRASTS = (
    *((method, "persistence") for method in ALL_METHODS if method != "persistence"),
    ("oasa", "direct"),
    ("oasa", "dilation"),
    ("oasa-calibrated", "oasa"),
    ("expected", "blurring"),
)
_VERDICT_TEXT = {"too few to tell": "inconclusive (too few patients)"}


def summarize_triplets(
    forecasts: Sequence[PatientRow[ForecastRow]], protocol: EvaluationProtocol, seed: int
) -> TripletSummary:
    """Average and compare the methods. `protocol` and `seed` set the bootstrap."""
    if not forecasts:
        return TripletSummary(conclusion=["No triplet could be scored. See the exclusion reasons."])
    rows = tabulate_rows(forecasts)
    triplets = rows.drop_duplicates(TRIPLET_KEY_COLUMNS)
    comparisons = _compare_methods(rows, protocol, seed)
    person_count = triplets["person"].nunique()
    methods = {method: _summarize_method(rows[rows["method"] == method]) for method in ALL_METHODS}
    return TripletSummary(
        scored=TripletCounts(
            triplets=len(triplets), patients=triplets["patient"].nunique(), people=person_count
        ),
        conclusion=_format_conclusions(comparisons, person_count),
        methods=methods,
        gains={
            method: _compute_gains(methods[method], methods["persistence"])
            for method in ("blurring", "expected")
        },
        comparisons=comparisons,
        tiers=_count_values(rows["tier"]),
        trajectories=dict.fromkeys(TRAJECTORY_CATEGORIES, 0)
        | _count_values(triplets["trajectory"]),
        labelled_by=_count_values(triplets["observer"]),
    )


def _compute_gains(method: MetricValues, baseline: MetricValues) -> MethodGains:
    return MethodGains(
        rmse=1 - method.rmse / baseline.rmse if baseline.rmse else None,
        brier=1 - method.brier / baseline.brier if baseline.brier else None,
    )


def _count_values(column: pd.Series) -> dict[str, int]:
    return {name: int(count) for name, count in column.value_counts().sort_index().items()}


def _summarize_method(rows: pd.DataFrame) -> MethodSummary:
    by_seed = rows.groupby("seed")
    means = by_seed[list(FORECAST_METRICS)].mean()
    return MethodSummary(
        **means.mean(),
        seed_sd=MetricValues(**means.std(ddof=0)) if len(means) > 1 else None,
        **by_seed[["both_empty_02", "both_empty_05"]].sum().mean(),
    )


def _compare_methods(
    rows: pd.DataFrame, protocol: EvaluationProtocol, seed: int
) -> list[MethodComparison]:
    """Compare the methods, averaging seeds per triplet so that they do not inflate the sample."""
    table = rows.pivot_table(list(COMPARED_METRICS), TRIPLET_KEY_COLUMNS, "method")
    by_patient = protocol.resample == "patient"
    clusters = (
        table.index.get_level_values("person").to_numpy() if by_patient else np.arange(len(table))
    )
    comparisons = []
    for method, baseline in METHOD_CONTRASTS:
        for metric in COMPARED_METRICS:
            differences = (table[metric, method] - table[metric, baseline]).to_numpy()
            interval = compute_bootstrap_interval(
                differences, clusters, seed=seed, widen=by_patient
            )
            comparisons.append(
                MethodComparison(
                    method=method,
                    against=baseline,
                    metric=metric,
                    difference=float(differences.mean()),
                    interval=interval,
                    verdict=classify_difference(differences, interval, metric in LOWER_IS_BETTER),
                )
            )
    return comparisons


def _format_conclusions(comparisons: list[MethodComparison], person_count: int) -> list[str]:
    """Return one sentence per method that states how it compares with persistence."""
    if person_count < MIN_BOOTSTRAP_CLUSTERS and all(
        comparison.interval is None for comparison in comparisons
    ):
        subject = "One patient is" if person_count == 1 else f"{person_count} patients are"
        return [f"{subject} too few to tell whether any method differs from persistence."]
    sentences = []
    for method, baseline in METHOD_CONTRASTS:
        if baseline != "persistence":
            continue
        metrics_by_verdict: dict[str, list[str]] = {}
        for comparison in comparisons:
            if (comparison.method, comparison.against) == (method, baseline):
                metrics_by_verdict.setdefault(comparison.verdict, []).append(
                    METRIC_TITLES[comparison.metric]
                )
        parts = [
            f"{_VERDICT_TEXT.get(verdict, verdict)} in {_join_with_and(metrics)}"
            for verdict, metrics in metrics_by_verdict.items()
        ]
        sentences.append(f"Against persistence, {method} is {'; '.join(parts)}.")
    return sentences


def _join_with_and(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
