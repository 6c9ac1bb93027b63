import numpy as np
import pytest
from spheres import (
    POINTS,
    RADIUS_MM,
    make_observation,
    make_sphere_labels,
    make_state,
    measure_radius_mm,
)

from twin.core import InputError, Tissue, Treatment
from twin.engine.step import compute_proposal
from twin.forecasters.reaction_diffusion.model import ReactionDiffusionModel

X = POINTS[..., 0]


def propose_proxy(observation, speed, days=90, **fields):
    return compute_proposal(
        ReactionDiffusionModel(speed), make_state(observation, **fields), days
    ).proxy


def test_proxy_is_unchanged_at_zero_speed_and_continuous_at_one_day():
    labels = make_sphere_labels(10, 18)
    labels[RADIUS_MM < 6] = 1
    labels[(X > 6) & (RADIUS_MM < 12)] = 4
    observation = make_observation(labels)
    assert np.abs(propose_proxy(observation, 0, 365) - observation.proxy).max() < 0.005
    assert 0 < np.abs(propose_proxy(observation, 0.05, 1) - observation.proxy).max() < 0.05


@pytest.mark.parametrize(("speed", "tolerance_mm"), [(0.05, 0.3), (-0.05, 0.9)])
def test_contours_move_at_front_speed_minus_curvature_lag(speed, tolerance_mm):
    observation = make_observation(make_sphere_labels(14, 24))
    proxy = propose_proxy(observation, speed)
    for threshold in (0.2, 0.7):
        displacement_mm = measure_radius_mm(proxy >= threshold) - measure_radius_mm(
            observation.proxy >= threshold
        )
        curvature_lag_mm = (
            2 * abs(speed) * 90 / measure_radius_mm(observation.proxy >= threshold)
        )  # 2 D t / r
        assert displacement_mm == pytest.approx(speed * 90 - curvature_lag_mm, abs=tolerance_mm)
    assert np.abs(proxy[RADIUS_MM < 4] - 1).max() < 0.01


def test_wide_oedema_enhances_only_behind_core_front_and_necrosis_persists():
    labels = make_sphere_labels(10, 34)
    labels[RADIUS_MM < 6] = 1
    proxy = propose_proxy(make_observation(labels), 0.1, 120)
    assert proxy[(RADIUS_MM > 11) & (RADIUS_MM < 17)].min() > 0.95
    assert proxy[(RADIUS_MM > 25) & (RADIUS_MM < 34)] == pytest.approx(0.4, abs=0.01)
    assert proxy[RADIUS_MM < 3] == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize(("label", "proxy_weight"), [(1, 0.7), (2, 0.4), (3, 1)])
def test_unknown_class_is_never_forecast(label, proxy_weight):
    observation = make_observation((RADIUS_MM < 12) * np.uint8(label), known={Tissue(label)})
    proxy = propose_proxy(observation, 0.08)
    assert proxy.max() == pytest.approx(proxy_weight, abs=0.01)
    assert measure_radius_mm(proxy > 0.05) == pytest.approx(12 + 0.08 * 90 + 1, abs=1)


@pytest.mark.parametrize("barrier", ["cavity", "edge"])
def test_tumour_does_not_enter_or_cross_barrier(barrier):
    slab = (X > 8) & (X < 12)
    labels = make_sphere_labels(10, 14) * (X < 8)
    if barrier == "cavity":
        observation = make_observation(np.where(slab, np.uint8(4), labels))
    else:
        observation = make_observation(labels, brain=~slab)
    proxy = propose_proxy(observation, 0.15)
    assert np.array_equal(proxy[X > 8], observation.proxy[X > 8])
    assert propose_proxy(make_observation(labels), 0.15)[X > 12].max() > 0.9
    assert proxy[(X < 4) & (RADIUS_MM < 17)].min() > 0.9


def test_tumour_can_fill_grid_and_empty_proxy_stays_empty():
    assert propose_proxy(make_observation(make_sphere_labels(45, 55)), 0.3, 200).min() > 0.3
    assert not propose_proxy(make_observation(make_sphere_labels(0)), 0.1).any()


def test_treatment_applies_only_on_its_active_days():
    observation = make_observation(make_sphere_labels(12, 20))

    def forecast_volume_ml(*treatments, day=100):
        started = tuple(t for t in treatments if day and t.day <= day)
        return (
            propose_proxy(observation, 0.01, day=day, treatments=started, planned=treatments).sum()
            / 1000
        )

    def make_radiotherapy(*days):
        return Treatment("radiotherapy", *days)

    full_course_ml = forecast_volume_ml(make_radiotherapy(110, 151))
    assert full_course_ml < observation.proxy.sum() / 1000 < forecast_volume_ml()
    assert (
        full_course_ml
        < forecast_volume_ml(make_radiotherapy(80, 121))
        < forecast_volume_ml(make_radiotherapy(60, 101))
        < forecast_volume_ml()
    )
    assert (
        forecast_volume_ml(make_radiotherapy(110))
        == forecast_volume_ml(make_radiotherapy(110, 151), make_radiotherapy(120, 130))
        == full_course_ml
    )
    assert (
        forecast_volume_ml(make_radiotherapy(110, 151), Treatment("chemotherapy", 110))
        < full_course_ml
    )
    inactive = make_radiotherapy(20, 99), make_radiotherapy(190), Treatment("steroids", 90, 200)
    assert (
        forecast_volume_ml(*inactive)
        == forecast_volume_ml(make_radiotherapy(110), day=None)
        == forecast_volume_ml()
    )


def test_model_uses_fitted_parameters_and_ignores_unknown_ones():
    observation, extra_parameters = (
        make_observation(make_sphere_labels(8, 12)),
        {"bias": np.zeros(2)},
    )
    fixed = propose_proxy(observation, 0.05)
    assert np.array_equal(propose_proxy(observation, 0.05, parameters=extra_parameters), fixed)
    fitted = extra_parameters | {"front_speed_mm_per_day": np.full(2, 0.05)}
    assert np.array_equal(propose_proxy(observation, 0, parameters=fitted), fixed)


def test_member_result_is_independent_of_other_members():
    model, state = ReactionDiffusionModel(), make_state(make_observation(make_sphere_labels(8, 12)))
    slow = {p.name: p.median for p in model.parameters}
    fast = slow | {"front_speed_mm_per_day": 0.2, "infiltration_mm": 4}
    (single,), (batched, _) = (
        model.simulate(state, 90, members) for members in ([slow], [slow, fast])
    )
    assert single.data.size < batched.data.size
    assert single.data.sum() == pytest.approx(batched.data.sum(), rel=1e-4)


@pytest.mark.parametrize("speed", ["fast", "nan", "3"])
def test_invalid_speed_raises_input_error(speed):
    with pytest.raises(InputError, match=f"speed_mm_per_day must be a number.*got '{speed}'"):
        ReactionDiffusionModel(speed)


def test_horizon_above_maximum_raises_input_error():
    with pytest.raises(InputError, match="3650 days"):
        propose_proxy(make_observation(make_sphere_labels(8)), 0.01, 3651)
