"""Inject faults into real commands, and check that committed data survives and commands recover.

    python benchmarks/stress.py [--kills 200] [--interrupts 50] [--small-disk DIRECTORY]

`--small-disk` is a directory on a file system of a few megabytes (a tmpfs), which gets filled.
File permissions must be enforced: as root, run it under `setpriv --bounding-set -dac_override`.
Commands run in forks of this process, so that a signal interrupts their work, not their imports.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import nibabel
import numpy as np

import twin
from twin.cli.main import main as twin_main
from twin.cohort.importing import import_cohort
from twin.cohort.layouts import read_cohort
from twin.core import InputError
from twin.engine.model_selection import ModelSelection

VISIT_DAYS = range(0, 120, 30)
COMMAND_KINDS = ("ingest", "import", "remove", "remove --visit")
RACE_COUNT = 5


class StressHarness:
    """Runs commands on one patient, whose sessions are spheres with a distinct volume per day."""

    def __init__(self, directory: Path, store: Path) -> None:
        self.cohort, self.store, self.log_path = directory / "cohort", store, directory / "log"
        self.volumes_ml = {day: self._write_session(day) for day in VISIT_DAYS}

    def _write_session(self, day: int) -> float:
        # The field of view is a head's, at 4 mm, because a smaller one would be given a larger
        # grid.
        sphere = np.linalg.norm(np.indices((40, 49, 40)) - 20, axis=0) < 2 + day / 30
        self.get_session_path(day).mkdir(parents=True, exist_ok=True)
        image = nibabel.Nifti1Image(sphere.astype(np.uint8), np.diag([4, 4, 4, 1]))
        nibabel.save(image, self.get_session_path(day) / "mask.nii.gz")
        (self.get_session_path(day) / "session.json").write_text(
            json.dumps({"labels": "enhancing"})
        )
        return sphere.sum() * 0.064

    def get_session_path(self, day: int) -> Path:
        return self.cohort / "p" / f"day-{day}"

    def start_command(self, *arguments: object) -> BaseProcess:
        def run_cli() -> None:
            log_descriptor = os.open(self.log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(log_descriptor, 1)
            os.dup2(log_descriptor, 2)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.argv = ["twin", *map(str, arguments), "--store", str(self.store)]
            started_event.set()
            twin_main()

        fork_context = multiprocessing.get_context("fork")
        process, started_event = fork_context.Process(target=run_cli), fork_context.Event()
        process.start()
        started_event.wait()
        return process

    def consume_output(self) -> str:
        """Return the output of all commands since the last call, and clear the log."""
        text = self.log_path.read_text() if self.log_path.exists() else ""
        self.log_path.unlink(missing_ok=True)
        assert "Traceback" not in text, text
        return text

    def run_command(self, *arguments: object, statuses: tuple[int, ...] = (0,)) -> str:
        process = self.start_command(*arguments)
        process.join()
        text = self.consume_output()
        assert process.exitcode in statuses, (arguments, process.exitcode, text)
        return text

    def get_ingest_arguments(self, day: int) -> tuple[object, ...]:
        return "ingest", "p", self.get_session_path(day), "--model", "persistence"

    def get_import_arguments(self) -> tuple[object, ...]:
        return "import", self.cohort, "--model", "persistence"

    def verify_visits(self) -> dict[int, str]:
        """Verify every stored array and volume, and return the visit IDs by day."""
        patient = twin.Twin.open("p", self.store)
        try:
            assert patient.verify() == []
            visits = patient.summary().visits
        # The patient does not exist.
        except InputError:
            return {}
        assert all(np.isclose(v.volumes_ml["enhancing"], self.volumes_ml[v.day]) for v in visits)
        assert len({visit.day for visit in visits}) == len(visits)
        return {visit.day: visit.id for visit in visits}

    def find_orphan_files(self) -> set[Path]:
        """Return the paths in the store that the twin's metadata does not reference."""
        twin_directory = self.store / "p.zarr"
        paths = {*self.store.glob("*"), *twin_directory.glob("*"), *twin_directory.glob("*/*/")} - {
            twin_directory
        }
        if not twin_directory.exists():
            return paths
        referenced_nodes = json.loads((twin_directory / "zarr.json").read_text())[
            "consolidated_metadata"
        ]["metadata"]
        return paths - {twin_directory / name for name in ("zarr.json", *referenced_nodes)}

    def prepare_command(self, kind: str, day: int) -> tuple[tuple[object, ...], set[int]]:
        """Set up the store so that a `kind` command changes it. Return it and the expected days."""
        visits = self.verify_visits()
        adds_visits = kind in ("ingest", "import")
        if adds_visits and day in visits:
            self.run_command("remove", "p", "--visit", visits[day], "--yes")
        elif not adds_visits and day not in visits:
            self.run_command(*self.get_ingest_arguments(day))
        visits = self.verify_visits()
        return {
            "ingest": (self.get_ingest_arguments(day), {*visits, day}),
            "import": (self.get_import_arguments(), {*VISIT_DAYS}),
            "remove": (("remove", "p", "--yes"), set()),
            "remove --visit": (
                ("remove", "p", "--visit", visits.get(day), "--yes"),
                {*visits} - {day},
            ),
        }[kind]


