"""Time every feature against its baseline, and print Markdown tables. Use an idle machine.

    python benchmarks/run.py SESSION_DIR FOLLOW_UP_DIR [--only commands networks scaling]

Both directories contain one patient's four sequences as NIfTI, and no mask.
"""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

BENCHMARK_MODULES = ("commands", "networks", "scaling")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sessions", type=Path, nargs=2)
    parser.add_argument("--only", nargs="+", choices=BENCHMARK_MODULES, default=BENCHMARK_MODULES)
    arguments = parser.parse_args()
    for module_name in arguments.only:
        with tempfile.TemporaryDirectory() as work_directory:
            import_module(module_name).run_benchmark(*arguments.sessions, Path(work_directory))


if __name__ == "__main__":
    main()
