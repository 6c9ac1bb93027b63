"""A 3D LinkNet with the layer shapes of deepbet's two weight files."""

import pickle
import zipfile
from functools import cache
from importlib.metadata import distribution
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from twin.core.errors import TwinError
from twin.observers.preprocessing.deepbet.archive import read_parameters

_STAGE_CHANNELS = (16, 16, 32, 64, 128)


class LinkNet(nn.Module):
    """Maps (batch, 1, x, y, z) to brain probabilities (batch, x, y, z). Sides divide by 32.

    Parameters are registered in the order of the weight files, which `load_network` relies on.
    """

    def __init__(self) -> None:
        super().__init__()
        stages = list(pairwise(_STAGE_CHANNELS))
        self.stem = nn.Sequential(
            _add_norm_relu(_create_convolution(1, 16, 7, stride=2)), nn.MaxPool3d(3, 2, 1)
        )
        self.encoders = nn.ModuleList(
            nn.Sequential(_ResidualBlock(narrow, wide), _ResidualBlock(wide, wide))
            for narrow, wide in stages
        )
        self.decoders = nn.ModuleList(
            _create_decoder(wide, narrow) for narrow, wide in reversed(stages)
        )
        self.head = nn.Sequential(
            _add_norm_relu(nn.ConvTranspose3d(16, 8, 3, stride=2, padding=1, output_padding=1)),
            _add_norm_relu(nn.Conv3d(8, 8, 3, padding=1)),
            nn.ConvTranspose3d(8, 2, 2, stride=2),
        )

    def forward(self, image: Tensor) -> Tensor:
        features, skip_connections = self.stem(image), []
        for encoder in self.encoders:
            skip_connections.append(features)
            features = encoder(features)
        for decoder in self.decoders:
            features = decoder(features) + skip_connections.pop()
        return self.head(features).softmax(dim=1)[:, 1]


@cache
def load_network(file_name: str) -> LinkNet:
    """Return a `LinkNet` with the weights in `file_name` of the installed deepbet distribution."""
    weights_path = Path(str(distribution("deepbet").locate_file(f"data/models/{file_name}")))
    network = LinkNet()
    try:
        parameters = read_parameters(weights_path).values()
        network.load_state_dict(dict(zip(network.state_dict(), parameters, strict=True)))
    except (OSError, RuntimeError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise TwinError(
            f"Cannot load the brain-extraction weights {weights_path}: {error}. "
            "Run: pip install --force-reinstall --no-deps deepbet==1.0.2"
        ) from error
    return network.eval()


class _ResidualBlock(nn.Module):
    """Halves the resolution if `out_channels` differs from `in_channels`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.residual = nn.Sequential(
            _add_norm_relu(_create_convolution(in_channels, out_channels, 3, stride)),
            _create_convolution(out_channels, out_channels, 3),
            nn.InstanceNorm3d(out_channels),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(_create_convolution(in_channels, out_channels, 1, stride))
            self.shortcut.append(nn.InstanceNorm3d(out_channels))

    def forward(self, features: Tensor) -> Tensor:
        return torch.relu(self.residual(features) + self.shortcut(features))


def _create_decoder(in_channels: int, out_channels: int) -> nn.Sequential:
    """Doubles the resolution if `out_channels` differs from `in_channels`."""
    channels, stride = in_channels // 4, 1 if in_channels == out_channels else 2
    upsampling = nn.ConvTranspose3d(
        channels, channels, 3, stride, padding=1, output_padding=stride - 1, bias=False
    )
    return nn.Sequential(
        _add_norm_relu(_create_convolution(in_channels, channels, 1)),
        _add_norm_relu(upsampling),
        _add_norm_relu(_create_convolution(channels, out_channels, 1)),
    )


def _create_convolution(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Conv3d:
    return nn.Conv3d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)


def _add_norm_relu(layer: nn.Conv3d | nn.ConvTranspose3d) -> nn.Sequential:
    return nn.Sequential(layer, nn.InstanceNorm3d(layer.out_channels), nn.ReLU(inplace=True))
