import pytest
import torch
from monai.networks.blocks import UnetrBasicBlock, UnetrUpBlock

from twin.networks.blocks import InstanceNorm, ResidualBlock, UpBlock, to_channels_last

NORMS = ["instance", "batch"]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def assert_equivalent(block, monai_block, *inputs):
    """Assert equal outputs and gradients under equal weights, in training and evaluation mode."""
    for layers in zip(list_convolutions(block), list_convolutions(monai_block), strict=True):
        layers[0].load_state_dict(layers[1].state_dict())
    for training in (True, False):
        actual, expected = block.train(training)(*inputs), monai_block.train(training)(*inputs)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        assert actual.is_contiguous(memory_format=torch.channels_last_3d)
        torch.testing.assert_close(
            torch.autograd.grad(actual.square().sum(), inputs),
            torch.autograd.grad(expected.square().sum(), inputs),
            atol=1e-3,
            rtol=1e-3,
        )


def list_convolutions(block):
    return [
        module
        for module in block.modules()
        if isinstance(module, torch.nn.Conv3d | torch.nn.ConvTranspose3d)
    ]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("in_channels", [3, 8])
def test_residual_block_equals_monai(norm, batch_size, in_channels):
    monai_block = UnetrBasicBlock(3, in_channels, 8, 3, 1, norm, res_block=True)
    x = torch.randn(batch_size, in_channels, 6, 7, 8, requires_grad=True)
    assert_equivalent(ResidualBlock(in_channels, 8, norm), monai_block, x)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("batch_size", [1, 2])
def test_up_block_equals_monai(norm, batch_size):
    monai_block = UnetrUpBlock(3, 8, 4, 3, 2, norm, res_block=True)
    x = torch.randn(batch_size, 8, 3, 4, 5, requires_grad=True)
    skip = torch.randn(batch_size, 4, 6, 8, 10, requires_grad=True)
    assert_equivalent(UpBlock(8, 4, norm), monai_block, x, skip)


def test_instance_norm_is_accurate_on_large_constant_background():
    x = torch.zeros(1, 4, 128, 128, 128)
    x[..., 30:90, 30:90, 30:90].normal_()
    x += torch.linspace(0.1, 2, 4).view(4, 1, 1, 1)
    expected = torch.nn.functional.instance_norm(x.double()).float()
    assert (InstanceNorm()(to_channels_last(x)) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("norm", NORMS)
def test_blocks_follow_autocast(norm):
    block, x = ResidualBlock(4, 8, norm), torch.randn(1, 4, 8, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        y = block(x)
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), block(x), atol=0.1, rtol=0.05)
