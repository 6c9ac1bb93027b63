"""Time the CPU selective scan against the step-by-step torch loop. The target is 100 times.

python benchmarks/selective_scan.py [--lengths 4096 262144] [--channels 96]
"""

import argparse
import timeit

import torch

from twin.forecasters.segmamba.mamba import STATE_SIZE
from twin.forecasters.segmamba.selective_scan import selective_scan
from twin.forecasters.segmamba.selective_scan.reference import ScanOperands, run_reference_scan

REPEAT_COUNT = 3


def make_random_operands(length: int, channels: int) -> ScanOperands:
    return ScanOperands(
        u=torch.randn(1, length, channels),
        delta=torch.randn(1, length, channels),
        A=-torch.arange(1.0, STATE_SIZE + 1).repeat(channels, 1),
        B=torch.randn(1, length, STATE_SIZE),
        C=torch.randn(1, length, STATE_SIZE),
        D=torch.ones(channels),
        delta_bias=torch.full((channels,), -4.0),
    )


def compare_backends(length: int, channels: int) -> str:
    operands = make_random_operands(length, channels)
    leaves = ScanOperands(*(x.detach().requires_grad_() for x in operands))

    def run_forward_and_backward() -> None:
        torch.autograd.grad(selective_scan(leaves), leaves, operands.u)

    with torch.inference_mode():
        difference = (selective_scan(operands) - run_reference_scan(operands)).abs().max()
        loop_s = min(
            timeit.repeat(lambda: run_reference_scan(operands), number=1, repeat=REPEAT_COUNT)
        )
        scan_s = min(timeit.repeat(lambda: selective_scan(operands), number=1, repeat=REPEAT_COUNT))
    forward_backward_s = min(timeit.repeat(run_forward_and_backward, number=1, repeat=REPEAT_COUNT))
    return (
        f"| {channels} x {length:,} | {loop_s:.3g} s | {scan_s:.3g} s | {loop_s / scan_s:.0f}x "
        f"| {forward_backward_s:.3g} s | {difference:.0e} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 262_144])
    parser.add_argument("--channels", type=int, default=96)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"Threads: {torch.get_num_threads()}. Best of {REPEAT_COUNT}.\n")
    print("| Channels x steps | Loop | Scan | Speed-up | Scan with backward | Largest difference |")
    print("|---|---|---|---|---|---|")
    for length in arguments.lengths:
        print(compare_backends(length, arguments.channels), flush=True)


if __name__ == "__main__":
    main()
