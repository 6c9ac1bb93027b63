"""Run the network on a scan, and carry its temporal context in a `Memory`.

The network runs on the original and the mirrored brain, and the two views' logits are averaged.
Each view keeps its own slots and features. Both share the labels.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twin.core.boxes import bounding_box, crop_with_padding, get_box_shape, paste_into_zeros
from twin.core.grid import Box
from twin.core.labels import Segmentation
from twin.core.scan import Memory, Scan
from twin.networks.checkpoint import Checkpoint
from twin.networks.inputs import stack_mri_channels
from twin.networks.runtime import prepare_for_inference
from twin.observers.pgsmt.network import (
    CLASS_COUNT,
    CoarseDecoding,
    MemoryReadout,
    Pgsmt,
    PgsmtConfig,
    TemporalContext,
)
from twin.observers.pgsmt.postprocessing import convert_logits_to_labels
from twin.observers.pgsmt.sliding_window import crop_volume, run_windows

TEST_TIME_VIEWS = ("plain", "mirrored")
# The finest levels run on the box around the detector cells above this logit, a probability of 5%.
CANDIDATE_LOGIT = -3.0
CANDIDATE_MARGIN_CELLS = 3


class _NetworkInput(NamedTuple):
    """`images` is (1, sequence, x, y, z), and covers `box` of the twin's grid."""

    network: Pgsmt
    box: Box
    images: Tensor


@torch.inference_mode()
def segment_scan(checkpoint: Checkpoint, scan: Scan, memory: Memory) -> tuple[np.ndarray, Memory]:
    """Return uint8 labels on the scan's grid, and the memory for the next visit."""
    network, box, images = _prepare_input(checkpoint, scan)
    next_memory: dict[str, np.ndarray] = {}
    decodings, logits = {}, {}
    for view in TEST_TIME_VIEWS:
        inputs = _orient_volume(images, view), _load_context(memory, view, box, network)
        if network.config.window_size:
            logits[view], features, readout = run_windows(network, *inputs)
        else:
            decodings[view], features, readout = network.run_coarse_levels(*inputs)
        next_memory |= _serialise_view(view, features, readout)
    labels = _merge_views(logits) if logits else _decode_candidates(network, decodings, images)
    labels *= images[0].any(dim=0).cpu().numpy()  # nothing lies outside the brain
    return paste_into_zeros(labels, box, scan.grid.shape), next_memory | _serialise_labels(
        labels, box
    )


@torch.inference_mode()
def update_memory(
    checkpoint: Checkpoint, scan: Scan, segmentation: Segmentation, memory: Memory
) -> Memory:
    """Return the memory for the next visit, given this visit's labels."""
    network, box, images = _prepare_input(checkpoint, scan)
    next_memory: dict[str, np.ndarray] = {}
    for view in TEST_TIME_VIEWS:
        oriented, context = _orient_volume(images, view), _load_context(memory, view, box, network)
        if network.config.window_size:
            _, features, readout = run_windows(network, oriented, context)
        else:
            features = network.encode_images(oriented)[-1]
            readout = network.read_memory(features, context)
        next_memory |= _serialise_view(view, features, readout)
    labels = crop_with_padding(segmentation.labels, box)
    if segmentation.partial:  # what the scheme leaves unlabelled may still be tumour
        labels[labels == 0] = CLASS_COUNT
    return next_memory | _serialise_labels(labels, box)


def _decode_candidates(
    network: Pgsmt, decodings: dict[str, CoarseDecoding], images: Tensor
) -> np.ndarray:
    cell_shape = decodings["plain"].features.shape[2:]
    candidates: np.ndarray = np.ones(cell_shape, bool)
    if network.detector is not None:
        scores = [_orient_volume(network.detector(d.features), v) for v, d in decodings.items()]
        candidates = (torch.maximum(*scores)[0, 0] > CANDIDATE_LOGIT).cpu().numpy()
    cells = bounding_box(candidates, margin=CANDIDATE_MARGIN_CELLS)
    if cells is None:
        return np.zeros(images.shape[2:], np.uint8)

    def scale_box(volume: Tensor) -> Box:
        factor = volume.shape[2] // cell_shape[0]
        return tuple(slice(factor * side.start, factor * side.stop) for side in cells)

    def crop_view(volume: Tensor, view: str) -> Tensor:
        return _orient_volume(crop_volume(_orient_volume(volume, view), scale_box(volume)), view)

    logits = {}
    for view, decoding in decodings.items():
        cropped = CoarseDecoding(*(crop_view(volume, view) for volume in decoding))
        view_images = _orient_volume(crop_volume(images, scale_box(images)), view)
        logits[view] = network.decode_fine(cropped, view_images)
    return paste_into_zeros(_merge_views(logits), scale_box(images), images.shape[2:])


