"""Numba kernels for the selective scan of one sequence, sixteen channels at a time.

They never materialise the (length, channels, states) tensor. The forward pass saves the state at
the start of each chunk, and the backward pass recomputes one chunk at a time from those
checkpoints, within the CPU cache.

Arrays are contiguous float32. `A` has shape (states, channels), and the channel count is a multiple
of `LANE_COUNT`. Each call covers the channels in [`channel_start`, `channel_stop`), so threads can
write to the same output arrays.
"""

import numpy as np

from twin.core.jit import compile_kernel
from twin.forecasters.segmamba.selective_scan.simd import (
    LANE_COUNT,
    LOG2_E,
    accumulate_lanes,
    allocate_aligned_zeros,
    compile_inline,
    compute_exp2,
    compute_softplus,
    fill_lanes,
    load_lanes,
    prefetch_lanes,
    store_lanes,
    sum_lanes,
)

CHUNK_LENGTH = 64

ArrayTuple = tuple[np.ndarray, ...]


@compile_inline
def _write_steps(
    steps: np.ndarray,
    delta: np.ndarray,
    bias: np.ndarray,
    positions: range,
    channel_start: int,
    channel_stop: int,
) -> None:
    """Write softplus(delta + bias) to `steps`. Inside the recurrence it would stall the CPU."""
    for t in positions:
        for c in range(channel_start, channel_stop, LANE_COUNT):
            store_lanes(
                steps, (t, c), compute_softplus(load_lanes(delta, (t, c)) + load_lanes(bias, (c,)))
            )


@compile_kernel()
def scan_forward(
    operands: ArrayTuple,
    y: np.ndarray,
    checkpoints: np.ndarray,
    channel_start: int,
    channel_stop: int,
) -> None:
    """Fill `y`, of shape (length, channels), and `checkpoints`, (chunks, states, channels)."""
    u, delta, A, B, C, D, delta_bias = operands
    length, state_count = B.shape
    state = allocate_aligned_zeros(A.shape)
    steps = y  # Each element is read before it is overwritten.

    for chunk in range(len(checkpoints)):
        positions = range(chunk * CHUNK_LENGTH, min((chunk + 1) * CHUNK_LENGTH, length))
        _write_steps(steps, delta, delta_bias, positions, channel_start, channel_stop)
        for n in range(state_count):
            for c in range(channel_start, channel_stop, LANE_COUNT):
                store_lanes(checkpoints, (chunk, n, c), load_lanes(state, (n, c)))
        for t in positions:
            for c in range(channel_start, channel_stop, LANE_COUNT):
                # Each thread reads part of a row, which the hardware prefetcher predicts poorly.
                prefetch_lanes(delta, (t + CHUNK_LENGTH, c))
                prefetch_lanes(u, (t + CHUNK_LENGTH, c))
                prefetch_lanes(y, (t + CHUNK_LENGTH, c))
                step = load_lanes(steps, (t, c))
                drive = step * load_lanes(u, (t, c))
                output = load_lanes(D, (c,)) * load_lanes(u, (t, c))
                for n in range(state_count):
                    decay = compute_exp2(step * LOG2_E * load_lanes(A, (n, c)))
                    h = decay * load_lanes(state, (n, c)) + drive * B[t, n]
                    store_lanes(state, (n, c), h)
                    output += h * C[t, n]
                store_lanes(y, (t, c), output)


