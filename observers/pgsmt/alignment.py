"""Cross-time structural alignment (CTSAM): warp the last visit onto this one."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from twin.networks.blocks import Conv3d


class TemporalAlignment(nn.Module):
    """Predicts offsets, in feature voxels along (x, y, z), from two visits' normalised features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width // 4
        last = Conv3d(hidden, 3, 3, padding=1)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        self.layers = nn.Sequential(
            Conv3d(2 * width, hidden, 3, padding=1),
            nn.ReLU(inplace=True),
            Conv3d(hidden, hidden, 3, padding=1),
            nn.ReLU(inplace=True),
            last,
        )

    def forward(self, features: Tensor, previous: Tensor) -> Tensor:
        return self.layers(torch.cat([features, previous], dim=1)).float()


def warp_volume(volume: Tensor, offsets: Tensor) -> Tensor:
    """Read a volume of any resolution trilinearly at x + offsets(x)."""
    size = volume.shape[2:]
    shift = offsets * (2 / offsets.new_tensor(offsets.shape[2:])).view(1, 3, 1, 1, 1)
    shift = functional.interpolate(shift, size, mode="trilinear")
    axes = [(2 * torch.arange(n, device=volume.device) + 1) / n - 1 for n in size]
    points = torch.stack(torch.meshgrid(*axes, indexing="ij")) + shift
    sampling = points.flip(1).permute(0, 2, 3, 4, 1)  # grid_sample takes (z, y, x)
    return functional.grid_sample(
        volume.float(), sampling, padding_mode="border", align_corners=False
    )
