"""Measure the quality checks on corrupted and on clean real visits.

Usage: python benchmarks/quality_control.py corrupted DATA [ROUND_COUNT]
       python benchmarks/quality_control.py clean DATA [MODEL_LABELLED_CASES]
       python benchmarks/quality_control.py time DATA

In each round, every corruption is applied to one validation case, and ingested as the follow-up of
that case's clean baseline. It changes the verdict if, with every check overridden, the response
category or the enhancing or whole volume (+40% or -65%) differs from that of a clean follow-up.
"""

import json
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import nibabel
import numpy as np
from measurement import print_header, print_row
from quality_corruptions import CORRUPTIONS, Visit, build_visit, repeat_scan
from quality_images import Case, list_cases

from twin import Twin
from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.core.quality import list_checks
from twin.core.resample import resample_volume
from twin.engine.ingest import pipeline
from twin.engine.ingest.pipeline import iterate_scans, read_session
from twin.observers.session.discovery import SessionFiles, find_session

SEED = 0
CASE_COUNT = 4
VOLUME_RATIO_RANGE = (0.35, 1.4)
# A smaller change is below the size of a measurable lesion.
MIN_VOLUME_CHANGE_ML = 0.5
CHECK_NAMES = (
    *("noise", "sequence", "contrast", "registration", "label-scheme"),
    *("coverage", "zeroed-slices", "brain-coverage", "brain-extraction"),
    *("tumour-coverage", "previous-tumour-coverage"),
    *("mask-grid", "mask-alignment", "mask-truncation", "mask-coverage", "label-geometry"),
)


@dataclass(frozen=True)
class Verdict:
    category: str
    volumes_ml: dict[str, float | None]

    def differs_from(self, expected: Verdict) -> bool:
        """An unknown volume is not a wrong one."""
        low, high = VOLUME_RATIO_RANGE
        for region in ("enhancing", "whole"):
            actual_ml, expected_ml = self.volumes_ml[region], expected.volumes_ml[region]
            if actual_ml is None or expected_ml is None:
                continue
            is_in_range = low * expected_ml <= actual_ml <= high * expected_ml
            if not is_in_range and abs(actual_ml - expected_ml) > MIN_VOLUME_CHANGE_ML:
                return True
        return self.category != expected.category and "evaluable" not in self.category


class Baseline:
    """A twin with one clean visit. Each follow-up is ingested into a copy."""

    def __init__(self, directory: Path, case: Case, rng: np.random.Generator) -> None:
        self.directory, self.case = directory, case
        directory.mkdir()
        self.twin = Twin.open("patient", directory / "baseline")
        self.twin.ingest(self.write_visit(build_visit(case)), day=0, model="persistence")
        expected = self.ingest_follow_up(self.write_visit(build_visit(repeat_scan(case, rng))))
        assert isinstance(expected, Verdict), f"The clean follow-up was flagged: {expected}"
        self.expected = expected

    def write_visit(self, visit: Visit) -> Path:
        session_directory = Path(tempfile.mkdtemp(dir=self.directory))
        for role, volume in visit.volumes.items():
            data = volume.data if role == "mask" else volume.data.astype(np.float32)
            nibabel.save(
                nibabel.Nifti1Image(data, volume.grid.affine), session_directory / f"{role}.nii"
            )
        return session_directory

    def ingest_follow_up(self, session_directory: Path, **options: Any) -> Verdict | str:
        """Return the verdict, or the names of the failed checks, or the text of the refusal."""
        with tempfile.TemporaryDirectory(dir=self.directory) as store:
            shutil.copytree(self.directory / "baseline", store, dirs_exist_ok=True)
            twin = Twin.open("patient", store)
            try:
                result = twin.ingest(session_directory, day=90, labels="brats2024", **options)
            except InputError as error:
                return f"refused: ...{str(error)[-45:]}"
            if not result.evaluable:
                return f"not evaluable: {', '.join(list_checks(result.quality, 'failed'))}"
            return Verdict(twin.review().follow_up.responses[-1].category, result.volumes_ml)


def load_case(directory: Path, scheme: str) -> Case:
    """Return a case on the grid of its T1c, which is cropped to the brain."""
    session = read_session(find_session(directory), labels=scheme)
    assert session.mask is not None
    grid = session.images["t1c"].grid
    images = {
        name: resample_volume(image, grid, labels=False).astype(np.float32)
        for name, image in session.images.items()
    }
    labels = resample_volume(Volume(session.mask.labels, session.mask.grid), grid, labels=True)
    return Case(images, labels, grid)


def iterate_corrupted_visits(
    baselines: list[Baseline], round_index: int
) -> Iterator[tuple[str, str, Baseline, Path]]:
    """Yield each corruption's kind and name, a baseline, and the session of its follow-up."""
    for index, ((kind, name), corrupt) in enumerate(CORRUPTIONS.items()):
        rng = np.random.default_rng([SEED, round_index, index])
        baseline = baselines[(index + round_index) % len(baselines)]
        yield (
            kind,
            name,
            baseline,
            baseline.write_visit(corrupt(repeat_scan(baseline.case, rng), rng)),
        )
    baseline, other = (baselines[(round_index + offset) % len(baselines)] for offset in (0, 1))
    yield "Identity", "another person", other, other.write_visit(build_visit(baseline.case))
    export_directory = other.directory / f"export-{round_index}"
    other.twin.export(export_directory)
    yield "Identity", "another patient's export", baseline, next(export_directory.glob("*/"))


