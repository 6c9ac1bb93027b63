"""Time one patient's commands, as processes and through the Python API, against baselines."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nibabel
from measurement import (
    TWIN_COMMAND,
    ResourceUsage,
    measure_call,
    measure_command,
    measure_size_mb,
    print_header,
    print_row,
    run_in_subprocess,
)

from twin import Twin
from twin.observers.session.discovery import find_session

REPEAT_COUNT = 3
DOWNSAMPLING_STEP = 2
IMPORT_STATEMENTS = ("import torch, numba, zarr", "import zarr")
BASELINES = {
    "ingest, first visit": ("segresnet", "dynunet"),
    "ingest, follow-up": ("segresnet",),
    "forecast": IMPORT_STATEMENTS[:1],
    "show": IMPORT_STATEMENTS[1:],
}

Operation = tuple[tuple[object, ...], Callable[[Twin], object]]


def build_operations(
    first_session: Path, second_session: Path, output_directory: Path
) -> dict[str, Operation]:
    """Return each operation by name, as its CLI arguments and its equivalent API call."""

    def make_ingest_operation(session: Path, day: int) -> Operation:
        arguments = "ingest", session, "--day", day, "--observer", "pgsmt"
        return arguments, lambda twin: twin.ingest(session, day=day, observer="pgsmt")

    return {
        "ingest, first visit": make_ingest_operation(first_session, 0),
        "ingest, follow-up": make_ingest_operation(second_session, 90),
        "forecast": (("forecast",), Twin.forecast),
        "forecast, with files": (
            ("forecast", "--out", output_directory),
            lambda twin: twin.forecast(out=output_directory),
        ),
        "treat": (("treat", "steroids", "--day", 99), lambda twin: twin.treat("steroids", day=99)),
        "show": (("show",), Twin.review),
        "report": (
            ("report", "--out", output_directory / "p.html"),
            lambda twin: twin.report(output_directory / "p.html"),
        ),
        "export": (
            ("export", "--out", output_directory / "all"),
            lambda twin: twin.export(output_directory / "all"),
        ),
        "verify": (("verify",), Twin.verify),
        "rebuild": (
            ("rebuild", "--model", "dilation"),
            lambda twin: twin.rebuild(model="dilation"),
        ),
        "remove": (("remove", "--yes"), Twin.remove),
    }


def time_cli_commands(
    first_session: Path, second_session: Path, output_directory: Path
) -> dict[str, ResourceUsage]:
    shutil.rmtree(output_directory, ignore_errors=True)
    return {
        name: measure_command(
            *TWIN_COMMAND, command, "p", *arguments, "--store", output_directory / "twins"
        )
        for name, ((command, *arguments), _) in build_operations(
            first_session, second_session, output_directory
        ).items()
    } | {code: measure_command(sys.executable, "-c", code) for code in IMPORT_STATEMENTS}


def time_api_calls(
    first_session: Path, second_session: Path, output_directory: Path
) -> dict[str, ResourceUsage]:
    """Return the usage of the second repetition, in which the libraries are already imported."""
    for _ in range(2):
        shutil.rmtree(output_directory, ignore_errors=True)
        twin = Twin.open("p", output_directory / "twins")
        calls = build_operations(first_session, second_session, output_directory).items()
        usages = {name: measure_call(partial(call, twin)) for name, (_, call) in calls}
    return usages


def write_downsampled_session(session: Path, output_directory: Path) -> Path:
    output_directory.mkdir()
    for name, path in find_session(session).images.items():
        downsampled = nibabel.load(path).slicer[
            ::DOWNSAMPLING_STEP, ::DOWNSAMPLING_STEP, ::DOWNSAMPLING_STEP
        ]
        nibabel.save(downsampled, output_directory / f"{name}.nii.gz")
    return output_directory


def run_benchmark(first_session: Path, second_session: Path, work_directory: Path) -> None:
    output_directory, images = work_directory / "out", find_session(first_session).images.values()
    repeats = [
        time_cli_commands(first_session, second_session, output_directory)
        for _ in range(REPEAT_COUNT)
    ]
    usages = {
        name: sorted(repeat[name] for repeat in repeats)[REPEAT_COUNT // 2] for name in repeats[0]
    }
    for baseline in ("segresnet", "dynunet"):
        script = Path(__file__).with_name("monai_baseline.py")
        usages[baseline] = measure_command(
            sys.executable, script, baseline, work_directory / "labels.nii.gz", *images
        )
    api_usages = run_in_subprocess(time_api_calls, first_session, second_session, output_directory)
    downsampled_usages = time_cli_commands(
        write_downsampled_session(first_session, work_directory / "a"),
        write_downsampled_session(second_session, work_directory / "b"),
        output_directory,
    )

    print_header("Work", "Command", "Peak memory", "Python API", "Command, 2 mm voxels", "Speed")
    for name, usage in usages.items():
        other_timings = (
            f"{c[name].seconds:.2g} s" if name in api_usages else ""
            for c in (api_usages, downsampled_usages)
        )
        ratios = (f"{usages[y].seconds / usage.seconds:.2f}x {y}" for y in BASELINES.get(name, ()))
        print_row(name, usage, *other_timings, "; ".join(ratios))

    print_header("Visit", "Its .nii.gz files", "Stored")
    twin, before_mb = Twin.open("p", work_directory / "sizes"), 0.0
    for name, session in (("first", first_session), ("follow-up", second_session)):
        twin.ingest(session)
        print_row(
            name,
            f"{measure_size_mb(session):.1f} MB",
            f"{measure_size_mb(twin.path) - before_mb:.1f} MB",
        )
        before_mb = measure_size_mb(twin.path)