def check_signal_recovery(harness: StressHarness, signal_number: signal.Signals, count: int) -> str:
    """Check that an interrupted command is atomic. An import is atomic for each visit."""
    rng, seconds = random.Random(signal_number), dict[str, float]()
    interrupted_counts, outcome_counts = Counter[str](), Counter[str]()
    while interrupted_counts.total() < count:
        kind = COMMAND_KINDS[interrupted_counts.total() % len(COMMAND_KINDS)]
        command, expected_days = harness.prepare_command(kind, rng.choice(VISIT_DAYS))
        before, start = {*harness.verify_visits()}, time.monotonic()
        process = harness.start_command(*command)
        process.join(rng.uniform(0.3, 1.1) * seconds[kind] if kind in seconds else None)
        if process.is_alive():
            os.kill(process.pid, signal_number)
        process.join()
        text, after = harness.consume_output(), {*harness.verify_visits()}
        if process.exitcode == 0:
            seconds[kind] = time.monotonic() - start
            assert after == expected_days and not harness.find_orphan_files(), (
                command,
                harness.find_orphan_files(),
            )
            continue
        assert process.exitcode in (-signal_number, 128 + signal_number), (
            command,
            process.exitcode,
            text,
        )
        assert after in (before, expected_days) or (kind == "import" and before <= after)
        interrupted_counts[kind] += 1
        outcome_counts.update(
            {"had committed": after != before, "left files": bool(harness.find_orphan_files())}
        )
        # Otherwise the next command finds the orphan files, and may also be interrupted.
        if rng.random() < 0.5:
            # Repeating a completed removal exits with 2, but must still delete orphan files.
            already_removed = kind.startswith("remove") and after == expected_days
            harness.run_command(*command, statuses=(0, 2) if already_removed else (0,))
            assert {*harness.verify_visits()} == expected_days
            assert not harness.find_orphan_files(), (command, harness.find_orphan_files())
    counts = [f"{n} in {kind}" for kind, n in interrupted_counts.items()]
    outcomes = [f"{n} {outcome}" for outcome, n in outcome_counts.items()]
    return f"{', '.join(counts)}; {', '.join(outcomes)}"


def check_concurrent_writers(harness: StressHarness) -> str:
    read_count = 0
    for _ in range(RACE_COUNT):
        harness.run_command("remove", "p", "--yes", statuses=(0, 2))
        writers, previous_days = (
            [harness.start_command(*harness.get_ingest_arguments(day)) for day in VISIT_DAYS],
            set[int](),
        )
        while any(writer.is_alive() for writer in writers):
            current_days = {*harness.verify_visits()}
            assert current_days >= previous_days
            read_count, previous_days = read_count + bool(current_days), current_days
        assert all(writer.exitcode == 0 for writer in writers), harness.consume_output()
        assert {*harness.verify_visits()} == {*VISIT_DAYS} and not harness.find_orphan_files()
    return (
        f"{RACE_COUNT * len(VISIT_DAYS)} visits in {RACE_COUNT} races, {read_count} verified reads"
    )


