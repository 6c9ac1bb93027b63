import json

import numpy as np
import pandas as pd
import pytest
from phantoms import run_twin
from random_walks import DRIFT, SIGMA, simulate_random_walks
from scipy.stats import norm
from sklearn.metrics import mean_pinball_loss

from twin.cohort.layouts import read_cohort
from twin.core import InputError
from twin.core.volume_distribution import REPORTED_QUANTILES
from twin.core.volume_series import Measurement, VolumeSeries
from twin.evaluation.calibrating import calibrate
from twin.evaluation.replay import replay
from twin.forecasters.uncertainty.calibration import Calibration


def write_volume_cohort(table, path):
    table.to_csv(path, index=False)
    return read_cohort(path, volumes_suffice=True)


def replay_table(table, output_directory, **options):
    summary = replay(
        write_volume_cohort(table, output_directory.with_suffix(".csv")),
        output_directory,
        **options,
    )
    return summary.volumes, pd.read_csv(output_directory / "volume_forecasts.csv")


@pytest.fixture(scope="module")
def fitted_calibration(tmp_path_factory):
    """Return the summary and the path of a calibration fitted on whole-tumour volumes only."""
    output_directory = tmp_path_factory.mktemp("fitted")
    table = simulate_random_walks(100).drop(columns="enhancing_ml")
    summary = calibrate(
        write_volume_cohort(table, output_directory / "walks.csv"), output_directory, name="walks"
    )
    return summary, output_directory / "calibration.json"


def test_calibration_recovers_random_walk_quantiles(fitted_calibration):
    summary, path = fitted_calibration
    calibration = Calibration.load_or_default(path)
    distribution = calibration.predict_distribution(
        VolumeSeries((Measurement(0, {"whole": 19.5}),))
    )
    changes = np.log(
        (np.array([*distribution.compute_interval_ml("whole", 90).values()]) + 0.5) / 20
    )
    assert changes == pytest.approx(
        norm.ppf([*REPORTED_QUANTILES.values()], DRIFT, SIGMA), abs=0.12
    )
    assert summary.refitted == ["whole"]
    assert calibration.enhancing == Calibration.load_or_default().enhancing


def test_held_out_coverage_is_nominal_and_scores_match_rows(fitted_calibration, tmp_path):
    volumes, rows = replay_table(
        simulate_random_walks(100, seed=1), tmp_path / "out", calibration=fitted_calibration[1]
    )
    scores, rows = volumes.regions["whole"], rows[rows["region"] == "whole"]
    assert (len(rows), volumes.held_out_patients) == (300, 0)
    is_covered = (rows["q10"] <= rows["observed_ml"]) & (rows["observed_ml"] <= rows["q90"])
    assert scores.coverage["80"] == is_covered.mean() == pytest.approx(0.8, abs=0.07)
    logs = np.log(rows[["observed_ml", *REPORTED_QUANTILES]] + 0.5)
    losses = [
        mean_pinball_loss(logs["observed_ml"], logs[q], alpha=a)
        for q, a in REPORTED_QUANTILES.items()
    ]
    assert scores.quantile_score == pytest.approx(np.mean(losses))
    # For a random walk, persistence with the best constant spread is the truth.
    optimal_score = SIGMA * norm.pdf(norm.ppf([*REPORTED_QUANTILES.values()])).mean()
    assert scores.persistence_quantile_score == pytest.approx(optimal_score, rel=0.1)
    assert scores.gain < 0.02


def test_calibration_patient_is_recognised_under_another_id(fitted_calibration, tmp_path):
    table = simulate_random_walks(100)[:8].replace({"p000": "x", "p001": "y"})
    table.loc[table["patient"] == "y", "whole_ml"] += 1
    _, rows = replay_table(table, tmp_path / "out", calibration=fitted_calibration[1])
    assert set(rows.loc[rows["held_out"], "patient"]) == {"x"}


def test_later_volume_does_not_affect_earlier_forecast(tmp_path):
    table = simulate_random_walks(1, visit_count=5)
    _, before = replay_table(table, tmp_path / "a")
    table.loc[table["day"] >= 270, "whole_ml"] *= 3
    _, after = replay_table(table, tmp_path / "b")
    is_unchanged = (before[list(REPORTED_QUANTILES)] == after[list(REPORTED_QUANTILES)]).all(axis=1)
    assert set(before.loc[~is_unchanged, "day"]) == {270}


def test_calibrate_raises_for_too_few_patients(tmp_path):
    with pytest.raises(InputError, match="too small to calibrate"):
        calibrate(
            write_volume_cohort(simulate_random_walks(9), tmp_path / "v.csv"),
            tmp_path / "out",
            name="nine",
        )
    assert not (tmp_path / "out").exists()


def test_constant_region_is_not_refitted(tmp_path):
    cohort = write_volume_cohort(
        simulate_random_walks(20).assign(enhancing_ml=0), tmp_path / "v.csv"
    )
    assert calibrate(cohort, tmp_path / "out", name="low grade").refitted == ["whole"]


def test_replay_command_accepts_volume_table(tmp_path):
    simulate_random_walks(3).assign(simulated="yes").to_csv(tmp_path / "v.csv", index=False)
    stdout = run_twin("replay", "v.csv", "--out", "out", cwd=tmp_path).stdout
    assert "3 simulated patients" in stdout
    assert json.loads((tmp_path / "out/summary.json").read_text())["methods"] == {}
    header = (tmp_path / "out/volume_forecasts.csv").read_text().splitlines()[0]
    assert header.startswith(
        "patient,day,target_day,region,observed_ml,q05,q10,q25,q50,q75,q90,q95"
    )
    assert "Reliable quantiles lie on the diagonal" in (tmp_path / "out/report.html").read_text()


def test_shipped_calibration_matches_mu_glioma_post_fit(real_data, tmp_path):
    cohort = read_cohort(real_data / "mu/volumes.csv", volumes_suffice=True)
    shipped = Calibration.load_or_default()
    summary = calibrate(cohort, tmp_path, name="MU-Glioma-Post", credit=shipped.whole.credit)
    for scored in (summary.volumes, summary.shipped):
        assert scored.held_out_patients == scored.patients
    refitted = Calibration.load_or_default(tmp_path / "calibration.json")
    document = summary.to_json_document()
    assert document["volumes"]["calibration"] == document["shipped"]["calibration"]
    for region, fit in shipped.regions.items():
        for name, value in refitted.regions[region].model:
            assert value == pytest.approx(getattr(fit.model, name), abs=0.02)


def test_shipped_intervals_have_nominal_coverage_on_lumiere(real_data, tmp_path):
    cohort = read_cohort(real_data / "lumiere/volumes.csv", volumes_suffice=True)
    volumes = replay(cohort, tmp_path).volumes
    assert (volumes.held_out_patients, volumes.operations) == (0, 22)
    for scores in volumes.regions.values():
        assert (scores.pairs, scores.verdict) == (221, "better")
        assert 0.75 <= scores.coverage["80"] <= 0.85
