"""Measure how time and memory scale with the number of visits and of patients."""

import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
from measurement import TWIN_COMMAND, measure_command, print_header, print_row

from twin import Twin
from twin.observers.session.discovery import find_session

VISIT_COUNTS, PATIENT_COUNTS = (3, 50), (200, 2000)


def write_perturbed_session(
    session: Path, output_directory: Path, index: int, mask: Path | None
) -> Path:
    """Copy `session` with one voxel of each image changed, so that it counts as a new visit."""
    output_directory.mkdir()
    for name, path in find_session(session).images.items():
        image = nibabel.load(path)
        voxels = np.asarray(image.dataobj).copy()
        voxels[tuple(np.array(voxels.shape) // 2)] += index
        nibabel.save(nibabel.Nifti1Image(voxels, image.affine), output_directory / f"{name}.nii")
    if mask:
        shutil.copy(mask, output_directory / "mask.nii.gz")
    return output_directory


def benchmark_visit_scaling(session: Path, work_directory: Path) -> None:
    """Time ingest and show at `VISIT_COUNTS`. The untimed visits include a mask, for speed."""
    print_header("Visit", "Ingest", "Peak memory", "Show", "Peak memory")
    twin = Twin.open("p", work_directory / "long")
    store_arguments = "--store", twin.path.parent
    first_visit = twin.ingest(session, day=0)
    twin.export(work_directory / "labels")
    mask = work_directory / "labels" / first_visit.id / "labels.nii.gz"
    for index in range(2, VISIT_COUNTS[-1] + 1):
        day, session_directory = 60 * index, work_directory / f"visit-{index}"
        if index in VISIT_COUNTS:
            ingest_arguments = (
                "ingest",
                "p",
                write_perturbed_session(session, session_directory, index, None),
                "--day",
                day,
            )
            print_row(
                index,
                measure_command(*TWIN_COMMAND, *ingest_arguments, *store_arguments),
                measure_command(*TWIN_COMMAND, "show", "p", *store_arguments),
            )
        else:
            twin.ingest(
                write_perturbed_session(session, session_directory, index, mask),
                day=day,
                labels="brats2024",
            )
        shutil.rmtree(session_directory)


def benchmark_patient_scaling(
    first_session: Path, second_session: Path, work_directory: Path
) -> None:
    """Time `list` on copies of one twin's root metadata, without its arrays."""
    print_header("Patients", "List", "Peak memory", "For each patient")
    twin = Twin.open("p", work_directory / "one")
    for day, session in enumerate((first_session, second_session)):
        twin.ingest(session, day=90 * day)
    import_usage = measure_command(sys.executable, "-c", "import zarr")
    for count in PATIENT_COUNTS:
        for index in range(count):
            (copy := work_directory / f"wide-{count}/{index}.zarr").mkdir(parents=True)
            shutil.copy(twin.path / "zarr.json", copy)
        usage = measure_command(*TWIN_COMMAND, "list", "--store", work_directory / f"wide-{count}")
        print_row(count, usage, f"{1000 * usage.seconds / count:.2f} ms")
    print_row("import zarr", import_usage, "")


def run_benchmark(first_session: Path, second_session: Path, work_directory: Path) -> None:
    benchmark_patient_scaling(first_session, second_session, work_directory)
    benchmark_visit_scaling(first_session, work_directory)
