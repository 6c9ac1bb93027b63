"""The settings of a training run, and of each patient in it."""

import math
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from twin.core.schema import Record


@dataclass(frozen=True)
class CaseSettings:
    """How the observer's training uses one patient.

    Attributes:
        pre_operative: The first visit precedes any surgery. It then has no cavity whatever its
            label scheme, and post-operative visits are simulated from it.
        early_convention: The masks follow the BraTS 2018 convention, in which solid non-enhancing
            tumour is core. The loss accepts FLAIR abnormality there too.
        weight: The patient's relative sampling frequency.
    """

    pre_operative: bool = False
    early_convention: bool = False
    weight: float = 1.0


class TrainingConfig(Record):
    """The hyperparameters of a run. The model card stores them under these names.

    A run has two phases. The first takes `patches` patches of `patch_size` voxels a step. The
    second begins at the fraction `settle_from` of the run. It freezes the batch statistics and
    takes larger patches, to approximate the spatial context of whole-brain inference.

    With `patience`, the run stops after that many validations without a lower loss, and keeps the
    best weights. Without it, the run completes and keeps the last.
    """

    steps: int = Field(gt=0)
    minutes: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    optimiser: Literal["adamw", "muon"]
    learning_rate: float = Field(gt=0, allow_inf_nan=False)
    weight_decay: float
    clip_norm: float
    warmup_steps: int = 0
    patches: int = Field(gt=0)
    patch_size: int
    settle_from: float = 1.0
    settled_patches: int = 2
    settled_patch_size: int = 96
    validate_every: int = 200
    patience: int | None = Field(default=None, gt=0)
    seed: int = 0
    augment: bool = True

    def compute_progress(self, step: int, elapsed_seconds: float) -> float:
        """Return the completed fraction of the run, by steps or by time, whichever is larger."""
        by_time = elapsed_seconds / (60 * self.minutes) if self.minutes else 0
        return max(step / self.steps, by_time)

    def get_batch_shape(self, progress: float) -> tuple[int, int]:
        """Return the patch count and the patch size at the completed fraction `progress`."""
        if progress >= self.settle_from:
            return self.settled_patches, self.settled_patch_size
        return self.patches, self.patch_size

    def compute_learning_rate(self, step: int, progress: float) -> float:
        """Warm up linearly, over a tenth of the steps at most; then decay by a cosine to 1%."""
        cosine = (1 + math.cos(math.pi * min(progress, 1))) / 2
        warmup = min((step + 1) / (min(self.warmup_steps, self.steps // 10) + 1), 1)
        return self.learning_rate * warmup * (0.01 + 0.99 * cosine)
