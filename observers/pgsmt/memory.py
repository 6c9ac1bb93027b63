"""Progression-aware temporal memory (PATM): a few slots that summarise every earlier visit."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class MemoryOutput(NamedTuple):
    tokens: Tensor
    slots: Tensor
    gate: Tensor


class ProgressionMemory(nn.Module):
    """With tokens T, slots M and the change D since the last visit:

        R = attention(T, M)        P = sigmoid(w |D|) GELU(W D + b)
        U = attention(M, R + P)    M' = a M + (1 - a) U

    and the tokens go on as T + R + P. The gate `a` is learned, from M and U.
    """

    def __init__(self, width: int, slots: int, heads: int) -> None:
        super().__init__()
        self.first_slots = nn.Parameter(0.5 * torch.randn(slots, width))
        self.read = nn.MultiheadAttention(width, heads, batch_first=True)
        self.progression = nn.Linear(width, width)
        self.sensitivity = nn.Parameter(torch.tensor(width**-0.5))
        self.pool = nn.MultiheadAttention(width, heads, batch_first=True)
        self.retention = nn.Linear(2 * width, 1)

    def forward(self, tokens: Tensor, change: Tensor | None, slots: Tensor | None) -> MemoryOutput:
        """`change` and `slots` are None at a patient's first visit, where P is zero."""
        if slots is None:
            slots = self.first_slots.expand(len(tokens), -1, -1)
        update = self.read(tokens, slots, slots, need_weights=False)[0]
        gate = torch.zeros_like(tokens[..., :1])
        if change is not None:
            gate = torch.sigmoid(self.sensitivity * change.norm(dim=-1, keepdim=True))
            update = update + gate * functional.gelu(self.progression(change))
        # Normalised, so that the slots stay bounded over far more visits than training shows.
        pooled = self.pool(slots, update, update, need_weights=False)[0]
        pooled = functional.layer_norm(pooled.float(), pooled.shape[-1:])
        retention = torch.sigmoid(self.retention(torch.cat([slots, pooled], dim=-1)))
        return MemoryOutput(tokens + update, retention * slots + (1 - retention) * pooled, gate)