@compile_kernel()
def scan_backward(
    operands: ArrayTuple,
    checkpoints: np.ndarray,
    grad_y: np.ndarray,
    gradients: ArrayTuple,
    channel_start: int,
    channel_stop: int,
) -> None:
    """Fill the gradients of `u` and `delta`, and add to those of the other operands."""
    u, delta, A, B, C, D, delta_bias = operands
    grad_u, grad_delta, grad_A, grad_B, grad_C, grad_D, grad_bias = gradients
    length, state_count = B.shape
    grad_state = allocate_aligned_zeros(A.shape)
    steps = grad_delta  # Each element is read before it is overwritten.
    decays = allocate_aligned_zeros((CHUNK_LENGTH, state_count, LANE_COUNT))
    history = allocate_aligned_zeros((CHUNK_LENGTH + 1, state_count, LANE_COUNT))
    # All channels contribute to B and C. The slow cross-lane sum is deferred to the chunk's end.
    lane_grad_B = allocate_aligned_zeros((CHUNK_LENGTH, state_count, LANE_COUNT))
    lane_grad_C = allocate_aligned_zeros((CHUNK_LENGTH, state_count, LANE_COUNT))

    for chunk in range(len(checkpoints) - 1, -1, -1):
        start = chunk * CHUNK_LENGTH
        position_count = min(CHUNK_LENGTH, length - start)
        _write_steps(
            steps,
            delta,
            delta_bias,
            range(start, start + position_count),
            channel_start,
            channel_stop,
        )
        for c in range(channel_start, channel_stop, LANE_COUNT):
            for n in range(state_count):
                store_lanes(history, (0, n, 0), load_lanes(checkpoints, (chunk, n, c)))
            for i in range(position_count):
                t = start + i
                step = load_lanes(steps, (t, c))
                drive = step * load_lanes(u, (t, c))
                for n in range(state_count):
                    decay = compute_exp2(step * LOG2_E * load_lanes(A, (n, c)))
                    h = decay * load_lanes(history, (i, n, 0)) + drive * B[t, n]
                    store_lanes(decays, (i, n, 0), decay)
                    store_lanes(history, (i + 1, n, 0), h)

            for i in range(position_count - 1, -1, -1):
                t = start + i
                step, u_t, grad_y_t = (
                    load_lanes(steps, (t, c)),
                    load_lanes(u, (t, c)),
                    load_lanes(grad_y, (t, c)),
                )
                grad_drive, grad_step = fill_lanes(0.0), fill_lanes(0.0)
                for n in range(state_count):
                    grad_h = load_lanes(grad_state, (n, c)) + grad_y_t * C[t, n]
                    grad_previous_h = grad_h * load_lanes(decays, (i, n, 0))
                    grad_exponent = grad_previous_h * load_lanes(history, (i, n, 0))
                    grad_drive += grad_h * B[t, n]
                    grad_step += grad_exponent * load_lanes(A, (n, c))
                    store_lanes(grad_state, (n, c), grad_previous_h)
                    accumulate_lanes(grad_A, (n, c), grad_exponent * step)
                    accumulate_lanes(lane_grad_B, (i, n, 0), grad_h * (step * u_t))
                    accumulate_lanes(
                        lane_grad_C, (i, n, 0), grad_y_t * load_lanes(history, (i + 1, n, 0))
                    )
                # The slope of softplus at x is exp(x - softplus(x)).
                slope = compute_exp2(
                    (load_lanes(delta, (t, c)) + load_lanes(delta_bias, (c,)) - step) * LOG2_E
                )
                grad_delta_t = (grad_step + grad_drive * u_t) * slope
                store_lanes(grad_u, (t, c), grad_drive * step + grad_y_t * load_lanes(D, (c,)))
                store_lanes(grad_delta, (t, c), grad_delta_t)
                accumulate_lanes(grad_D, (c,), grad_y_t * u_t)
                accumulate_lanes(grad_bias, (c,), grad_delta_t)

        for i in range(position_count):
            for n in range(state_count):
                grad_B[start + i, n] += sum_lanes(load_lanes(lane_grad_B, (i, n, 0)))
                grad_C[start + i, n] += sum_lanes(load_lanes(lane_grad_C, (i, n, 0)))
                store_lanes(lane_grad_B, (i, n, 0), fill_lanes(0.0))
                store_lanes(lane_grad_C, (i, n, 0), fill_lanes(0.0))
