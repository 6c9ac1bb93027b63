"""Device selection and inference preparation for the networks."""

import os
from itertools import pairwise

import torch
from torch import nn

from twin.core.errors import InputError


def select_device() -> torch.device:
    """Return the device in `TWIN_DEVICE` if it is set, else CUDA if available, else the CPU.

    Raises:
        InputError: If torch cannot allocate a tensor on the device.
    """
    device_name = os.environ.get("TWIN_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device_name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"TWIN_DEVICE={device_name} is not usable here. Unset it, or use cpu."
        ) from error


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively, without emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def prepare_for_inference[N: nn.Module](network: N) -> N:
    """Fold batch norms, freeze `network` in evaluation mode and move it to the device, in place."""
    for module in list(network.eval().modules()):
        _fold_batch_norms(module)
    return network.requires_grad_(False).to(select_device())


def _fold_batch_norms(module: nn.Module) -> None:
    """Fuse each batch norm into the preceding convolution, which saves a pass over the volume.

    This requires that a convolution and a norm declared consecutively also run in that order.
    """
    for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
        if isinstance(conv, nn.Conv3d) and isinstance(norm, nn.BatchNorm3d):
            setattr(module, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
            setattr(module, norm_name, nn.Identity())
