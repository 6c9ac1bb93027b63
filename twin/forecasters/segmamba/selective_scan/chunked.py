"""The selective scan in plain torch, for any device: parallel in a chunk, serial across them."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from twin.forecasters.segmamba.selective_scan.reference import ScanOperands

DEFAULT_CHUNK_LENGTH = 1024


def run_chunked_scan(operands: ScanOperands, chunk_length: int = DEFAULT_CHUNK_LENGTH) -> Tensor:
    """Return the (batch, length, channels) output, scanning `chunk_length` positions at a time."""
    u, delta, A, B, C, D, delta_bias = operands
    steps = F.softplus(delta + delta_bias)
    state = u.new_zeros(len(u), *A.shape)
    outputs = []
    for chunk in zip(*(x.split(chunk_length, dim=1) for x in (u, steps, B, C)), strict=True):
        # Backward recomputes each chunk, so only the states between chunks are kept.
        y, state = checkpoint(
            _scan_chunk, state, A, *chunk, use_reentrant=False, preserve_rng_state=False
        )
        outputs.append(y)
    return torch.cat(outputs, dim=1) + D * u


def _scan_chunk(
    state: Tensor, A: Tensor, u: Tensor, steps: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """Compose the affine maps h -> decay h + drive by recursive doubling.

    Decays are only multiplied. The shorter formulation, which divides by their cumulative product,
    overflows if any step is large.
    """
    decay = torch.exp(steps[..., None] * A)
    drive = (steps * u)[..., None] * B[:, :, None]
    span = 1
    while span < u.shape[1]:
        composed_drive = torch.addcmul(drive[:, span:], decay[:, span:], drive[:, :-span])
        drive = torch.cat([drive[:, :span], composed_drive], dim=1)
        decay = torch.cat([decay[:, :span], decay[:, span:] * decay[:, :-span]], dim=1)
        span *= 2
    states = torch.addcmul(drive, decay, state[:, None])
    # The copy releases the memory of the chunk's other states.
    return (states * C[:, :, None]).sum(dim=-1), states[:, -1].clone()
