import pytest
import torch
import torch.nn.functional as F
from pydantic import ValidationError

from twin.forecasters.segmamba.mamba import DirectionalScan, MambaLayer, interleave_tokens
from twin.forecasters.segmamba.network import SEGMAMBA_PRESETS, SegMamba, SegMambaConfig


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def compact_network():
    return SegMamba(SEGMAMBA_PRESETS["compact"])


def count_parameters(preset):
    with torch.device("meta"):
        return sum(
            parameter.numel() for parameter in SegMamba(SEGMAMBA_PRESETS[preset]).parameters()
        )


def test_presets_have_expected_parameter_counts():
    assert count_parameters("paper") == 67_469_522
    assert count_parameters("compact") < 4_500_000


@pytest.mark.parametrize("config", SEGMAMBA_PRESETS.values(), ids=SEGMAMBA_PRESETS)
def test_config_round_trips_through_json(config):
    assert SegMambaConfig.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize("options", [{"width": 8}, {"widths": (8, 16)}, {"norm": "layer"}])
def test_invalid_config_raises_validation_error(options):
    with pytest.raises(ValidationError):
        SegMambaConfig(**options)


@pytest.mark.parametrize("preset", SEGMAMBA_PRESETS)
def test_output_has_spatial_shape_of_input(preset):
    narrow = SEGMAMBA_PRESETS[preset].model_copy(
        update={"widths": (8, 8, 8, 8), "bottleneck_width": 8}
    )
    with torch.inference_mode():
        assert SegMamba(narrow).eval()(torch.randn(1, 7, 32, 96, 64)).shape == (1, 2, 32, 96, 64)


@pytest.mark.parametrize("shape", [(1, 7, 32, 48, 32), (1, 6, 32, 32, 32), (7, 32, 32, 32)])
def test_invalid_input_shape_raises_value_error(compact_network, shape):
    with pytest.raises(ValueError, match="multiples of 32"):
        compact_network(torch.zeros(shape))


def test_batch_samples_are_independent(compact_network):
    x = torch.randn(2, 7, 32, 32, 32)
    with torch.inference_mode():
        torch.testing.assert_close(
            compact_network.eval()(x)[1:], compact_network(x[1:]), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("bfloat16", [False, True])
def test_every_parameter_gets_a_gradient(compact_network, bfloat16):
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        y = compact_network(torch.randn(2, 7, 64, 32, 32))
    y.float().square().mean().backward()
    for name, parameter in compact_network.named_parameters():
        assert parameter.grad.isfinite().all(), name
        # A bias just before a norm has no effect, so its gradient may be exactly zero.
        assert parameter.grad.any() or name.endswith(".bias"), name


def test_compact_network_learns_to_copy_channels(compact_network):
    x = F.interpolate(torch.randn(2, 7, 8, 8, 8), scale_factor=4)
    target = x[:, 4:6]
    optimiser = torch.optim.Adam(compact_network.parameters(), lr=1e-2)
    for _ in range(20):
        optimiser.zero_grad()
        loss = F.mse_loss(compact_network(x), target)
        loss.backward()
        optimiser.step()
    assert loss < 0.5 * target.var()


def test_scan_is_initialized_with_mamba_time_scales():
    scan = DirectionalScan(channels=512, step_rank=2)
    exponents = F.softplus(scan.step_bias).log10()
    assert -3.001 < exponents.min() < -2.9 and -1.1 < exponents.max() < -0.999
    assert exponents.median().item() == pytest.approx(-2, abs=0.15)
    torch.testing.assert_close(scan.A_log.exp(), torch.arange(1.0, 17).expand(512, 16))


def test_directional_scan_is_causal():
    tokens = torch.randn(1, 20, 8, requires_grad=True)
    DirectionalScan(channels=8, step_rank=1)(tokens)[0, 12].sum().backward()
    assert tokens.grad[0].any(dim=1).tolist() == [True] * 13 + [False] * 7


def test_interleave_tokens_alternates_between_segments():
    interleaved = interleave_tokens(torch.arange(6).view(1, 6, 1), segment_count=2)
    assert interleaved.flatten().tolist() == [0, 3, 1, 4, 2, 5]


def test_inter_slice_scan_follows_first_axis_when_slice_count_is_none():
    layer, scan_inputs = MambaLayer(width=4, slice_count=None), {}
    layer.forwards.register_forward_pre_hook(
        lambda _, inputs: scan_inputs.update(forwards=inputs[0])
    )
    layer.across.register_forward_pre_hook(lambda _, inputs: scan_inputs.update(across=inputs[0]))
    layer(torch.randn(1, 4, 3, 5, 2))
    first_axis_fastest = scan_inputs["forwards"].view(3, 5, 2, 8).permute(1, 2, 0, 3)
    assert torch.equal(scan_inputs["across"].view(5, 2, 3, 8), first_axis_fastest)
