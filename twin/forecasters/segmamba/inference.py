"""Encode the network's input, run it on each window of a state, and decode its output."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from twin.core.boxes import crop_with_padding
from twin.core.state import Proposal, State
from twin.forecasters.segmamba.network import SegMamba, SegMambaConfig
from twin.forecasters.segmamba.public_checkpoint import load_public_checkpoint
from twin.forecasters.segmamba.windows import plan_windows
from twin.networks.checkpoint import Checkpoint
from twin.networks.inputs import stack_mri_channels
from twin.networks.runtime import prepare_for_inference

DAYS_SCALE = 180
PROXY_CHANNEL, DAYS_CHANNEL = 4, 6


def stack_input_channels(mri: Tensor, proxy: Tensor, cavity: Tensor, days: int) -> Tensor:
    """Return a window's (7, X, Y, Z) input: T1c, T1n, FLAIR, T2w, proxy, cavity, days / 180.

    `mri` has shape (4, X, Y, Z); `proxy` and `cavity` have shape (X, Y, Z).
    """
    interval = torch.full_like(proxy, days / DAYS_SCALE)
    maps = (x[..., None] for x in (proxy, cavity.to(proxy.dtype), interval))
    # The memory layout is channels-last.
    return torch.cat([mri.permute(1, 2, 3, 0), *maps], dim=-1).permute(3, 0, 1, 2)


def decode_output(output: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Decode the raw (batch, 2, X, Y, Z) `output` for the (batch, 7, X, Y, Z) `inputs`.

    Returns:
        The proposal clip(p + q v days / 180, 0, 1), the change probability q and the rate q v, each
        of shape (batch, X, Y, Z).
    """
    # Sigmoid and tanh are several times slower on strided tensors.
    output = output.contiguous()
    probability = output[:, 1].sigmoid()
    rate = probability * output[:, 0].tanh()
    proposal = (inputs[:, PROXY_CHANNEL] + rate * inputs[:, DAYS_CHANNEL]).clamp(0, 1)
    return proposal, probability, rate


@lru_cache(maxsize=2)
def load_network(checkpoint: Checkpoint, _fingerprint: str) -> SegMamba:
    """Return the network of `checkpoint`, ready for inference. `_fingerprint` keys the cache."""
    if checkpoint.card is None:
        return prepare_for_inference(load_public_checkpoint(checkpoint.path))
    network = SegMamba(SegMambaConfig.model_validate(checkpoint.card.config))
    checkpoint.load_into(network)
    return prepare_for_inference(network)


def predict_proposal(checkpoint: Checkpoint, state: State, days: int) -> Proposal:
    """Return the proposal after `days`. The proxy is unchanged outside the inference windows."""
    network = load_network(checkpoint, checkpoint.info.fingerprint)
    images = state.anchor.scan.images
    proxy, probability = state.proxy.copy(), np.zeros(state.grid.shape, dtype=np.float32)
    for window in plan_windows(state):
        mri = torch.from_numpy(stack_mri_channels(images, window.box)).permute(3, 0, 1, 2)
        maps = (
            torch.from_numpy(crop_with_padding(x, window.box))
            for x in (state.proxy, state.anchor.cavity)
        )
        inputs = stack_input_channels(mri, next(maps), next(maps), days)[None].to(
            network.head.weight.device
        )
        with torch.inference_mode():
            outputs = decode_output(network(inputs), inputs)
        for destination, window_output in zip((proxy, probability), outputs[:2], strict=True):
            destination[window.output_box] = window_output[0][window.local_output_box].cpu().numpy()
    return Proposal(state.grid, days, proxy, probability)
