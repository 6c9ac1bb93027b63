"""The selective scan's operands, and the reference loop that every back end must match."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class ScanOperands(NamedTuple):
    """The operands in Mamba's notation, with channels last.

    From h = 0, for each position t:

        step = softplus(delta[t] + delta_bias)
        h    = exp(step A) h + step B[t] u[t]
        y[t] = C[t] . h + D u[t]
    """

    u: Tensor  # (batch, length, channels)
    delta: Tensor  # (batch, length, channels)
    A: Tensor  # (channels, states), never positive
    B: Tensor  # (batch, length, states)
    C: Tensor  # (batch, length, states)
    D: Tensor  # (channels,)
    delta_bias: Tensor  # (channels,)


def run_reference_scan(operands: ScanOperands) -> Tensor:
    """Evaluate the recurrence one position at a time. It is slow, and serves as an oracle."""
    u, delta, A, B, C, D, delta_bias = operands
    steps = F.softplus(delta + delta_bias)
    state = u.new_zeros(len(u), *A.shape)
    y = torch.empty_like(u)
    for t in range(u.shape[1]):
        step = steps[:, t, :, None]
        state = torch.exp(step * A) * state + step * u[:, t, :, None] * B[:, t, None]
        y[:, t] = (state * C[:, t, None]).sum(dim=-1)
    return y + D * u
