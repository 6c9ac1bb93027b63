"""The selective scan on CPU: Numba kernels behind autograd, on as many threads as torch may use."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from twin.forecasters.segmamba.selective_scan.kernels import (
    CHUNK_LENGTH,
    ArrayTuple,
    scan_backward,
    scan_forward,
)
from twin.forecasters.segmamba.selective_scan.reference import ScanOperands
from twin.forecasters.segmamba.selective_scan.simd import LANE_COUNT

# This is about 2 ms of work, below which the cost of starting a thread dominates.
MIN_VALUES_PER_THREAD = 2**19


def run_numba_scan(operands: ScanOperands) -> Tensor:
    """Return the differentiable (batch, length, channels) output of the scan.

    Raises:
        ValueError: An operand is not float32, or its shape is inconsistent with `u` and `A`.
    """
    _validate_operands(operands)
    u, delta, A, B, C, D, delta_bias = operands
    channels = u.shape[-1]
    A = A.T
    if padding := -channels % LANE_COUNT:
        u, delta, A, D, delta_bias = (F.pad(x, (0, padding)) for x in (u, delta, A, D, delta_bias))
    y = _ScanFunction.apply(*(x.contiguous() for x in (u, delta, A, B, C, D, delta_bias)))
    return y[..., :channels] if padding else y


def _validate_operands(operands: ScanOperands) -> None:
    """Check every shape and dtype, because the kernels do no bounds checking."""
    batch, length, channels = operands.u.shape
    state_count = operands.A.shape[-1]
    channel_shape, state_shape = (batch, length, channels), (batch, length, state_count)
    shapes = (
        channel_shape,
        channel_shape,
        (channels, state_count),
        state_shape,
        state_shape,
        (channels,),
        (channels,),
    )
    for name, operand, shape in zip(operands._fields, operands, shapes, strict=True):
        if operand.shape != shape or operand.dtype != torch.float32:
            raise ValueError(
                f"{name} must be float32 of shape {shape}; "
                f"got {operand.dtype} of shape {tuple(operand.shape)}."
            )


class _ScanTask(NamedTuple):
    """A contiguous range of channels in one sequence of the batch."""

    sample_index: int
    partition_index: int
    channel_start: int
    channel_stop: int


class _ThreadPlan:
    """Partitions a scan among threads that exist for one call.

    Numba's thread pools would outlive the call. Depending on the platform, they busy-wait in
    competition with torch's pool, abort after a fork, or abort on concurrent calls.
    """

    def __init__(self, u: Tensor) -> None:
        batch, _, channels = u.shape
        vector_count = channels // LANE_COUNT
        self.thread_count = max(1, min(torch.get_num_threads(), u.numel() // MIN_VALUES_PER_THREAD))
        self.partition_count = min(
            vector_count, self.thread_count // math.gcd(batch, self.thread_count)
        )
        boundaries = [
            LANE_COUNT * (vector_count * partition_index // self.partition_count)
            for partition_index in range(self.partition_count + 1)
        ]
        self.tasks = [
            _ScanTask(
                sample_index,
                partition_index,
                boundaries[partition_index],
                boundaries[partition_index + 1],
            )
            for sample_index in range(batch)
            for partition_index in range(self.partition_count)
        ]

    def run_tasks(self, run_task: Callable[[_ScanTask], None]) -> None:
        if self.thread_count == 1:
            for task in self.tasks:
                run_task(task)
            return
        with ThreadPoolExecutor(self.thread_count) as pool:
            list(pool.map(run_task, self.tasks))


class _ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> Tensor:
        u, _, A, *_ = operands
        batch, length, _ = u.shape
        y = _allocate_aligned_like(u)
        checkpoints = u.new_empty(batch, math.ceil(length / CHUNK_LENGTH), *A.shape)

        def run_task(task: _ScanTask) -> None:
            outputs = _to_numpy_arrays(y[task.sample_index], checkpoints[task.sample_index])
            scan_forward(
                _select_sample(operands, task.sample_index),
                *outputs,
                task.channel_start,
                task.channel_stop,
            )

        _ThreadPlan(u).run_tasks(run_task)
        ctx.save_for_backward(checkpoints, *operands)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, ...]:
        checkpoints, *operands = ctx.saved_tensors
        u, delta, A, B, C, D, delta_bias = operands
        plan = _ThreadPlan(u)
        grad_y = grad_y.contiguous()
        grad_u, grad_delta = _allocate_aligned_like(u), _allocate_aligned_like(delta)
        # Each task accumulates into a private buffer, which avoids data races.
        grad_B, grad_C = (x.new_zeros(plan.partition_count, *x.shape) for x in (B, C))
        grad_A, grad_D, grad_bias = (
            x.new_zeros(plan.partition_count, len(u), *x.shape) for x in (A, D, delta_bias)
        )

        def run_task(task: _ScanTask) -> None:
            sample_index, partition_index, channel_start, channel_stop = task
            sums = (
                x[partition_index, sample_index]
                for x in (grad_A, grad_B, grad_C, grad_D, grad_bias)
            )
            gradients = _to_numpy_arrays(grad_u[sample_index], grad_delta[sample_index], *sums)
            saved = _to_numpy_arrays(checkpoints[sample_index], grad_y[sample_index])
            scan_backward(
                _select_sample(tuple(operands), sample_index),
                *saved,
                gradients,
                channel_start,
                channel_stop,
            )

        plan.run_tasks(run_task)
        grad_B, grad_C = (x.sum(dim=0) for x in (grad_B, grad_C))
        grad_A, grad_D, grad_bias = (x.sum(dim=(0, 1)) for x in (grad_A, grad_D, grad_bias))
        return grad_u, grad_delta, grad_A, grad_B, grad_C, grad_D, grad_bias


def _allocate_aligned_like(tensor: Tensor) -> Tensor:
    """Return an uninitialised tensor with the shape of `tensor`, aligned to a cache line.

    NumPy allocates huge pages. With torch's allocator, page faults take as long as the scan.
    """
    buffer = np.empty(tensor.numel() + LANE_COUNT, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % LANE_COUNT
    return torch.from_numpy(buffer[start : start + tensor.numel()].reshape(tensor.shape))


def _select_sample(operands: tuple[Tensor, ...], sample_index: int) -> ArrayTuple:
    u, delta, A, B, C, D, delta_bias = _to_numpy_arrays(*operands)
    return u[sample_index], delta[sample_index], A, B[sample_index], C[sample_index], D, delta_bias


def _to_numpy_arrays(*tensors: Tensor) -> ArrayTuple:
    return tuple(tensor.detach().numpy() for tensor in tensors)
