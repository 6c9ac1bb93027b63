"""Training batches, built ahead of the step that uses them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

PREFETCHED_BATCHES = 2


class Batch(NamedTuple):
    """A task's tensors, and the names of the visits that they came from."""

    tensors: tuple[Tensor, ...]
    cases: tuple[str, ...]


class Task(Protocol):
    """What a network is trained on."""

    def build_batch(
        self, patch_count: int, size: int, rng: np.random.Generator, device: torch.device
    ) -> Batch:
        """Return `patch_count` patches of `size` voxels on `device`, drawn from `rng` alone."""
        ...

    def compute_loss(self, network: nn.Module, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        """Return the weighted loss terms, by name."""
        ...


def stack_examples(examples: list[Batch], dim: int = 0) -> Batch:
    """Stack the examples' tensors along a new axis `dim`."""
    parts = zip(*(example.tensors for example in examples), strict=True)
    cases = sorted({case for example in examples for case in example.cases})
    return Batch(tuple(torch.stack(part, dim) for part in parts), tuple(cases))


def prefetch_batches(
    build_batch: Callable[[int], Batch], steps: Iterable[int], device: torch.device
) -> Iterator[Batch]:
    """Yield `build_batch(step)` for each step, from a thread that works ahead of the consumer.

    On CUDA the thread has a stream of its own, so augmentation overlaps the network's kernels.
    """
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def build_on_stream(step: int) -> Batch:
        with torch.cuda.stream(stream):
            batch = build_batch(step)
        if stream is not None:
            stream.synchronize()
            for tensor in batch.tensors:  # or the allocator would reuse them while still in use
                tensor.record_stream(torch.cuda.default_stream(device))
        return batch

    with ThreadPoolExecutor(max_workers=1) as pool:
        pending = deque[Future[Batch]]()
        for step in steps:
            pending.append(pool.submit(build_on_stream, step))
            if len(pending) > PREFETCHED_BATCHES:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
