"""Time and memory of `twin replay`, on a tenth of a simulated cohort and on all of it.

    twin simulate COHORT --series 50 --visits 3
    python benchmarks/replay.py COHORT

Every triplet is scored, treated or not, so that every visit is read.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from measurement import TWIN_COMMAND, measure_command

from twin.cohort.layouts import read_cohort
from twin.cohort.manifest import write_manifest

WORKER_COUNT = 2


def main(cohort_directory: Path) -> None:
    cohort = read_cohort(cohort_directory)
    for patient_count in (len(cohort.patients) // 10, len(cohort.patients)):
        with tempfile.TemporaryDirectory() as work_directory:
            manifest, output_directory = (
                Path(work_directory, "manifest.csv"),
                Path(work_directory, "out"),
            )
            write_manifest(replace(cohort, patients=cohort.patients[:patient_count]), manifest)
            options = ("--out", output_directory, "--keep-treated", "--workers", str(WORKER_COUNT))
            usage = measure_command(*TWIN_COMMAND, "replay", manifest, *options)
        print(
            f"{patient_count:4} simulated patients: {usage.seconds / 60:5.1f} min, "
            f"{usage.seconds / patient_count:.2f} s each, "
            f"{usage.peak_gib:.2f} GiB in the largest process",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
