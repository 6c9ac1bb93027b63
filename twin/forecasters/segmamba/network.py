"""SegMamba: a U-shaped network whose encoder mixes voxels with Mamba layers."""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from twin.core.schema import Record
from twin.forecasters.segmamba.mamba import MambaLayer
from twin.networks.blocks import (
    Conv3d,
    NormKind,
    ResidualBlock,
    UpBlock,
    make_norm,
    to_channels_last,
)

STAGE_COUNT = 4
# Each dimension halves once per stage, and once more for the stem or for the last stage's slices.
SIZE_MULTIPLE = 2 ** (STAGE_COUNT + 1)


class SegMambaConfig(Record):
    """The architecture hyperparameters. The defaults are those of the public implementation."""

    in_channels: PositiveInt = 7
    out_channels: PositiveInt = 2
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (48, 96, 192, 384)
    bottleneck_width: PositiveInt = 768
    layers_per_stage: PositiveInt = 2
    first_kernel_size: Literal[3, 5, 7] = 7
    slices: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] | None = (64, 32, 16, 8)
    """The segment count of each stage's inter-slice scan. None derives it from the input size."""
    norm: NormKind = "instance"
    half_resolution: bool = False
    """Whether a stride-2 stem and a transposed head reduce the voxel count eightfold."""


SEGMAMBA_PRESETS: dict[str, SegMambaConfig] = {
    "paper": SegMambaConfig(),
    # Batch norm and slices that follow the input let training on patches transfer to windows.
    "compact": SegMambaConfig(
        widths=(16, 32, 64, 96),
        bottleneck_width=128,
        first_kernel_size=3,
        slices=None,
        norm="batch",
        half_resolution=True,
    ),
}


class GatedSpatialConvolution(nn.Module):
    """Mixes each voxel with its neighbours before the scans flatten the volume."""

    def __init__(self, width: int, norm: NormKind) -> None:
        super().__init__()

        def make_conv_block(kernel_size: int) -> nn.Module:
            conv = Conv3d(width, width, kernel_size, padding=kernel_size // 2)
            return nn.Sequential(conv, make_norm(norm, width, inplace=True), nn.ReLU(inplace=True))

        self.spatial = nn.Sequential(make_conv_block(3), make_conv_block(3))
        self.pointwise = make_conv_block(1)
        self.merge = make_conv_block(1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.merge(self.spatial(x) + self.pointwise(x))


class EncoderStage(nn.Module):
    """Halves the resolution, then applies a gated spatial convolution and the Mamba layers."""

    def __init__(self, downsample: nn.Module, config: SegMambaConfig, index: int) -> None:
        super().__init__()
        width = config.widths[index]
        slice_count = config.slices[index] if config.slices else None
        self.downsample = downsample
        self.convolution = GatedSpatialConvolution(width, config.norm)
        self.layers = nn.Sequential(
            *(MambaLayer(width, slice_count) for _ in range(config.layers_per_stage))
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.convolution(self.downsample(x)))


class SkipConnection(nn.Module):
    """Transforms a stage's output for the decoder with a channel MLP and a residual block."""

    def __init__(self, width: int, out_channels: int, norm: NormKind) -> None:
        super().__init__()
        self.norm = make_norm(norm, width)
        self.expand = Conv3d(width, 2 * width, 1)
        self.project = Conv3d(2 * width, width, 1)
        self.block = ResidualBlock(width, out_channels, norm)

    def forward(self, x: Tensor) -> Tensor:
        return self.block(self.project(F.gelu(self.expand(self.norm(x)))))


class SegMamba(nn.Module):
    """Maps (batch, in_channels, X, Y, Z) to raw (batch, out_channels, X, Y, Z)."""

    def __init__(self, config: SegMambaConfig) -> None:
        super().__init__()
        self.config = config
        norm, top_width, kernel_size = config.norm, config.widths[0], config.first_kernel_size
        levels = list(pairwise((*config.widths, config.bottleneck_width)))

        self.stem: nn.Module = nn.Identity()
        stem_width = config.in_channels
        if config.half_resolution:
            self.stem = Conv3d(config.in_channels, top_width, 2, stride=2)
            stem_width = top_width

        downsamplers: list[nn.Module] = [
            Conv3d(stem_width, top_width, kernel_size, stride=2, padding=kernel_size // 2),
            *(
                nn.Sequential(make_norm(norm, fine), Conv3d(fine, coarse, 2, stride=2))
                for fine, coarse in pairwise(config.widths)
            ),
        ]
        self.stages = nn.ModuleList(
            EncoderStage(downsampler, config, i) for i, downsampler in enumerate(downsamplers)
        )
        self.input_skip = ResidualBlock(stem_width, top_width, norm)
        self.skips = nn.ModuleList(SkipConnection(fine, coarse, norm) for fine, coarse in levels)
        self.decoder = nn.ModuleList(UpBlock(coarse, fine, norm) for fine, coarse in levels[::-1])
        self.refine = ResidualBlock(top_width, top_width, norm)
        self.head = (
            nn.ConvTranspose3d(top_width, config.out_channels, 2, stride=2)
            if config.half_resolution
            else Conv3d(top_width, config.out_channels, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        self._check_shape(x.shape)
        x = self.stem(to_channels_last(x))
        skips = [self.input_skip(x)]
        for stage, skip in zip(self.stages, self.skips, strict=True):
            x = stage(x)
            skips.append(skip(x))
        x = skips.pop()
        for up_block in self.decoder:
            x = up_block(x, skips.pop())
        return self.head(self.refine(x))

    def _check_shape(self, shape: torch.Size) -> None:
        channels = self.config.in_channels
        if len(shape) != 5 or shape[1] != channels or any(n % SIZE_MULTIPLE for n in shape[2:]):
            raise ValueError(
                f"The input must have shape (batch, {channels}, X, Y, Z), where X, Y and Z are "
                f"multiples of {SIZE_MULTIPLE}; got {tuple(shape)}."
            )