def measure_corrupted_visits(data_directory: Path, round_count: int, work_directory: Path) -> None:
    cases = (load_case(*source) for source in list_cases(data_directory, "validation"))
    # A tumour without enhancement has no verdict for most corruptions to change.
    enhancing_cases = (case for case in cases if np.count_nonzero(case.labels == 3) > 1000)
    baselines = [
        Baseline(work_directory / str(index), case, np.random.default_rng([SEED, index]))
        for index, case in zip(range(CASE_COUNT), enhancing_cases, strict=False)
    ]
    counts = defaultdict[str, Counter[str]](Counter)
    print_header("Kind", "Corruption", "Result", "Without the checks")
    for round_index in range(round_count):
        for kind, name, baseline, session in iterate_corrupted_visits(baselines, round_index):
            result = unchecked = baseline.ingest_follow_up(session)
            if is_caught := isinstance(result, str):
                unchecked = baseline.ingest_follow_up(
                    session, override_checks=CHECK_NAMES, same_patient=True
                )
            effect = str(unchecked)
            if isinstance(unchecked, Verdict):
                effect = "changed" if unchecked.differs_from(baseline.expected) else "unchanged"
            print_row(kind, name, result if is_caught else "accepted", effect)
            for key in (kind, "All"):
                counts[key].update(
                    total=1,
                    caught=is_caught,
                    changed=effect == "changed",
                    changed_and_caught=is_caught and effect == "changed",
                )
            shutil.rmtree(session)
    print_header("Kind", "Corruptions", "Caught", "Change the verdict", "Of those, caught")
    for kind, count in sorted(counts.items()):
        print_row(
            kind, *(count[key] for key in ("total", "caught", "changed", "changed_and_caught"))
        )


def measure_clean_visits(data_directory: Path, model_labelled_directory: Path | None) -> None:
    groups = {
        split: [
            [replace(find_session(path), scheme=scheme)]
            for path, scheme in list_cases(data_directory, split)
        ]
        for split in ("validation", "train")
    }
    patients = ("followup/*/", "lumiere/mri/*/*/", "lumiere/native/*/*/", "native/*/", "remind/")
    groups["follow-up and native"] = [
        [find_session(path) for path in sorted(data_directory.glob(pattern))]
        for pattern in patients
    ]
    if model_labelled_directory:
        paths = sorted(model_labelled_directory.glob("*/"))
        groups["model-labelled"] = [[find_session(path)] for path in paths]
    print_header("Group", "Visit", "Outcome")
    for group, group_patients in groups.items():
        outcomes = Counter[str]()
        for visits in group_patients:
            for files, outcome in iterate_outcomes(visits):
                outcomes[outcome.partition(":")[0]] += 1
                if outcome != "passed":
                    print_row(group, files.directory.name, outcome)
        print_row(group, "all", json.dumps(outcomes))


def iterate_outcomes(visits: list[SessionFiles]) -> Iterator[tuple[SessionFiles, str]]:
    """Yield the outcome of each of one patient's visits, up to the first refusal."""
    scans = iterate_scans(visits)
    for files in visits:
        try:
            findings = next(scans)[0].quality
        except InputError as error:
            yield files, f"refused: {error}"
            return
        if failed := list_checks(findings, "failed"):
            yield files, f"not evaluable: {', '.join(failed)}"
        elif warned := list_checks(findings, "warning"):
            yield files, f"warning: {', '.join(warned)}"
        else:
            yield files, "passed"


def measure_cpu_time(data_directory: Path, work_directory: Path) -> None:
    """Print the CPU time of the checks within the ingest of a clean follow-up at 1 mm."""
    rng = np.random.default_rng(SEED)
    case = load_case(data_directory / "brats/BraTS-GLI-00000-000", "brats2023")
    baseline = Baseline(work_directory / "time", case, rng)
    session_directory = baseline.write_visit(build_visit(repeat_scan(case, rng)))
    seconds = dict.fromkeys(("check_session", "check_visit", "check_observed_visit"), 0.0)

    def call_with_timer(function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.process_time()
        result = function(*arguments)
        seconds[function.__name__] += time.process_time() - start
        return result

    timed = {name: partial(call_with_timer, getattr(pipeline, name)) for name in seconds}
    with mock.patch.multiple(pipeline, **timed):
        baseline.ingest_follow_up(session_directory)
    print_header("Function", "CPU seconds")
    for name, value in (*seconds.items(), ("All checks", sum(seconds.values()))):
        print_row(name, f"{value:.2f}")


if __name__ == "__main__":
    mode, data, *optional = sys.argv[1:]
    with tempfile.TemporaryDirectory() as temporary_directory:
        match mode:
            case "corrupted":
                round_count = int(optional[0]) if optional else 1
                measure_corrupted_visits(Path(data), round_count, Path(temporary_directory))
            case "clean":
                measure_clean_visits(Path(data), Path(optional[0]) if optional else None)
            case "time":
                measure_cpu_time(Path(data), Path(temporary_directory))
            case _:
                sys.exit(__doc__)
