"""Rebuild of every twin in a store."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from twin.cohort.types import CohortPatient, Problem
from twin.cohort.workers import Workers
from twin.core.progress import ProgressCallback, ignore_progress
from twin.engine.lookup import require_patients
from twin.engine.model_selection import ModelSelection
from twin.engine.twin import Twin
from twin.engine.upgrade import Upgrade, describe_upgrade
from twin.stores.catalog import resolve_store_directory


@dataclass(frozen=True)
class RebuildResult:
    """The twins whose models changed, the IDs of the others, and each failure's message by ID."""

    upgrades: list[Upgrade]
    unchanged: list[str]
    failures: dict[str, str]


def rebuild_store(
    store: str | Path | None = None,
    *,
    model_selection: ModelSelection = ModelSelection(),
    workers: Workers = Workers(),
    progress: ProgressCallback = ignore_progress,
) -> RebuildResult:
    """Run `Twin.rebuild` on every twin with a visit. Each commits or fails independently.

    Args:
        store: The store directory, or None for the default store.
        model_selection: The models that replace each twin's.
        workers: Where the twins are processed.
        progress: Receives a message after each twin.

    Raises:
        InputError: If the store has no twin, or a requested model cannot be loaded.
    """
    store_directory = resolve_store_directory(store)
    patients = [CohortPatient(patient, ()) for patient in require_patients(store_directory)]
    task = partial(_rebuild_patient, store_directory.resolve(), model_selection.resolve_paths())
    outcomes = {}
    for patient, outcome in workers.map_patients(task, patients):
        outcomes[patient.id] = outcome
        progress(f"Rebuilt {len(outcomes)} of {len(patients)} twins")
    result = RebuildResult([], [], {})
    for patient in patients:
        match outcomes[patient.id]:
            case Problem(message=message):
                result.failures[patient.id] = message
            case Upgrade() as upgrade:
                result.upgrades.append(upgrade)
            case None:
                result.unchanged.append(patient.id)
    return result


def _rebuild_patient(
    store_directory: Path, model_selection: ModelSelection, patient: CohortPatient
) -> Upgrade | None:
    twin = Twin.open(patient.id, store_directory)
    before = twin.summary()
    return (
        describe_upgrade(before, twin.rebuild(**vars(model_selection))) if before.visits else None
    )
