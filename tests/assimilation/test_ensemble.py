import numpy as np
import pytest
from scipy.integrate import solve_ivp
from spheres import GRID, RADIUS_MM, make_observation, make_sphere_labels, run_assimilation

from twin.assimilation import kalman
from twin.assimilation.ensemble import EnsembleAssimilator
from twin.core import Parameter, Tissue, Treatment, TwinError, Volume, mean_proposal
from twin.core.labels import ALL_TISSUES, TUMOUR_TISSUES
from twin.forecasters.reaction_diffusion.model import ReactionDiffusionModel

SPEED_PARAMETER, KILL_PARAMETER = "front_speed_mm_per_day", "radiation_kill_per_day"


def estimate_parameter(visits, treatments=(), name=SPEED_PARAMETER, size=16):
    """Return the mean and the standard deviation of parameter `name` at each visit."""
    states = run_assimilation(
        visits, ReactionDiffusionModel(), EnsembleAssimilator(size), treatments
    )
    return np.array([list(state.estimates[name].values()) for state in states]).T


def simulate_visits(speed, kill, radiation, days, core_mm, length_mm=1.6):
    """Integrate one radial density with SciPy, and threshold it with 0.5 mm of mask noise."""
    diffusivity, rate, step_mm = speed * length_mm / 2, speed / (2 * length_mm), 0.25
    faces = np.arange(0, 80, step_mm)
    radius_mm = faces[:-1] + step_mm / 2

    def compute_derivative(day, density):
        flux = np.pad(diffusivity * faces[1:-1] ** 2 * np.diff(density) / step_mm, 1)
        net_rate = rate - kill * (radiation.day <= day < radiation.end_day + 1)
        return np.diff(flux) / (step_mm * radius_mm**2) + net_rate * density * (1 - density)

    initial_density = 1 / (1 + np.exp((radius_mm - core_mm - 3 * length_mm) * 0.55 / length_mm))
    densities = solve_ivp(
        compute_derivative, (0, days[-1]), initial_density, t_eval=days, max_step=1, rtol=1e-6
    ).y.T
    rng = np.random.default_rng(0)
    radii = [
        [(density >= level).sum() * step_mm + rng.normal(0, 0.5) for level in (0.8, 0.16)]
        for density in densities
    ]
    return [
        (day, make_observation(make_sphere_labels(*pair)))
        for day, pair in zip(days, radii, strict=True)
    ]


@pytest.mark.parametrize(("speed", "kill", "core_mm"), [(0.06, 0.05, 8), (0.02, 0.05, 14)])
def test_synthetic_twin_experiment_converges_to_true_parameters(speed, kill, core_mm):
    radiation = Treatment("radiotherapy", 190, 231)
    visits = simulate_visits(speed, kill, radiation, [0, 90, 180, 240, 330], core_mm)
    first_state, *_, last_state = run_assimilation(
        visits, ReactionDiffusionModel(), EnsembleAssimilator(16), [radiation]
    )

    def compute_moments(state, name, transform):
        values = transform(state.parameters[name])
        return values.mean(), values.std()

    # Four intervals constrain the speed, but only one the kill rate. Its bounds hold only for
    # a high kill rate: at 0.03 the estimate stays at the prior median.
    for name, truth, transform, min_sd_reduction in (
        (SPEED_PARAMETER, speed, np.array, 2.5),
        (KILL_PARAMETER, kill, np.log, 1.25),
    ):
        (prior_mean, prior_sd), (posterior_mean, posterior_sd) = (
            compute_moments(first_state, name, transform),
            compute_moments(last_state, name, transform),
        )
        assert posterior_sd < prior_sd / min_sd_reduction
        assert abs(posterior_mean - transform(truth)) < min(
            2 * posterior_sd, abs(prior_mean - transform(truth))
        )
    # No drug was given, so the drug parameter must keep its prior.
    assert compute_moments(last_state, "drug_kill_per_day", np.log) == pytest.approx(
        (np.log(0.002), 0.8), abs=0.1
    )


