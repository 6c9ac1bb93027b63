"""Simulation of a cohort, written as a standard cohort directory."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twin.cohort.types import Cohort, CohortVisit
from twin.core.errors import InputError
from twin.core.progress import ProgressCallback, ignore_progress
from twin.core.quality import is_evaluable, list_messages
from twin.core.scan import SEQUENCES
from twin.core.tables import write_table
from twin.engine.ingest.pipeline import iterate_scans
from twin.observers.mask import MaskObserver
from twin.observers.session.filenames import MASK_ROLE
from twin.simulation.anatomy import Anatomy
from twin.simulation.disease_course import sample_disease_course
from twin.simulation.series import create_initial_stage, write_simulated_sessions
from twin.stores.catalog import resolve_patient_path
from twin.stores.output_directory import stage_output_directory


@dataclass(frozen=True)
class _SourceCase:
    """The anatomy of a group of series. Template series share no tumour, so have no `origin`."""

    name: str
    anatomy: Anatomy
    split: str | None = None
    origin: str | None = None
    overridden_checks: tuple[str, ...] = ()


def simulate_cohort(
    out: Path,
    *,
    source: Cohort | None = None,
    labels: str | None = None,
    series: int = 3,
    visits: int = 4,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> list[str]:
    """Write a simulated cohort, and return its patient IDs.

    A series inherits the split of its source case, so that no anatomy appears in two splits.

    Args:
        out: The output directory, which must be absent or empty.
        source: The cohort of source cases. If None, the procedural template is used.
        labels: The label scheme of the source masks.
        series: The number of patients to simulate for each source case.
        visits: The number of visits of each patient.
        seed: The random seed.
        progress: The callback for progress messages.

    Raises:
        InputError: `out` is not empty, or a source case is unreadable or lacks a sequence, a mask
            or a tumour class.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"{out} is not an empty directory. Choose a new or empty output directory."
        )
    splits, treatments, events = [], [], []
    # A partial cohort would lack its splits and be mistaken for real data.
    with stage_output_directory(out) as staging_directory:
        for case in _iterate_source_cases(source, labels):
            for series_number in range(1, series + 1):
                patient = f"{case.name}-sim{series_number}"
                progress(f"Simulating {patient}")
                rng = np.random.default_rng([seed, zlib.crc32(patient.encode())])
                course = sample_disease_course(create_initial_stage(case.anatomy, rng), visits, rng)
                write_simulated_sessions(
                    staging_directory / patient,
                    case.anatomy,
                    course,
                    rng,
                    overridden_checks=case.overridden_checks,
                )
                splits.append((patient, case.split, case.origin))
                treatments += [(patient, t.kind, t.day, t.end_day) for t in course.treatments]
                events += [(patient, s.day, s.event) for s in course.stages if s.event]
        if source:
            write_table(staging_directory / "splits.csv", ("patient", "split", "origin"), splits)
        write_table(
            staging_directory / "treatments.csv", ("patient", "kind", "day", "end_day"), treatments
        )
        write_table(staging_directory / "events.csv", ("patient", "day", "event"), events)
        (staging_directory / "cohort.json").write_text(
            json.dumps({"simulated": True, "seed": seed}) + "\n"
        )
    return [patient for patient, _, _ in splits]


def _is_complete_session(visit: CohortVisit) -> bool:
    return visit.has_mask and visit.paths.keys() >= set(SEQUENCES)


def _iterate_source_cases(source: Cohort | None, labels: str | None) -> Iterator[_SourceCase]:
    if source is None:
        from twin.simulation.template import build_template_anatomy

        yield _SourceCase("template", build_template_anatomy())
        return
    if source.failures:
        raise InputError(source.failures[0].message)
    source_visits = [next(filter(_is_complete_session, p.visits), None) for p in source.patients]
    for patient, visit in zip(source.patients, source_visits, strict=True):
        # Validate the ID, which becomes a directory name.
        resolve_patient_path(Path(), patient.id)
        if visit is None:
            raise InputError(
                f"Source patient {patient.id} has no visit with all four sequences and a mask. "
                "Add the missing files, or remove the patient from the source cohort."
            )
    for patient, visit in zip(source.patients, filter(None, source_visits), strict=True):
        ((session, scan),) = iterate_scans([visit.require_voxel_input()], labels=labels)
        if not is_evaluable(session.quality):
            raise InputError(
                f"{session.directory} is not evaluable, so it cannot be a source of anatomy. "
                + " ".join(list_messages(session.quality))
            )
        observation = MaskObserver().observe(scan, {})
        if observation.segmentation.partial:
            raise InputError(
                f"{visit.paths[MASK_ROLE]} does not label all three tumour classes. "
                "Use a mask that does, or remove the patient from the source cohort."
            )
        yield _SourceCase(
            patient.id,
            Anatomy.from_observation(observation),
            patient.split,
            patient.origin or patient.id,
            session.overridden_checks,
        )
