"""The progression gate's activation map, read from a visit's memory without torch."""

import numpy as np

from twin.core.boxes import paste_into_zeros
from twin.core.scan import Memory


def extract_gate_map(memory: Memory, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the gate on the twin's grid of `shape`, constant per token. None at a first visit."""
    if not {"gate", "labels", "corner"} <= memory.keys():
        return None
    gate, size = memory["gate"].astype(np.float32), memory["labels"].shape
    for axis in range(3):
        gate = gate.repeat(size[axis] // gate.shape[axis], axis)
    corner = memory["corner"].tolist()
    return paste_into_zeros(
        gate, tuple(slice(start, start + n) for start, n in zip(corner, size, strict=True)), shape
    )