def test_update_equals_kalman_filter_for_linear_model():
    rng = np.random.default_rng(0)
    scores = kalman.sample_orthogonal_noise(rng, 20, 3, against=np.empty((20, 0)))
    operator, observed, error = rng.normal(size=(2, 3)), np.array([1, -0.5]), np.array([0.3, 0.8])
    updated = kalman.update_ensemble(scores, lambda s: s @ operator.T, observed, error)
    gain = operator.T @ np.linalg.inv(operator @ operator.T + np.diag(error**2))
    assert updated.mean(axis=0) == pytest.approx(gain @ observed)
    assert np.cov(updated.T, bias=True) == pytest.approx(np.eye(3) - gain @ operator)


def test_ensemble_keeps_spread_and_tracks_speed_change():
    radii = [8] * 5 + [13, 18]
    mean, sd = estimate_parameter(
        [(90 * n, make_observation(make_sphere_labels(r, r + 6))) for n, r in enumerate(radii)]
    )
    assert abs(mean[4]) < 0.01
    assert sd[4] == pytest.approx(sd[2], rel=0.2)
    assert mean[-1] == pytest.approx(5 / 90, rel=0.25)


@pytest.mark.parametrize("evidence", ["record", "cavity", "first cavity"])
def test_surgery_does_not_update_speed(evidence):
    postoperative_labels = make_sphere_labels(8, 14)
    if evidence != "record":
        postoperative_labels[RADIUS_MM < 7] = 4
    surgery = [Treatment("surgery", 40)] * (evidence == "record")
    preoperative_observation = make_observation(
        make_sphere_labels(14, 20), TUMOUR_TISSUES if evidence == "first cavity" else ALL_TISSUES
    )
    mean, sd = estimate_parameter(
        [(0, preoperative_observation), (90, make_observation(postoperative_labels))], surgery
    )
    assert (mean[1], sd[1]) == pytest.approx((mean[0], sd[0]))


def test_shrinkage_is_attributed_to_intervening_treatment():
    visits = [
        (0, make_observation(make_sphere_labels(14, 20))),
        (90, make_observation(make_sphere_labels(11, 17))),
    ]
    untreated, treated = (
        estimate_parameter(visits, t)[0][1] for t in ([], [Treatment("radiotherapy", 20)])
    )
    assert untreated < -0.02 < -0.005 < treated


def test_visits_without_interval_or_shared_class_keep_prior():
    small, large = (
        make_observation(make_sphere_labels(8, 12)),
        make_observation(make_sphere_labels(14, 20)),
    )
    flair, core = (
        make_observation(make_sphere_labels(0, 9), {Tissue.FLAIR}),
        make_observation(make_sphere_labels(15), {Tissue.ENHANCING}),
    )
    mean, sd = estimate_parameter([(0, small), (0, large), (None, small), (90, flair), (180, core)])
    assert (mean, sd) == (pytest.approx(0.01), pytest.approx(0.05))


def test_unknown_class_is_not_treated_as_shrinkage():
    full, core = (
        make_observation(make_sphere_labels(12, 24)),
        make_observation(make_sphere_labels(12), {Tissue.ENHANCING}),
    )
    mean, sd = estimate_parameter([(0, full), (90, core), (180, full)])
    assert np.abs(mean[1:]).max() < 0.01
    assert sd[1] < sd[0] / 1.5


def test_outlier_mask_does_not_reverse_estimate():
    visits = [
        (60 * n, make_observation(make_sphere_labels(r, r + 6))) for n, r in enumerate([14, 17, 20])
    ]
    mean, _ = estimate_parameter([*visits, (180, make_observation(make_sphere_labels(0)))])
    assert mean[-1] > mean[-2] / 2 > 0


@pytest.mark.parametrize(
    "volumes",
    [
        [Volume(np.full(GRID.shape, np.nan), GRID)] * 16,
        [Volume(np.zeros(GRID.shape), GRID.apply_transform(np.diag([2, 2, 2, 1])))] * 16,
        [Volume(np.zeros((2, 2, 2)), GRID)] * 16,
        [Volume(np.zeros(GRID.shape), GRID)] * 15,
    ],
)
def test_invalid_simulate_output_raises_with_model_name(volumes):
    class InvalidModel:
        parameters = (Parameter("rate", 0, 1),)

        def propose(self, state, days):
            return mean_proposal(self, state, days)

        def simulate(self, state, days, members):
            return volumes

    with pytest.raises(TwinError, match="InvalidModel"):
        run_assimilation(
            [
                (0, make_observation(make_sphere_labels(8))),
                (90, make_observation(make_sphere_labels(9))),
            ],
            InvalidModel(),
            EnsembleAssimilator(16),
        )
