"""Measure registration and preprocessing against ground truth, on the validation cases.

Usage: python benchmarks/raw_session.py DATA [moves] [raw] [--cases NAME ...]

The misalignments, skulls, bias fields and thick slices are simulated; the brains are real.
"""

import argparse
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
from measurement import TWIN_COMMAND, measure_command, print_header, print_row

from twin import Twin
from twin.core.grid import Grid, Volume, transform_points
from twin.core.registration import Registration
from twin.core.tables import read_table
from twin.engine.ingest.pipeline import read_session
from twin.observers.registration.longitudinal import RegisteredVisit, register_session
from twin.observers.session.discovery import find_session

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import raw_sessions

MISALIGNMENT_CASES = ((1, 1, "t1n", 1), (8, 10, "t2w", 3), (15, 20, "t1c", 1), (15, 20, "flair", 5))


def benchmark_registration(cases: list[Path], work_directory: Path) -> None:
    """Print the maximum error over the brain, and the time of registration alone."""
    print_header(
        "Case", "Degrees", "mm", "Sequence", "Error, mm", "Score", "Seconds", "CPU seconds"
    )
    rng = np.random.default_rng(0)
    for case in cases:
        images = raw_sessions.load_images(find_session(case).images)
        for index, (degrees, shift_mm, name, slice_mm) in enumerate(MISALIGNMENT_CASES):
            image = images[name]
            fixed = Volume(np.asarray(image.dataobj), Grid(image.shape, image.affine))
            reference = RegisteredVisit(
                [name], {name: fixed}.__getitem__, fixed.grid.voxel_ml, Registration()
            )
            brain_mm = fixed.grid.to_world(np.argwhere(fixed.data)[::100])
            misalignment = raw_sessions.sample_rigid_transform(
                rng, degrees, shift_mm, raw_sessions.compute_centroid(image)
            )
            session_directory = work_directory / f"{case.name}-{index}"
            raw_sessions.save_images(
                session_directory,
                {name: raw_sessions.simulate_scan(image, misalignment, (1, 1, slice_mm))},
            )
            session = read_session(find_session(session_directory))
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            transform, registration = register_session(session, [reference])
            seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
            residual_transform = transform @ misalignment
            error_mm = np.linalg.norm(
                transform_points(residual_transform, brain_mm) - brain_mm, axis=1
            )
            figures = (f"{x:.2f}" for x in (error_mm.max(), registration.score, *seconds))
            print_row(case.name, degrees, shift_mm, f"{name}, {slice_mm} mm", *figures)


def benchmark_raw_ingest(cases: list[Path], work_directory: Path) -> None:
    print_header("Case", "Dice, clean", "Dice, raw", "Raw ingest", "Peak", "Preprocessing")
    for case in cases:
        files, case_directory = find_session(case), work_directory / case.name
        images = raw_sessions.load_images(files.images)
        raw_sessions.save_images(case_directory / "clean", images)
        raw_sessions.write_dicom_study(
            case_directory / "raw",
            raw_sessions.simulate_raw_session(images, zlib.crc32(case.name.encode())),
        )
        usage = measure_command(
            *TWIN_COMMAND, "ingest", "raw", case_directory / "raw", "--store", case_directory
        )
        Twin.open("clean", case_directory).ingest(case_directory / "clean")
        twins = [Twin.open(name, case_directory) for name in ("clean", "raw")]
        dice = (f"{raw_sessions.compute_whole_tumour_dice(twin, files.mask):.3f}" for twin in twins)
        print_row(case.name, *dice, usage, "; ".join(twins[1].summary().visits[0].preprocessing))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["moves", "raw"])
    parser.add_argument("--cases", nargs="+")
    arguments = parser.parse_args()
    split = read_table(arguments.data / "brats_split.csv")
    names = arguments.cases or [case["case"] for case in split if case["split"] == "validation"]
    cases = [arguments.data / "brats" / name for name in names]
    for name, benchmark in (("moves", benchmark_registration), ("raw", benchmark_raw_ingest)):
        if name in arguments.parts:
            with tempfile.TemporaryDirectory() as work_directory:
                benchmark(cases, Path(work_directory))


if __name__ == "__main__":
    main()
