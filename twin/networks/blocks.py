"""Convolutional blocks that preserve the channels-last layout of (N, C, X, Y, Z) tensors."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NormKind = Literal["instance", "batch"]

LEAKY_SLOPE = 0.01
NORM_EPSILON = 1e-5


class Conv3d(nn.Conv3d):
    """An `nn.Conv3d` that always uses oneDNN for float32 on CPU.

    Only numeric zero padding is supported. By default, torch dispatches small single volumes and,
    on one thread, all 1^3 kernels to a backend that is several times slower and drops
    channels-last.
    """

    def forward(self, x: Tensor) -> Tensor:
        is_plain_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if x.is_cpu and is_plain_float32 and torch.backends.mkldnn.is_available():
            return torch.ops.aten.mkldnn_convolution(
                x, self.weight, self.bias, self.padding, self.stride, self.dilation, self.groups
            )
        return super().forward(x)


class InstanceNorm(nn.Module):
    """Instance normalization without affine parameters that preserves channels-last.

    `nn.InstanceNorm3d` does not preserve that layout.

    Args:
        inplace: Whether to overwrite an input that requires no gradient. Allocating the output
            costs more than the arithmetic.
    """

    def __init__(self, *, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return F.group_norm(x, num_groups=x.shape[1], eps=NORM_EPSILON)
        # On CPU, channels-last `group_norm` keeps one running float32 sum. Over the constant
        # background of a 128^3 scan, its rounding error reaches whole standard deviations.
        mean = x.mean(dim=(2, 3, 4), keepdim=True, dtype=torch.float32)
        can_overwrite = self.inplace and not x.requires_grad and x.dtype == mean.dtype
        centred = x.sub_(mean) if can_overwrite else x - mean
        slice_variances = [plane.square().mean(dim=(2, 3)) for plane in centred.unbind(dim=2)]
        variance = torch.stack(slice_variances).mean(dim=0)
        scale = torch.rsqrt(variance + NORM_EPSILON)[:, :, None, None, None]
        return (centred * scale if centred.requires_grad else centred.mul_(scale)).to(x.dtype)


def make_norm(norm: NormKind, channels: int, *, inplace: bool = False) -> nn.Module:
    """Return a normalization layer of kind `norm`. `inplace` applies only to instance norm.

    Batch norm keeps running statistics, so a network trained on patches transfers to volumes.
    """
    return nn.BatchNorm3d(channels) if norm == "batch" else InstanceNorm(inplace=inplace)


def to_channels_last(x: Tensor) -> Tensor:
    """Return `x` in channels-last layout: fastest for 3D convolutions, with voxels as tokens."""
    return x.contiguous(memory_format=torch.channels_last_3d)


class ResidualBlock(nn.Module):
    """Two 3^3 convolutions and a shortcut, as in MONAI's residual `UnetrBasicBlock`."""

    def __init__(self, in_channels: int, out_channels: int, norm: NormKind) -> None:
        super().__init__()
        self.conv1 = Conv3d(in_channels, out_channels, 3, padding=1, bias=False)
        self.norm1 = make_norm(norm, out_channels, inplace=True)
        self.conv2 = Conv3d(out_channels, out_channels, 3, padding=1, bias=False)
        self.norm2 = make_norm(norm, out_channels, inplace=True)
        self.shortcut = nn.Sequential()
        if in_channels != out_channels:
            self.shortcut.append(Conv3d(in_channels, out_channels, 1, bias=False))
            self.shortcut.append(make_norm(norm, out_channels, inplace=True))

    def forward(self, x: Tensor) -> Tensor:
        x = to_channels_last(x)
        y = F.leaky_relu_(self.norm1(self.conv1(x)), LEAKY_SLOPE)
        y = self.norm2(self.conv2(y))
        return F.leaky_relu_(y.add_(self.shortcut(x)), LEAKY_SLOPE)


class UpBlock(nn.Module):
    """Double the resolution and merge a skip connection, as in MONAI's residual `UnetrUpBlock`."""

    def __init__(self, in_channels: int, out_channels: int, norm: NormKind) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose3d(in_channels, out_channels, 2, stride=2, bias=False)
        self.merge = ResidualBlock(2 * out_channels, out_channels, norm)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        """Merge `x` with `skip`, which has `out_channels` channels and twice the resolution."""
        return self.merge(
            torch.cat([self.upsample(to_channels_last(x)), to_channels_last(skip)], dim=1)
        )
