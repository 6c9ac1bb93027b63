"""Time and peak memory measurement in separate processes, and Markdown table output."""

import multiprocessing
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

TWIN_COMMAND = [sys.executable, "-m", "twin.cli"]
RSS_UNITS_PER_GIB = 2**30 if sys.platform == "darwin" else 2**20


class ResourceUsage(NamedTuple):
    """Wall time, and the largest peak resident memory among a process and its children."""

    seconds: float
    peak_gib: float

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s | {self.peak_gib:.2f} GiB"


def measure_command(*command: object) -> ResourceUsage:
    return run_in_subprocess(_run_and_measure, *command)


def _run_and_measure(*command: object) -> ResourceUsage:
    start = time.perf_counter()
    process = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if exit_code := os.waitstatus_to_exitcode(status):
        raise subprocess.CalledProcessError(exit_code, str(command))
    return ResourceUsage(time.perf_counter() - start, usage.ru_maxrss / RSS_UNITS_PER_GIB)


def measure_call(function: Callable[[], object]) -> ResourceUsage:
    """Time `function` in this process. `peak_gib` is the process's peak since it started."""
    start = time.perf_counter()
    function()
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / RSS_UNITS_PER_GIB
    return ResourceUsage(time.perf_counter() - start, peak_gib)


def run_in_subprocess[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` through a fork server: a direct child would inherit this process's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def measure_size_mb(*paths: Path) -> float:
    return sum(f.stat().st_size for path in paths for f in path.rglob("*") if f.is_file()) / 1e6


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")
