"""SegMamba's training task: from one visit's state to a later visit's proxy."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from twin.core.errors import InputError
from twin.core.labels import TUMOUR_TISSUES, Tissue
from twin.core.proxy import compute_tumour_proxy
from twin.forecasters.segmamba.inference import stack_input_channels
from twin.forecasters.segmamba.loss import compute_forecast_loss
from twin.forecasters.segmamba.network import SEGMAMBA_PRESETS, SegMamba, SegMambaConfig
from twin.networks.checkpoint import Architecture
from twin.stores.training_cache import CachedVisit
from twin.training.augmentation.fields import PatchRandom
from twin.training.augmentation.intensity import (
    augment_intensities,
    draw_dropped_sequences,
    drop_sequences,
)
from twin.training.augmentation.series import TrainingPatient
from twin.training.augmentation.spatial import PatchReader, PatchTransform, draw_lesion_centre
from twin.training.batches import Batch, stack_examples
from twin.training.config import TrainingConfig

FORECASTER_CONFIGS = {
    "compact": TrainingConfig(
        steps=2_000,
        optimiser="muon",
        learning_rate=2e-3,
        weight_decay=0.05,
        clip_norm=1.0,
        warmup_steps=50,
        patches=4,
        patch_size=64,
        settle_from=0.9,
        settled_patches=1,
        settled_patch_size=128,
    ),
    "paper": TrainingConfig(
        steps=2_400,
        optimiser="adamw",
        learning_rate=1.1844e-4,
        weight_decay=7.1145e-4,
        clip_norm=0.5,
        patches=4,
        patch_size=128,
        validate_every=200,
        patience=12,
        augment=False,
    ),
}

MAX_INTERVAL_DAYS = 270


class VisitPair(NamedTuple):
    source: CachedVisit
    target: CachedVisit
    interval_days: int


class ForecasterTask:
    """Uses pairs of dated visits with no new treatment between them.

    Raises:
        InputError: If there is no such pair.
    """

    architecture: Architecture = "segmamba"
    configs = FORECASTER_CONFIGS
    simulates_follow_up = False

    def __init__(self, patients: Sequence[TrainingPatient], recipe: TrainingConfig) -> None:
        by_patient = [pairs for patient in patients if (pairs := _find_pairs(patient.visits))]
        self.pairs = [pair for pairs in by_patient for pair in pairs]
        if not self.pairs:
            raise InputError(
                "No training patient has two dated visits with masks and no new treatment "
                "between them."
            )
        self.visits_by_patient: list[Sequence[CachedVisit]] = [
            list({visit for pair in pairs for visit in (pair.source, pair.target)})
            for pairs in by_patient
        ]
        intervals = [pair.interval_days for pair in self.pairs]
        self.horizon_days: tuple[int, int] | None = (min(intervals), max(intervals))
        self._augment, self._reader = recipe.augment, PatchReader()

    @staticmethod
    def create_network(
        preset: str, config: Mapping[str, Any] | None, overrides: Mapping[str, Any]
    ) -> SegMamba:
        """Return a network with a zero head, which starts as the persistence forecast."""
        network = SegMamba(
            SegMambaConfig(**{**(config or dict(SEGMAMBA_PRESETS[preset])), **overrides})
        )
        for parameter in network.head.parameters():
            nn.init.zeros_(parameter)
        return network

    def build_batch(
        self, patch_count: int, size: int, rng: np.random.Generator, device: torch.device
    ) -> Batch:
        """Return network inputs (patch, 7, x, y, z) and target proxies (patch, x, y, z)."""
        randoms = (PatchRandom(size, rng, device) for _ in range(patch_count))
        return stack_examples([self._build_example(random) for random in randoms])

    def compute_loss(self, network: nn.Module, tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        inputs, target = tensors
        return compute_forecast_loss(network(inputs).float(), inputs, target)

    def _build_example(self, random: PatchRandom) -> Batch:
        source, target, interval_days = self.pairs[random.rng.integers(len(self.pairs))]
        # The patch is centred on the source alone: the target would leak where the tumour goes.
        if self._augment:
            centre = draw_lesion_centre(source, 20, random)
            transform = PatchTransform.draw_random(centre, random, warp_probability=0.3)
        else:
            transform = PatchTransform.from_crop(source.lesion_centre, random.size)
        images, labels = self._reader.read_patch(source, transform, random)
        target_labels = self._reader.read_patch(target, transform, random)[1]
        known = source.known & target.known
        if self._augment:
            # The forecaster must also serve masks without MRI, and masks of enhancement alone.
            dropped = draw_dropped_sequences(0.15, random)
            images = drop_sequences(augment_intensities(images, random), dropped)
            images *= random.draw_bool(0.75)
            if Tissue.ENHANCING in known and random.draw_bool(0.15):
                known = frozenset({Tissue.ENHANCING})
        cavity = (labels == Tissue.CAVITY.value) & (Tissue.CAVITY in known)
        proxy, target_proxy = (
            torch.from_numpy(compute_tumour_proxy(patch.cpu().numpy(), known)).to(random.device)
            for patch in (labels, target_labels)
        )
        inputs = stack_input_channels(images, proxy, cavity, interval_days)
        return Batch((inputs, target_proxy), (source.name, target.name))


def _find_pairs(visits: Sequence[CachedVisit]) -> list[VisitPair]:
    """Return the pairs that are one or two visits apart, with no new treatment between them.

    No pair spans an undated visit, because the treatments on either side of it are unknown.
    """
    pairs = []
    for first, last in combinations(range(len(visits)), 2):
        source, target = visits[first], visits[last]
        if last - first > 2 or source.day is None or target.day is None:
            continue
        treated = any(v.newly_treated or v.day is None for v in visits[first + 1 : last + 1])
        days = target.day - source.day
        if (
            0 < days <= MAX_INTERVAL_DAYS
            and not treated
            and source.known & target.known & TUMOUR_TISSUES
        ):
            pairs.append(VisitPair(source, target, days))
    return pairs
