import json

import numpy as np
import pytest

from twin.core import InputError
from twin.core.treatment import Treatment
from twin.core.volume_distribution import FORECAST_REGIONS
from twin.core.volume_series import Measurement, VolumeSeries
from twin.forecasters.uncertainty.calibration import DEFAULT_CALIBRATION_PATH, Calibration


def make_series(whole_ml, *treatments, cavity_ml=None):
    """Build a series from {day: whole tumour volume}. A quarter of each volume enhances."""
    visits = (
        Measurement(day, {"enhancing": ml / 4, "whole": ml, "cavity": cavity_ml})
        for day, ml in whole_ml.items()
    )
    return VolumeSeries(tuple(visits), treatments)


def predict_distribution(*arguments, **options):
    return Calibration.load_or_default().predict_distribution(make_series(*arguments, **options))


def compute_log_width(interval_ml):
    return np.log((interval_ml["q90"] + 0.5) / (interval_ml["q10"] + 0.5))


@pytest.mark.parametrize("whole_ml", [0, 0.01, 2, 40, 400])
def test_quantiles_are_ordered_bounded_and_widen_with_horizon(whole_ml):
    distribution, widths = predict_distribution({0: whole_ml, 60: whole_ml}), []
    for days in (1, 30, 90, 365, 36_500):
        enhancing, whole = (
            list(distribution.compute_interval_ml(r, days).values()) for r in FORECAST_REGIONS
        )
        assert (enhancing, whole) == (sorted(enhancing), sorted(whole))
        assert all(
            0 <= enhancing_ml <= total_ml < 1400
            for enhancing_ml, total_ml in zip(enhancing, whole, strict=True)
        )
        widths.append(compute_log_width(distribution.compute_interval_ml("whole", days)))
    assert widths == sorted(set(widths))


def test_growth_probability_is_consistent_with_quantiles():
    distribution = predict_distribution({0: 20, 80: 30})
    for region, threshold_ml in (("enhancing", 10.5), ("whole", 42)):
        probability = distribution.compute_growth_probability(region, 90)
        for name, volume_ml in distribution.compute_interval_ml(region, 90).items():
            assert (volume_ml > threshold_ml) == (1 - int(name[1:]) / 100 < probability)


def test_large_past_residuals_widen_interval():
    steady = predict_distribution({0: 14, 90: 18, 180: 23, 270: 30}).compute_interval_ml(
        "whole", 90
    )
    erratic = predict_distribution({0: 4, 90: 60, 180: 5, 270: 30}).compute_interval_ml("whole", 90)
    assert compute_log_width(erratic) > 2 * compute_log_width(steady)


def test_surgery_restarts_the_history():
    assert predict_distribution(
        {0: 90, 50: 200, 100: 30}, Treatment("surgery", 98)
    ) == predict_distribution({100: 30})


def test_surgery_restarts_history_across_undated_visit():
    assert predict_distribution(
        {0: 90, None: 200, 100: 30}, Treatment("surgery", 50)
    ) == predict_distribution({100: 30})


def test_planned_surgery_takes_effect_on_its_day():
    unplanned, planned = (
        predict_distribution({0: 40}),
        predict_distribution({0: 40}, Treatment("surgery", 50)),
    )
    assert planned.compute_interval_ml("enhancing", 49) == unplanned.compute_interval_ml(
        "enhancing", 49
    )
    interval_ml = planned.compute_interval_ml("enhancing", 50)
    assert interval_ml["q10"] < interval_ml["q50"] < 2 < interval_ml["q90"]


@pytest.mark.parametrize(("cavity_ml", "precedes_surgery"), [(0, True), (12, False), (None, True)])
def test_first_scan_precedes_same_day_surgery_unless_it_shows_a_cavity(cavity_ml, precedes_surgery):
    surgery = Treatment("surgery", 0)
    assert (
        predict_distribution({0: 40}, surgery, cavity_ml=cavity_ml).has_surgery_within(30)
        == precedes_surgery
    )
    assert (
        make_series({0: 40, 30: 9}, surgery, cavity_ml=cavity_ml).find_last_surgery_index()
        == precedes_surgery
    )


def test_unknown_volume_has_no_interval_and_is_not_treated_as_zero():
    unknown_visit = Measurement(45, {"enhancing": None, "whole": None})
    first, last = make_series({0: 20, 90: 30}).visits
    calibration = Calibration.load_or_default()
    assert calibration.predict_distribution(
        VolumeSeries((first, unknown_visit, last))
    ) == predict_distribution({0: 20, 90: 30})
    unknown_distribution = calibration.predict_distribution(VolumeSeries((first, unknown_visit)))
    assert (
        unknown_distribution.compute_interval_ml("whole", 90),
        unknown_distribution.compute_growth_probability("whole", 90),
    ) == (None, None)


def test_undated_transition_does_not_widen_interval():
    widths = [
        compute_log_width(predict_distribution({0: ml, None: 30}).compute_interval_ml("whole", 90))
        for ml in (1, 30)
    ]
    assert widths[0] == pytest.approx(widths[1], rel=1e-3)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda model: model["errors"].reverse(), "quantiles in ascending order"),
        (lambda model: model["drift"].pop("size"), "drift must have the features"),
        (lambda model: model["drift"].update(size=1e9), "drift.size"),
    ],
)
def test_invalid_calibration_raises_input_error(tmp_path, corrupt, cause):
    record = json.loads(DEFAULT_CALIBRATION_PATH.read_text())
    corrupt(record["whole"]["model"])
    (tmp_path / "custom.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=rf"custom\.json.*{cause}.*twin calibrate"):
        Calibration.load_or_default(tmp_path / "custom.json")
