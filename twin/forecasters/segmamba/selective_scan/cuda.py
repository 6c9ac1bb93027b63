"""The selective scan on CUDA, through the optional mamba-ssm package."""

import warnings
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from twin.forecasters.segmamba.selective_scan.reference import ScanOperands, run_reference_scan


def run_mamba_ssm_scan(operands: ScanOperands) -> Tensor:
    """Return the (batch, length, channels) output, computed by mamba-ssm's CUDA kernel."""
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    u, delta, A, B, C, D, delta_bias = operands
    u, delta, B, C = (x.transpose(1, 2).contiguous() for x in (u, delta, B, C))
    y = selective_scan_fn(u, delta, A, B, C, D, delta_bias=delta_bias, delta_softplus=True)
    return y.transpose(1, 2)


@cache
def is_mamba_ssm_usable(device: torch.device) -> bool:
    """Return whether mamba-ssm is installed and matches the reference scan on `device`.

    The check runs a scan, because a build for another torch or GPU can import and then fail.
    """
    if find_spec("mamba_ssm") is None:
        return False
    sequence = torch.linspace(-1, 1, 32, device=device).reshape(1, 8, 4)
    ones = torch.ones(4, device=device)
    probe = ScanOperands(sequence, sequence, -ones.repeat(4, 1), sequence, sequence, ones, ones)
    try:
        torch.testing.assert_close(
            run_mamba_ssm_scan(probe), run_reference_scan(probe), atol=1e-3, rtol=0
        )
    except Exception as error:
        warnings.warn(
            f"mamba-ssm is installed but fails on {device} ({error}). The slower portable scan "
            "is used instead. To restore speed, reinstall mamba-ssm against this torch version: "
            "MAMBA_KEEP_CUDA_BUILD=TRUE pip install --no-build-isolation mamba-ssm",
            stacklevel=2,
        )
        return False
    return True
