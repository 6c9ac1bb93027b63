import numpy as np
import pytest
from scipy.integrate import trapezoid

from twin.core import Grid, Observation, Proposal, Scan, Segmentation, State, Tissue
from twin.core.labels import ALL_TISSUES
from twin.core.treatment import Treatment
from twin.core.volume_distribution import QUANTILE_LEVELS
from twin.core.volume_series import Measurement, VolumeSeries
from twin.forecasters.uncertainty.calibration import Calibration
from twin.forecasters.uncertainty.probability_maps import compute_forecast_maps

GRID = Grid((91, 90, 90), np.eye(4))
OFFSETS = np.moveaxis(np.indices(GRID.shape), 0, -1) - 45


def make_sphere_mask(radius_mm, centre=(0, 0, 0)):
    return np.square(OFFSETS - centre).sum(axis=-1) < radius_mm**2


BRAIN = make_sphere_mask(44)
CAVITY = make_sphere_mask(8, (0, 20, 0))
NESTED_LABELS = np.select(
    [CAVITY, make_sphere_mask(5), make_sphere_mask(10), make_sphere_mask(16)], [4, 1, 3, 2]
).astype(np.uint8)
EMPTY_LABELS = np.zeros_like(NESTED_LABELS)


def compute_maps(
    labels, days=90, known=ALL_TISSUES, *, proposed_growth=None, treatments=(), focus_mm=None
):
    segmentation = Segmentation.measure(labels, GRID, frozenset(known))
    latest = Observation(Scan(GRID, {"t1c": BRAIN.astype(np.float32)}), segmentation)
    state = State(latest, latest.proxy, 0, focus_mm=focus_mm)
    proxy = state.proxy if proposed_growth is None else np.maximum(state.proxy, proposed_growth)
    calibration = Calibration.load_or_default()
    visits = tuple(Measurement(day, segmentation.volumes_ml) for day in (-90, 0))
    distribution = calibration.predict_distribution(VolumeSeries(visits, treatments))
    proposal = Proposal(GRID, days, proxy)
    return compute_forecast_maps(
        latest, state, proposal, distribution, calibration.whole.model
    ), distribution


def compute_mean_ml(distribution, region, days):
    """Return the mean volume, as the integral of the quantile function."""
    levels = np.linspace(0, 1, 1001)
    return trapezoid(
        np.interp(levels, QUANTILE_LEVELS, distribution.compute_quantiles_ml(region, days)), levels
    )


CASES = {
    "1 day": (NESTED_LABELS, 1, {}),
    "90 days": (NESTED_LABELS, 90, {}),
    "365 days": (NESTED_LABELS, 365, {}),
    "proposed growth": (NESTED_LABELS, 90, {"proposed_growth": make_sphere_mask(12, (18, 0, 0))}),
    "resected": (NESTED_LABELS, 90, {"treatments": (Treatment("surgery", 30),)}),
    "cavity alone": (CAVITY * np.uint8(4), 90, {}),
    "previous tumour only": (EMPTY_LABELS, 90, {"focus_mm": (45, 45, 45)}),
    "no previous tumour": (EMPTY_LABELS, 90, {}),
}


@pytest.mark.parametrize(("labels", "days", "options"), CASES.values(), ids=CASES)
def test_maps_are_consistent_with_intervals_and_each_other(labels, days, options):
    maps, distribution = compute_maps(labels, days, **options)
    total_ml, interval_ml = (
        maps.probability.sum() / 1000,
        distribution.compute_interval_ml("whole", days),
    )
    assert total_ml == pytest.approx(compute_mean_ml(distribution, "whole", days), rel=0.04)
    assert interval_ml["q10"] <= total_ml <= interval_ml["q90"]
    assert np.count_nonzero(maps.probability > 0.9) / 1000 <= interval_ml["q50"]
    assert np.count_nonzero(maps.probability > 0.01) / 1000 >= interval_ml["q25"]
    # Tumour has a proxy from 0.4 to 1, and enhancing tumour adds 0.6 to the minimum.
    assert np.all(0.4 * maps.probability - 1e-3 <= maps.expected)
    assert np.all((maps.expected <= maps.probability + 1e-3) & (maps.probability <= 1))
    min_proxy_ml = 0.4 * total_ml + 0.6 * compute_mean_ml(distribution, "enhancing", days)
    assert 0.95 * min_proxy_ml <= maps.expected.sum() / 1000 <= 1.1 * min_proxy_ml
    assert not maps.probability[~BRAIN | (labels == 4)].any()


def test_enhancing_only_expected_proxy_sums_to_mean_volume():
    maps, distribution = compute_maps(make_sphere_mask(10) * np.uint8(3), known={Tissue.ENHANCING})
    assert distribution.compute_interval_ml("whole", 90) is None
    assert maps.expected.sum() / 1000 == pytest.approx(
        compute_mean_ml(distribution, "enhancing", 90), rel=0.02
    )
    assert np.all(maps.probability >= maps.expected)


def test_probability_shifts_towards_proposed_growth():
    right, left = make_sphere_mask(6, (20, 0, 0)), make_sphere_mask(6, (-20, 0, 0))
    baseline = compute_maps(NESTED_LABELS)[0].probability
    biased = compute_maps(NESTED_LABELS, proposed_growth=make_sphere_mask(12, (18, 0, 0)))[
        0
    ].probability
    assert baseline[right].mean() == pytest.approx(baseline[left].mean(), abs=0.02)
    assert biased[right].mean() > baseline[right].mean() + 0.05 > biased[left].mean() + 0.05


def test_recurrence_probability_is_concentrated_at_cavity_wall():
    probability = compute_maps(CAVITY * np.uint8(4))[0].probability
    wall = make_sphere_mask(10, (0, 20, 0)) & ~CAVITY
    assert probability[wall].mean() > 3 * probability[make_sphere_mask(10, (0, -20, 0))].mean()
