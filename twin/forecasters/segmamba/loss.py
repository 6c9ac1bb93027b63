"""The forecaster's loss: change-weighted L1 + 0.5 Dice + 0.5 velocity + 0.1 BCE + stability."""

from torch import Tensor
from torch.nn import functional

from twin.core.proxy import CHANGE_THRESHOLD
from twin.forecasters.segmamba.inference import DAYS_CHANNEL, PROXY_CHANNEL, decode_output

CHANGED_VOXEL_WEIGHT = 3.0


def compute_forecast_loss(output: Tensor, inputs: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Return the weighted loss terms by name.

    Args:
        output: The raw (batch, 2, X, Y, Z) network output.
        inputs: The (batch, 7, X, Y, Z) network input.
        target: The (batch, X, Y, Z) proxy of the later visit.
    """
    proposal, _, rate = decode_output(output, inputs)
    source = inputs[:, PROXY_CHANNEL]
    changed = ((target - source).abs() >= CHANGE_THRESHOLD).float()
    weight = 1 + (CHANGED_VOXEL_WEIGHT - 1) * changed
    true_rate = ((target - source) / inputs[:, DAYS_CHANNEL]).clamp(-1, 1)
    spatial_axes = (1, 2, 3)
    dice = (2 * (proposal * target).sum(spatial_axes) + 1) / (
        (proposal.square() + target.square()).sum(spatial_axes) + 1
    )
    stable = 1 - changed
    return {
        "l1": (weight * (proposal - target).abs()).mean(),
        "dice": 0.5 * (1 - dice).mean(),
        "velocity": 0.5 * (weight * (rate - true_rate).abs()).mean(),
        "change": 0.1 * functional.binary_cross_entropy_with_logits(output[:, 1], changed),
        "stable": (stable * (proposal - source).abs()).sum() / stable.sum().clamp(min=1),
    }
