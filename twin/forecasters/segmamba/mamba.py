"""The tri-directional Mamba layer: three selective scans over the voxels of a feature map."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twin.forecasters.segmamba.selective_scan import selective_scan
from twin.forecasters.segmamba.selective_scan.reference import ScanOperands

STATE_SIZE = 16
EXPANSION_FACTOR = 2
CONVOLUTION_LENGTH = 4
INITIAL_STEP_RANGE = (1e-3, 1e-1)


class DirectionalScan(nn.Module):
    """A causal convolution, then a selective scan, over (batch, length, channels)."""

    def __init__(self, channels: int, step_rank: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, CONVOLUTION_LENGTH, groups=channels)
        self.select = nn.Linear(channels, step_rank + 2 * STATE_SIZE, bias=False)
        self.step = nn.Linear(step_rank, channels, bias=False)
        # Mamba's initialisation: steps are log-uniform and state n decays at rate n, so the initial
        # time constants range from under one token to a thousand.
        steps = torch.empty(channels).uniform_(*map(math.log, INITIAL_STEP_RANGE)).exp()
        self.step_bias = nn.Parameter(steps.expm1().log())
        self.A_log = nn.Parameter(torch.arange(1.0, STATE_SIZE + 1).log().repeat(channels, 1))
        self.D = nn.Parameter(torch.ones(channels))

    def forward(self, tokens: Tensor) -> Tensor:
        u = F.silu(self._convolve_tokens(tokens))
        step, B, C = self.select(u).split([self.step.in_features, STATE_SIZE, STATE_SIZE], dim=-1)
        A = -self.A_log.float().exp()
        return selective_scan(ScanOperands(u, self.step(step), A, B, C, self.D, self.step_bias))

    def _convolve_tokens(self, tokens: Tensor) -> Tensor:
        # A channels-last image of height 1 avoids the two transposes that `Conv1d` needs.
        image = F.pad(tokens, (0, 0, CONVOLUTION_LENGTH - 1, 0))[:, None].permute(0, 3, 1, 2)
        image = F.conv2d(
            image, self.conv.weight[:, :, None], self.conv.bias, groups=self.conv.groups
        )
        return image.permute(0, 2, 3, 1).squeeze(1)


class MambaLayer(nn.Module):
    """Computes x + Mamba(LayerNorm(x)) with forward, backward and inter-slice scans.

    The inter-slice scan splits the voxels into `slice_count` segments and interleaves them. If it
    is None, the segments are the feature map's slices, so the scan follows the first spatial axis
    at any input size.
    """

    def __init__(self, width: int, slice_count: int | None) -> None:
        super().__init__()
        channels, step_rank = EXPANSION_FACTOR * width, math.ceil(width / 16)
        self.slice_count = slice_count
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 2 * channels, bias=False)
        self.forwards = DirectionalScan(channels, step_rank)
        self.backwards = DirectionalScan(channels, step_rank)
        self.across = DirectionalScan(channels, step_rank)
        self.project = nn.Linear(channels, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        voxels = x.movedim(1, -1)
        u, gate = self.expand(self.norm(voxels.flatten(1, 3))).chunk(2, dim=-1)
        slice_count = self.slice_count or x.shape[2]
        y = self.forwards(u) + self.backwards(u.flip(1)).flip(1)
        y += interleave_tokens(
            self.across(interleave_tokens(u, slice_count)), u.shape[1] // slice_count
        )
        # The three scans share their gate, so it applies once, to their sum.
        update = self.project(y * F.silu(gate))
        return (voxels + update.view(voxels.shape)).movedim(-1, 1)


def interleave_tokens(tokens: Tensor, segment_count: int) -> Tensor:
    """Split (batch, length, channels) `tokens` into equal segments, and interleave them."""
    return tokens.unflatten(1, (segment_count, -1)).transpose(1, 2).flatten(1, 2)
