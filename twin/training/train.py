"""Train one of the two networks on a cohort."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import ValidationError

from twin.cohort.label_scheme import resolve_label_scheme
from twin.cohort.splits import assign_splits, find_split_leaks
from twin.cohort.types import Cohort, CohortPatient
from twin.core.errors import InputError
from twin.core.hashing import compute_content_key
from twin.core.labels import Tissue
from twin.core.progress import ProgressCallback, ignore_progress
from twin.core.schema import format_validation_error
from twin.networks.checkpoint import Checkpoint, ModelCard, save_checkpoint
from twin.report.formatting import format_count
from twin.stores.output_directory import create_output_directory
from twin.training.augmentation.series import TrainingPatient
from twin.training.case_table import read_case_table
from twin.training.config import CaseSettings, TrainingConfig
from twin.training.dataset import load_cached_patients
from twin.training.lightning_module import TrainingModule
from twin.training.tasks.forecaster import ForecasterTask
from twin.training.tasks.observer import ObserverTask
from twin.training.trainer import DeviceConfig, fit_module, plot_loss_curves

# The learning-rate factor of fine-tuning, which limits catastrophic forgetting.
FINE_TUNING_RATE_FACTOR = 0.2
# Patch sizes are multiples of this, so that the second phase's 1.5 times are whole tokens too.
PATCH_SIZE_MULTIPLE = 32

TASK_BY_ROLE: dict[str, type[ObserverTask | ForecasterTask]] = {
    "observer": ObserverTask,
    "forecaster": ForecasterTask,
}


def train(
    role: Literal["observer", "forecaster"],
    cohort: Cohort,
    out: Path,
    *,
    preset: str = "compact",
    architecture: Mapping[str, Any] = {},
    start_from: str | Path | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    patience: int | None = None,
    rate: float | None = None,
    patches: int | None = None,
    patch_size: int | None = None,
    seed: int = 0,
    labels: str | None = None,
    cases: Path | None = None,
    trained_on: str | None = None,
    credit: str = "",
    machines: DeviceConfig = DeviceConfig(),
    progress: ProgressCallback = ignore_progress,
) -> Path:
    """Train on the cohort's training split, and return the checkpoint's path.

    Args:
        role: The network to train.
        cohort: The patients. Those without a split are assigned one.
        out: The output directory. It also receives the patch cache, the loss curves and the state
            from which an interrupted run resumes.
        preset: The name of the architecture and its recipe.
        architecture: Fields of the network's configuration that replace the preset's.
        start_from: A checkpoint to fine-tune, or "shipped".
        steps: The step count, in place of the recipe's.
        minutes: A time budget. The schedule ends with it or with `steps`, whichever is first.
        patience: Stop after this many validations without a lower loss.
        rate: The peak learning rate.
        patches: The patches in a batch.
        patch_size: The side of a patch in voxels, a multiple of 32.
        seed: The seed of the initial weights and of every batch.
        labels: The label scheme of the masks, where their files do not specify it.
        cases: A case table, for the observer: see `CaseSettings`.
        trained_on: A description of the data, for the model card.
        credit: The data's credit, for the model card.
        machines: The number of devices and nodes.
        progress: Called with a description of each step.

    Raises:
        InputError: If the cohort, a setting or a file cannot be used, or the checkpoint exists.
        TwinError: If the loss is not finite.
    """
    task_class = TASK_BY_ROLE[role]
    if preset not in task_class.configs:
        raise InputError(f"There is no preset {preset!r}. Use {' or '.join(task_class.configs)}.")
    path = out / f"{task_class.architecture}-{preset}.safetensors"
    if path.exists():
        raise InputError(f"{path} exists already. Move it, or choose another output directory.")
    if problems := cohort.failures + find_split_leaks(cohort.patients):
        raise InputError(problems[0].message)
    if cases and role != "observer":
        raise InputError("--cases applies to the observer only. Remove it to train the forecaster.")
    labels = resolve_label_scheme(cohort, labels)
    case_settings = read_case_table(cases, cohort.patients) if cases else {}

    recipe = task_class.configs[preset]
    if rate is None:
        rate = recipe.learning_rate * (FINE_TUNING_RATE_FACTOR if start_from else 1)
    overrides = {"steps": steps, "minutes": minutes, "patience": patience, "learning_rate": rate}
    recipe = _override_recipe(
        recipe, overrides | {"seed": seed} | _scale_batches(recipe, patches, patch_size)
    )

    start = parent = None
    if start_from:
        shipped = start_from == "shipped"
        start = Checkpoint.from_path_or_default(
            task_class.architecture, None if shipped else start_from
        )
        if (parent := start.card) is None or parent.preset != preset:
            raise InputError(f"{start.path} has no card of the {preset} preset. Check --preset.")
    torch.manual_seed(seed)
    network = task_class.create_network(preset, parent.config if parent else None, architecture)
    if start:
        start.load_into(network)

    create_output_directory(out)
    assigned = assign_splits(cohort).patients
    splits = [[p for p in assigned if p.split == split] for split in ("train", "validation")]

    def load_split(patients: Sequence[CohortPatient]) -> list[TrainingPatient]:
        visits_by_id = load_cached_patients(patients, labels, out, progress)
        return [
            TrainingPatient(visits, case_settings.get(patient_id, CaseSettings()))
            for patient_id, visits in visits_by_id.items()
        ]

    training_patients, validation_patients = map(load_split, splits)
    _check_splits_are_disjoint(training_patients, validation_patients)
    task, validation = task_class(training_patients, recipe), None
    with suppress(InputError):  # a cohort may have no validation patient that the task can use
        validation = task_class(validation_patients, recipe)
    if patience and not validation:
        raise InputError("Early stopping needs validation patients. Name some with --splits.")

    # A run resumes only its own state: other data or settings would invalidate its card.
    config = network.config.model_dump()
    run_key = compute_content_key(
        [[patient.cache_key_parts for patient in patients] for patients in splits],
        [labels, config, recipe.model_dump(), start.info.fingerprint if start else None],
        sorted((patient_id, astuple(case)) for patient_id, case in case_settings.items()),
    )
    run_directory = out / f"{path.stem}-{run_key[:8]}"
    module = TrainingModule(network, task, validation, recipe, progress)
    steps_taken = fit_module(module, run_directory, machines)

    # Early stopping chooses the weights by the validation patients, so the card lists them too.
    fitted = training_patients + (validation_patients if recipe.patience else [])
    used_visits = [visit for visits in task.visits_by_patient for visit in visits]
    card = ModelCard(
        architecture=task_class.architecture,
        preset=preset,
        config=config,
        trained_on=trained_on or _describe_data(task, simulated=cohort.simulated),
        credit=credit,
        recipe=recipe.model_dump() | {"steps_taken": steps_taken},
        horizon_days=task.horizon_days,
        knows_cavities=task.simulates_follow_up
        or any(Tissue.CAVITY in visit.known for visit in used_visits),
        training_scans=tuple(sorted({d for p in fitted for v in p.visits for d in v.scan_digests})),
    )
    save_checkpoint(path, network.cpu(), card.merge_parent_card(parent) if parent else card)
    plot_loss_curves(run_directory)
    for state_path in run_directory.glob("*.ckpt"):
        state_path.unlink()
    return path


def _scale_batches(
    recipe: TrainingConfig, patches: int | None, patch_size: int | None
) -> dict[str, int]:
    """Return the batch shapes of both phases. The second keeps its ratios to the first."""
    overrides: dict[str, int] = {}
    if patches is not None:
        scaled = max(recipe.settled_patches * patches // recipe.patches, 1)
        overrides |= {"patches": patches, "settled_patches": scaled}
    if patch_size is not None:
        if patch_size <= 0 or patch_size % PATCH_SIZE_MULTIPLE:
            raise InputError(
                f"--patch-size must be a positive multiple of {PATCH_SIZE_MULTIPLE}; got "
                f"{patch_size}."
            )
        scaled = recipe.settled_patch_size * patch_size // recipe.patch_size
        overrides |= {"patch_size": patch_size, "settled_patch_size": scaled}
    return overrides


def _override_recipe(
    recipe: TrainingConfig, overrides: Mapping[str, float | None]
) -> TrainingConfig:
    try:
        return TrainingConfig(
            **dict(recipe) | {k: v for k, v in overrides.items() if v is not None}
        )
    except ValidationError as error:
        raise InputError(
            f"A training setting is invalid: {format_validation_error(error)}."
        ) from error


def _check_splits_are_disjoint(
    training: Sequence[TrainingPatient], validation: Sequence[TrainingPatient]
) -> None:
    """Collections overlap, so one scan may appear under two patient IDs."""
    name_by_digest = {
        d: v.name for patient in training for v in patient.visits for d in v.scan_digests
    }
    for patient in validation:
        for visit in patient.visits:
            if shared := name_by_digest.keys() & visit.scan_digests:
                raise InputError(
                    f"{name_by_digest[min(shared)]} (train) and {visit.name} (validation) hold the "
                    "same scan. Remove one, or put both patients in one split with --splits."
                )


def _describe_data(task: ObserverTask | ForecasterTask, *, simulated: bool) -> str:
    visits = format_count(sum(map(len, task.visits_by_patient)), "visit")
    patients = format_count(
        len(task.visits_by_patient), "simulated patient" if simulated else "patient"
    )
    suffix = ", and follow-up simulated from them" if task.simulates_follow_up else ""
    return f"{visits} of {patients}{suffix}"
