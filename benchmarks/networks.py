"""Time the forward pass of each network against its baseline."""

import timeit
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from measurement import ResourceUsage, measure_call, print_header, print_row, run_in_subprocess
from monai_baseline import build_segresnet
from torch import nn

from twin.forecasters.segmamba import mamba
from twin.forecasters.segmamba import network as segmamba
from twin.forecasters.segmamba.selective_scan.reference import run_reference_scan
from twin.networks import blocks
from twin.networks.runtime import prepare_for_inference
from twin.observers.pgsmt import network as pgsmt

SCAN_SHAPE, WINDOW_SHAPE = (240, 240, 160), (128, 128, 128)
PAPER_GFLOP = 2980


def time_forward_pass(network: nn.Module, channels: int, shape: tuple[int, ...]) -> ResourceUsage:
    """Return the faster of two passes, because the first also loads the kernels."""
    inputs = torch.randn(1, channels, *shape)
    with torch.inference_mode():
        return min(measure_call(lambda: network(inputs)) for _ in range(2))


def time_observer(name: str) -> ResourceUsage:
    if name == "SegResNet":
        return time_forward_pass(build_segresnet().eval(), 4, SCAN_SHAPE)
    return time_forward_pass(
        prepare_for_inference(pgsmt.Pgsmt(pgsmt.PGSMT_PRESETS["compact"])), 4, SCAN_SHAPE
    )


def time_forecaster(preset: str, unoptimized: bool = False) -> ResourceUsage:
    """Time `preset`. If `unoptimized`, use torch's layers and layout, and the reference scan."""
    with ExitStack() as stack:
        for owner, name, replacement in (
            (mamba, "selective_scan", run_reference_scan),
            (blocks.Conv3d, "forward", nn.Conv3d.forward),
            (blocks.InstanceNorm, "forward", lambda _, x: nn.functional.instance_norm(x)),
            (blocks, "to_channels_last", torch.Tensor.contiguous),
            (segmamba, "to_channels_last", torch.Tensor.contiguous),
        ) * unoptimized:
            stack.enter_context(patch.object(owner, name, replacement))
        network = segmamba.SegMamba(segmamba.SEGMAMBA_PRESETS[preset])
        return time_forward_pass(
            network.eval() if unoptimized else prepare_for_inference(network), 7, WINDOW_SHAPE
        )


def measure_gflop_per_second(matrix_size: int = 3072) -> float:
    matrix = torch.randn(matrix_size, matrix_size)
    return (
        2 * matrix_size**3 / 1e9 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=4))
    )


def run_benchmark(*_: Path) -> None:
    print_header("Network", "Time", "Peak memory", "Against")
    baseline, optimized = (
        run_in_subprocess(time_observer, "SegResNet"),
        run_in_subprocess(time_observer, "PGSMT"),
    )
    print_row("SegResNet", baseline, "")
    print_row("PGSMT `compact`", optimized, f"{baseline.seconds / optimized.seconds:.1f}x as fast")
    print_row("SegMamba `compact`", run_in_subprocess(time_forecaster, "compact"), "")
    baseline, optimized = (
        run_in_subprocess(time_forecaster, "paper", True),
        run_in_subprocess(time_forecaster, "paper"),
    )
    print_row("SegMamba `paper`, stock layers and a step-by-step scan", baseline, "")
    rate = measure_gflop_per_second()
    compute_bound = (
        f"{optimized.seconds * rate / PAPER_GFLOP:.2f}x its arithmetic at {rate:.0f} GFLOP/s"
    )
    print_row(
        "SegMamba `paper`",
        optimized,
        f"{baseline.seconds / optimized.seconds:.1f}x as fast; {compute_bound}",
    )