def _merge_views(logits_by_view: dict[str, Tensor]) -> np.ndarray:
    plain, mirrored = (_orient_volume(logits_by_view[view], view) for view in TEST_TIME_VIEWS)
    return convert_logits_to_labels(plain.lerp_(mirrored, 0.5)[0])


@lru_cache(maxsize=2)
def _load_network(checkpoint: Checkpoint, _fingerprint: str) -> Pgsmt:
    assert checkpoint.card is not None
    network = Pgsmt(PgsmtConfig.model_validate(checkpoint.card.config))
    checkpoint.load_into(network)
    return prepare_for_inference(network)


def _prepare_input(checkpoint: Checkpoint, scan: Scan) -> _NetworkInput:
    network = _load_network(checkpoint, checkpoint.info.fingerprint)
    box = _compute_token_box(scan, network.config.stride)
    images = torch.from_numpy(stack_mri_channels(scan.images, box)).to(network.head.weight.device)
    return _NetworkInput(network, box, images[None].permute(0, 4, 1, 2, 3))


def _compute_token_box(scan: Scan, stride: int) -> Box:
    """Return the brain's box in whole tokens. Tokens are fixed in the world, for all visits."""
    brain = bounding_box(*scan.images.values())
    assert brain is not None
    origin = np.floor(scan.grid.affine[:3, 3] + 0.01).astype(int).tolist()
    return tuple(
        slice(side.start - (side.start + shift) % stride, side.stop + -(side.stop + shift) % stride)
        for side, shift in zip(brain, origin, strict=True)
    )


def _orient_volume(volume: Tensor, view: str) -> Tensor:
    """Convert a volume from the twin's orientation to that of `view`, or back."""
    return volume.flip(-3) if view == "mirrored" else volume


def _serialise_view(view: str, features: Tensor, readout: MemoryReadout) -> dict[str, np.ndarray]:
    memory = {
        f"{view}_slots": readout.slots[0].float(),
        f"{view}_features": _orient_volume(features, view)[0].permute(1, 2, 3, 0).half(),
    }
    if view == "plain" and readout.offsets is not None:
        memory["gate"] = readout.gate[0, 0].float()  # for reports; the next visit does not use it
    return {name: tensor.cpu().numpy() for name, tensor in memory.items()}


def _serialise_labels(labels: np.ndarray, box: Box) -> dict[str, np.ndarray]:
    return {"labels": labels, "corner": np.array([side.start for side in box])}


def _load_context(memory: Memory, view: str, box: Box, network: Pgsmt) -> TemporalContext | None:
    """Return the context over this visit's box, which may differ from the last by whole tokens."""
    if not memory:
        return None
    device = network.head.weight.device
    starts = np.array([side.start for side in box]) - memory["corner"]

    def crop_to_box(array: np.ndarray, stride: int) -> Tensor:
        sides = zip(starts // stride, np.array(get_box_shape(box)) // stride, strict=True)
        cropped = crop_with_padding(
            array, tuple(slice(start, start + size) for start, size in sides)
        )
        return torch.from_numpy(cropped).to(device)[None]

    features = crop_to_box(memory[f"{view}_features"], network.config.stride).permute(0, 4, 1, 2, 3)
    return TemporalContext(
        slots=torch.tensor(memory[f"{view}_slots"], device=device)[None],
        features=_orient_volume(features.float(), view),
        labels=_orient_volume(crop_to_box(memory["labels"], 1), view),
    )