def check_full_disk(harness: StressHarness) -> str:
    def fill_disk() -> None:
        with suppress(OSError), filler_path.open("ab", buffering=0) as file:
            while file.write(bytes(4096)):
                pass

    filler_path, failure_count = harness.store.parent / "filler", 0
    # Test a new twin, then a twin with an existing visit.
    for day in VISIT_DAYS[:2]:
        fill_disk()
        before = harness.verify_visits()
        while "No space left" in harness.run_command(
            *harness.get_ingest_arguments(day), statuses=(0, 1)
        ):
            assert harness.verify_visits() == before and not harness.find_orphan_files()
            os.truncate(filler_path, filler_path.stat().st_size - 4096)
            failure_count += 1
        assert {*harness.verify_visits()} == {*before, day}
    fill_disk()
    harness.run_command("remove", "p", "--yes")
    assert failure_count and not any(harness.store.iterdir())
    return f"{failure_count} refusals, freeing 4 KiB after each; `remove` needs no free space"


def check_read_only_store(harness: StressHarness) -> str:
    before, output_directory = harness.verify_visits(), harness.log_path.with_name("out")
    readers = [
        *[("show", "p"), ("list",), ("verify",), ("forecast", "p", "--no-keep")],
        *[
            ("export", "p", "--out", output_directory),
            ("report", "p", "--out", output_directory / "p.html"),
        ],
    ]
    writers = [
        *[
            harness.get_ingest_arguments(VISIT_DAYS[0]),
            harness.get_import_arguments(),
            ("forecast", "p"),
        ],
        *[("treat", "p", "surgery", "--day", 1), ("remove", "p", "--yes")],
    ]
    with make_read_only(harness.store):
        for command in readers:
            harness.run_command(*command)
        for command in writers:
            assert "Permission denied" in " ".join(
                harness.run_command(*command, statuses=(1,)).split()
            )
    assert harness.verify_visits() == before
    return f"{len(readers)} reading commands work, {len(writers)} writing ones are refused"


def check_read_only_install(harness: StressHarness) -> str:
    install = harness.log_path.with_name("install")
    ignored_files = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(twin.__file__).parent, install / "twin", ignore=ignored_files)
    with make_read_only(install):
        for command in (
            ("forecast", "p", "--model", "segmamba", "--out", install.with_name("forecast")),
            ("forecast", "p", "--model", "reaction-diffusion"),
        ):
            result = subprocess.run(
                [sys.executable, "-m", "twin.cli", *command, "--store", harness.store],
                cwd=install,  # which `-m` puts first on the path
                env={"HOME": str(install)},
                capture_output=True,
                text=True,
            )
            assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return "both compiled models forecast, with no writable cache"


@contextmanager
def make_read_only(directory: Path) -> Iterator[None]:
    subprocess.run(["chmod", "-R", "a-w", directory], check=True)
    try:
        if os.access(directory, os.W_OK):
            sys.exit("File permissions are not enforced for this user. See --help for the remedy.")
        yield
    finally:
        subprocess.run(["chmod", "-R", "u+w", directory], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--interrupts", type=int, default=50)
    parser.add_argument("--small-disk", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # Fail before the slow checks if permissions are not enforced.
        with make_read_only(directory):
            pass
        harness = StressHarness(directory, directory / "twins")
        # Import everything that the forked processes need, once.
        selection = ModelSelection(model="persistence")
        import_cohort(read_cohort(harness.cohort), directory / "warm", choices=selection)
        print("Kills:", check_signal_recovery(harness, signal.SIGKILL, arguments.kills), flush=True)
        print(
            "Ctrl-C:",
            check_signal_recovery(harness, signal.SIGINT, arguments.interrupts),
            flush=True,
        )
        print("Four writers and a reader:", check_concurrent_writers(harness), flush=True)
        print("A read-only store:", check_read_only_store(harness), flush=True)
        print("A read-only install:", check_read_only_install(harness), flush=True)
        if arguments.small_disk is None:
            print("A full disk: skipped. Pass --small-disk to run it.")
            return
        with tempfile.TemporaryDirectory(dir=arguments.small_disk) as small_disk_directory:
            print(
                "A full disk:",
                check_full_disk(StressHarness(directory, Path(small_disk_directory) / "twins")),
            )


if __name__ == "__main__":
    main()
