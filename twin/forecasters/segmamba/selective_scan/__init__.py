"""The selective scan: one differentiable operation, with a back end for each kind of device."""

from collections.abc import Callable

import torch
from torch import Tensor

from twin.forecasters.segmamba.selective_scan.chunked import run_chunked_scan
from twin.forecasters.segmamba.selective_scan.cuda import is_mamba_ssm_usable, run_mamba_ssm_scan
from twin.forecasters.segmamba.selective_scan.reference import ScanOperands

ScanBackend = Callable[[ScanOperands], Tensor]


def selective_scan(operands: ScanOperands) -> Tensor:
    """Return y, with the shape of `u`, in float32.

    A long recurrence accumulates too much error in half precision.
    """
    device = operands.u.device
    with torch.autocast(device.type, enabled=False):
        return select_backend(device)(ScanOperands(*(operand.float() for operand in operands)))


def select_backend(device: torch.device) -> ScanBackend:
    """Return the fastest scan implementation that works on `device`."""
    if device.type == "cpu":
        # The import is local so that other devices do not load Numba.
        from twin.forecasters.segmamba.selective_scan.cpu import run_numba_scan

        return run_numba_scan
    if device.type == "cuda" and is_mamba_ssm_usable(device):
        return run_mamba_ssm_scan
    return run_chunked_scan
