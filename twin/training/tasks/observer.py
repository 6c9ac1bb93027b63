"""PGSMT's training task: short series of patches, with unreliable labels of the visit before."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from twin.core.errors import InputError
from twin.core.labels import TUMOUR_TISSUES, Tissue
from twin.core.tissue_levels import T1C
from twin.networks.checkpoint import Architecture
from twin.observers.pgsmt.loss import compute_series_loss
from twin.observers.pgsmt.network import CLASS_COUNT, PGSMT_PRESETS, Pgsmt, PgsmtConfig
from twin.observers.pgsmt.targets import allow_classes, decode_class_sets
from twin.stores.training_cache import CachedVisit
from twin.training.augmentation.fields import PatchRandom
from twin.training.augmentation.intensity import (
    augment_intensities,
    draw_dropped_sequences,
    drop_sequences,
)
from twin.training.augmentation.lesions import CORE
from twin.training.augmentation.series import SeriesSampler, TrainingPatient
from twin.training.batches import Batch, stack_examples
from twin.training.config import TrainingConfig

OBSERVER_CONFIGS = {
    "compact": TrainingConfig(
        steps=9_000,
        optimiser="muon",
        learning_rate=3e-3,
        weight_decay=0.05,
        clip_norm=2.0,
        warmup_steps=100,
        patches=6,
        patch_size=64,
        settle_from=0.8,
    ),
    "wide": TrainingConfig(
        steps=15_000,
        optimiser="muon",
        learning_rate=3e-3,
        weight_decay=0.05,
        clip_norm=2.0,
        warmup_steps=100,
        patches=12,
        patch_size=96,
        settle_from=0.8,
        settled_patches=4,
        settled_patch_size=144,
    ),
    "paper": TrainingConfig(
        steps=34_500,
        optimiser="adamw",
        learning_rate=1e-4,
        weight_decay=1e-5,
        clip_norm=1.0,
        patches=4,
        patch_size=128,
        validate_every=115,
        patience=30,
    ),
}

SERIES_LENGTH_PROBABILITIES = {1: 0.4, 2: 0.45, 3: 0.15}
SEQUENCE_DROP_PROBABILITY = 0.12


class ObserverTask:
    """Uses the visits that have MRI and a mask with all three tumour classes.

    Raises:
        InputError: If there is no such visit.
    """

    architecture: Architecture = "pgsmt"
    configs = OBSERVER_CONFIGS
    horizon_days = None

    def __init__(self, patients: Sequence[TrainingPatient], recipe: TrainingConfig) -> None:
        usable = []
        for patient in patients:
            if visits := [v for v in patient.visits if v.has_mri and v.known >= TUMOUR_TISSUES]:
                usable.append(patient.select_visits(visits))
        if not usable:
            raise InputError("No training visit has MRI and a mask with all three tumour classes.")
        self.visits_by_patient: list[Sequence[CachedVisit]] = [p.visits for p in usable]
        self.simulates_follow_up = any(patient.settings.pre_operative for patient in usable)
        self._sampler = SeriesSampler(usable)

    @staticmethod
    def create_network(
        preset: str, config: Mapping[str, Any] | None, overrides: Mapping[str, Any]
    ) -> Pgsmt:
        """Return a network of a checkpoint's `config`, or else the preset's, with `overrides`."""
        return Pgsmt(PgsmtConfig(**{**(config or dict(PGSMT_PRESETS[preset])), **overrides}))

    def build_batch(
        self, patch_count: int, size: int, rng: np.random.Generator, device: torch.device
    ) -> Batch:
        """Return images, class sets and previous-label inputs, each led by (visit, patient)."""
        lengths, probabilities = zip(*SERIES_LENGTH_PROBABILITIES.items(), strict=True)
        length = min(int(rng.choice(lengths, p=probabilities)), patch_count)
        randoms = (PatchRandom(size, rng, device) for _ in range(patch_count // length))
        return stack_examples([self._build_series(length, random) for random in randoms], dim=1)

    def compute_loss(self, network: nn.Module, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        assert isinstance(network, Pgsmt)
        return compute_series_loss(network, *tensors)

    def _build_series(self, length: int, random: PatchRandom) -> Batch:
        patches, names = self._sampler.draw_series(length, random)
        visits = []
        for index, patch in enumerate(patches):
            dropped = draw_dropped_sequences(SEQUENCE_DROP_PROBABILITY, random)
            images = drop_sequences(augment_intensities(patch.images, random), dropped)
            targets = allow_classes(patch.targets, CORE, CORE) if T1C in dropped else patch.targets
            is_last = index == length - 1
            labels = patch.targets if is_last else _corrupt_labels(patch.targets, random)
            visits.append(Batch((images, targets, labels), names))
        return stack_examples(visits)


def _corrupt_labels(targets: Tensor, random: PatchRandom) -> Tensor:
    """Return labels with simulated observer errors, missing classes, or all unknown."""
    rng = random.rng
    if random.draw_bool(0.15):
        return torch.full_like(targets, CLASS_COUNT)
    # After an operation the brain shifts, and a ventricle may lie where the tumour did.
    shift_mm = 14 if random.draw_bool(0.12) else 2
    shifts = rng.integers(-shift_mm, shift_mm + 1, 3).tolist()
    labels = decode_class_sets(targets).roll(shifts, (0, 1, 2))
    if random.draw_bool(0.25):
        replacement = 0 if random.draw_bool(0.6) else int(rng.choice(list(Tissue)))
        labels.masked_fill_(labels == int(rng.choice(list(Tissue))), replacement)
    for label, threshold in ((0, 0.4), (int(rng.choice(list(Tissue))), 1.8)):
        if random.draw_bool(0.3):
            labels.masked_fill_(random.draw_smooth_noise(18) > threshold, label)
    return labels
