import numpy as np
import pytest

from twin.assimilation.oasa import OasaAssimilator
from twin.core import Grid, InputError, Observation, Prior, Proposal, Scan, Segmentation, State
from twin.core.labels import TUMOUR_TISSUES

REFERENCE_VOXEL_COUNT = 128**3


def make_empty_observation(shape=(64, 64, 64)):
    grid = Grid(shape, np.eye(4))
    return Observation(Scan(grid, {}), Segmentation.measure(np.zeros(shape, np.uint8), grid))


def make_proposal(grid, burden, amplitude=0.5):
    proxy = np.zeros(grid.shape, np.float32)
    proxy.flat[: int(np.ceil(burden * REFERENCE_VOXEL_COUNT))] = amplitude
    return Proposal(grid, 90, proxy, np.full(grid.shape, 0.8, np.float32))


@pytest.mark.parametrize(
    ("burden", "innovation", "tier", "beta"),
    [
        (0.01, 0.03, "high", 1.0),
        (0.01, 0.029, "mid", 0.1),
        (0.01, 0.015, "mid", 0.1),
        (0.01, 0.014, "low", 0.1),
        (0.0099, 0.5, "low", 0.1),
        (0.05, None, "low", 0.1),
        (0.005, 0.0, "low", 0.1),
        (0.0049, 0.5, "persistence", 0.0),
    ],
)
def test_default_rule_selects_published_tiers(burden, innovation, tier, beta):
    observation = make_empty_observation()
    state = State(observation, observation.proxy, innovation=innovation)
    forecast = OasaAssimilator().gate(state, make_proposal(state.grid, burden))
    assert forecast.tier == tier
    assert forecast.proxy.max() == pytest.approx(beta * 0.8 * 0.5)
    assert f"B = {burden:.4f}" in forecast.reason


def test_change_below_threshold_has_zero_burden():
    observation = make_empty_observation()
    forecast = OasaAssimilator().gate(
        State(observation, observation.proxy),
        make_proposal(observation.scan.grid, 0.1, amplitude=0.049),
    )
    assert forecast.change_burden == 0


@pytest.mark.parametrize("shape", [(64, 64, 64), (240, 240, 155)])
def test_innovation_and_burden_do_not_depend_on_the_grid(shape):
    observation = make_empty_observation(shape)
    proposal = make_proposal(observation.scan.grid, 0.02)
    state = OasaAssimilator().assimilate(
        Prior(90, (), State(observation, observation.proxy), proposal, proposal, TUMOUR_TISSUES),
        observation,
    )
    assert state.innovation == pytest.approx(0.01, rel=1e-4)
    assert OasaAssimilator().gate(state, proposal).change_burden == pytest.approx(0.02, rel=1e-4)


def test_rule_file_sets_tiers_and_is_validated(tmp_path):
    rule_path = tmp_path / "rule.json"
    rule_path.write_text('{"tiers": [{"name": "all", "burden": 0, "beta": 0.5}]}')
    observation = make_empty_observation()
    assert (
        OasaAssimilator(rule_path)
        .gate(State(observation, observation.proxy), make_proposal(observation.scan.grid, 0.001))
        .tier
        == "all"
    )
    rule_path.write_text('{"tiers": [{"name": "all", "burden": 0, "beta": 5}]}')
    with pytest.raises(InputError, match=r"tiers\.0\.beta"):
        OasaAssimilator(rule_path)
