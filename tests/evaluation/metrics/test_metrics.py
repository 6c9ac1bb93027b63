import numpy as np
import pytest
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance
from scipy import stats
from scipy.ndimage import gaussian_filter

from twin.evaluation.metrics.forecast import classify_trajectory, score_proxy
from twin.evaluation.metrics.segmentation import (
    compute_fluctuation,
    compute_temporal_variance,
    score_region,
)
from twin.evaluation.statistics import (
    classify_difference,
    compute_bootstrap_interval,
    run_paired_tests,
)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(5))
def test_dice_and_hd95_match_monai(seed):
    noise = np.random.default_rng(seed).standard_normal((2, 30, 34, 26))
    first, second = (gaussian_filter(field, 3) > 0.02 for field in (noise[0], noise.mean(axis=0)))
    tensors = [torch.from_numpy(mask)[None, None] for mask in (first, second)]
    scores = score_region(first, second)
    assert scores.dice == pytest.approx(compute_dice(*tensors).item())
    oracle = compute_hausdorff_distance(*tensors, include_background=True, percentile=95)
    assert scores.hd95_mm == pytest.approx(oracle.item(), abs=1e-4)


def test_lesion_counts_merge_nearby_and_ignore_small_components():
    true, predicted = np.zeros((2, 60, 20, 20), bool)
    true[2:8, :5, :5] = true[10:12, :5, :5] = True  # two parts of one lesion
    true[30:35, :5, :5] = True  # missed
    true[50, 0, 0] = True  # too small to count
    predicted[2:5, :5, :5] = predicted[40:45, 12:17, 12:17] = True
    scores = score_region(predicted, true)
    assert (scores.lesions, scores.lesions_found, scores.false_lesions) == (2, 1, 1)
    assert scores.volumetric_similarity == pytest.approx(1 - 126 / 526)


def test_hd95_is_none_for_empty_mask():
    empty = np.zeros((9, 9, 9), bool)
    assert (score_region(empty, ~empty).dice, score_region(empty, ~empty).hd95_mm) == (
        0,
        None,
    )
    assert score_region(empty, empty).dice == 1


def test_temporal_metrics_floor_true_volume():
    assert compute_temporal_variance([11, 0.1], [10, 0]) == pytest.approx(5)
    assert compute_fluctuation([11, 0.1], [10, 0]) == pytest.approx(180)
    assert compute_temporal_variance([11], [10]) is None


def test_proxy_scores_match_manual_calculation():
    forecast, target = np.array([0.6, 0.3, 0.0, 0.3]), np.array([0.6, 0.6, 0.2, 0.0])
    assert vars(score_proxy(forecast, target)) == pytest.approx(
        {
            "rmse": np.sqrt(0.22 / 128**3),
            "brier": 2 / 128**3,
            "dice_02": 2 / 3,
            "dice_05": 2 / 3,
            "fp_02": 1,
            "fn_02": 1,
            "both_empty_02": 0,
            "both_empty_05": 0,
        }
    )
    probabilistic_scores = score_proxy(forecast, target, np.array([1, 0.5, 0.5, 0.1]))
    assert probabilistic_scores.brier == pytest.approx(0.51 / 128**3)


@pytest.mark.parametrize(
    ("changes", "category"),
    [
        ((0.3, 0.1), "increase-like"),
        ((-0.3, -0.2), "decrease-like"),
        ((0.05, -0.09), "stable-like"),
        ((0.3, -0.2), "non-monotonic"),
        ((0.3, -0.05), "mixed or mild"),
    ],
)
def test_classify_trajectory_returns_expected_category(changes, category):
    assert classify_trajectory(*changes) == category


def test_percentile_bootstrap_matches_scipy():
    values = np.random.default_rng(0).exponential(size=40)
    oracle = stats.bootstrap((values,), np.mean, method="percentile", rng=1).confidence_interval
    interval = compute_bootstrap_interval(values, np.arange(40), seed=0, widen=False)
    assert interval == pytest.approx(tuple(oracle), abs=0.02)


def test_cluster_bootstrap_controls_false_positive_rate():
    rng = np.random.default_rng(0)
    people = np.repeat(np.arange(8), 6)
    false_positive_count = 0
    for _ in range(300):
        differences = rng.standard_normal(8)[people] + 0.3 * rng.standard_normal(48)
        interval = compute_bootstrap_interval(differences, people, seed=0)
        false_positive_count += (
            classify_difference(differences, interval, lower_is_better=False) != "within noise"
        )
    assert false_positive_count / 300 < 0.08


def test_bootstrap_returns_none_below_six_patients():
    differences = np.ones(50)
    assert (
        classify_difference(
            differences, compute_bootstrap_interval(differences, np.arange(50) % 5, seed=0), False
        )
        == "too few to tell"
    )
    assert compute_bootstrap_interval(1.0 * (np.arange(120) < 5), np.arange(120), seed=0) is None
    interval = compute_bootstrap_interval(differences, np.arange(50) % 6, seed=0)
    assert (
        classify_difference(differences, interval, False),
        classify_difference(differences, interval, True),
    ) == ("better", "worse")


def test_paired_tests_match_student_sleep_data():
    first = np.array([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
    second = np.array([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
    result = run_paired_tests(first, second)
    assert result.t_p == pytest.approx(0.002833, abs=1e-6)
    assert result.effect_size == pytest.approx(4.0621 / np.sqrt(10), abs=1e-4)
    assert result.wilcoxon_p == pytest.approx(2 / 2**9)
    assert run_paired_tests(first, first).t_p is None
