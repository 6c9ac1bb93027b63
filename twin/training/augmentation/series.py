"""Labelled patch series for the observer: real visits, or follow-up simulated from one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from twin.core.errors import InputError
from twin.core.labels import Tissue
from twin.observers.pgsmt.targets import (
    BACKGROUND,
    CAVITY,
    NON_ENHANCING,
    allow_classes,
    encode_labels,
)
from twin.stores.training_cache import CachedVisit
from twin.training.augmentation import lesions
from twin.training.augmentation.fields import PatchRandom
from twin.training.augmentation.patch import Patch
from twin.training.augmentation.resection import Resection
from twin.training.augmentation.spatial import (
    PatchReader,
    PatchTransform,
    draw_brain_centre,
    draw_lesion_centre,
)
from twin.training.config import CaseSettings

type Stage = Literal["tumour", "resected", "ring_recurrence", "tumour_free"]

# The probability of each simulated stage, given the stage before it. None begins a series.
STAGE_TRANSITIONS: dict[Stage | None, dict[Stage, float]] = {
    None: {"tumour": 0.6, "resected": 0.35, "tumour_free": 0.05},
    "tumour": {"tumour": 0.6, "resected": 0.36, "tumour_free": 0.04},
    "resected": {"resected": 0.62, "ring_recurrence": 0.38},
    "ring_recurrence": {"ring_recurrence": 0.6, "resected": 0.4},
    "tumour_free": {"tumour_free": 0.5, "tumour": 0.5},
}
GRAFT_PROBABILITY = 0.15
NODULE_PROBABILITY = 0.15


@dataclass(frozen=True, eq=False)
class TrainingPatient:
    """A patient's cached visits, in time order, with their settings from the case table.

    Raises:
        InputError: If the first visit is listed as pre-operative, but has a cavity.
    """

    visits: Sequence[CachedVisit]
    settings: CaseSettings = field(default_factory=CaseSettings)

    def __post_init__(self) -> None:
        if self.settings.pre_operative and self.visits[0].has_cavity:
            raise InputError(
                f"{self.visits[0].name} is listed as pre_operative, but its mask has a cavity. "
                "Correct the case table or the label scheme."
            )

    def is_cavity_known(self, visit: CachedVisit) -> bool:
        """Return whether the mask of `visit` locates any cavity, or excludes one."""
        is_pre_operative = self.settings.pre_operative and visit is self.visits[0]
        return is_pre_operative or Tissue.CAVITY in visit.known

    def select_visits(self, visits: Sequence[CachedVisit]) -> Self:
        """Keep only `visits`. Without the first visit, none is known to be pre-operative."""
        pre_operative = self.settings.pre_operative and visits[0] is self.visits[0]
        settings = replace(self.settings, pre_operative=pre_operative)
        return replace(self, visits=visits, settings=settings)


class SeriesSampler:
    """Draws series from `patients`, each of whom has at least one visit with MRI."""

    def __init__(self, patients: Sequence[TrainingPatient]) -> None:
        self._patients, self._reader = patients, PatchReader()
        self._has_cavity_labels = any(
            patient.is_cavity_known(visit) for patient in patients for visit in patient.visits
        )
        # Weakly enhancing tumours are rare and have the lowest Dice, so they are oversampled.
        low_grade = np.array([patient.visits[0].low_grade for patient in patients])
        weights = np.where(low_grade, low_grade.sum(), (~low_grade).sum()) ** -0.3
        weights *= [patient.settings.weight for patient in patients]
        self._probabilities = weights / weights.sum()

    def draw_series(self, length: int, random: PatchRandom) -> tuple[list[Patch], tuple[str, ...]]:
        """Return `length` patches of one region in time order, and their source visits' names."""
        patient = self._draw_patient(random)
        is_simulated = patient.settings.pre_operative and (
            len(patient.visits) == 1 or random.draw_bool(0.5)
        )
        visits = [patient.visits[0]] if is_simulated else _draw_visits(patient, length, random)
        focus = visits[random.rng.integers(len(visits))]
        if random.draw_bool(0.8):
            centre = draw_lesion_centre(focus, 0.3 * random.size, random)
        else:
            centre = draw_brain_centre(focus, random)
        transform = PatchTransform.draw_random(centre, random, warp_probability=0.6)
        drift_mm = random.rng.choice((0.0, 1.0, 3.0))
        drifts_mm = [np.zeros(3), *random.rng.normal(0, drift_mm, (length - 1, 3))]
        transforms = [transform.translate_centre(drift) for drift in drifts_mm]
        if is_simulated:
            patches = list(self._simulate_follow_up(patient, transforms, random))
        else:
            pairs = zip(visits, transforms, strict=True)
            patches = [self._read_patch(patient, *pair, random) for pair in pairs]

        onset = random.rng.integers(length)
        if random.draw_bool(GRAFT_PROBABILITY):
            donor = self._draw_patient(random)
            graft = self._read_graft(donor, random)
            patches[onset:] = [lesions.graft_lesion(patch, graft) for patch in patches[onset:]]
            visits.append(donor.visits[0])
        elif random.draw_bool(NODULE_PROBABILITY):
            nodule = lesions.Nodule.draw_random(random)
            patches[onset:] = [nodule.paint_nodule(patch, random) for patch in patches[onset:]]
        return list(_vary_appearance(patches, random)), tuple(visit.name for visit in visits)

    def _draw_patient(self, random: PatchRandom) -> TrainingPatient:
        return self._patients[random.rng.choice(len(self._patients), p=self._probabilities)]

    def _read_patch(
        self,
        patient: TrainingPatient,
        visit: CachedVisit,
        transform: PatchTransform,
        random: PatchRandom,
    ) -> Patch:
        images, labels = self._reader.read_patch(visit, transform, random)
        patch = Patch(images, encode_labels(labels), (images != 0).float(), visit.levels)
        if patient.settings.early_convention:
            patch = lesions.relax_early_core(patch)
        # If no visit labels the class, no loss term would penalise predicting it.
        if patient.is_cavity_known(visit) or not self._has_cavity_labels:
            return patch
        # A scheme without the class leaves a cavity unlabelled, or labels it as necrosis.
        targets = allow_classes(patch.targets, BACKGROUND | NON_ENHANCING, CAVITY)
        return replace(patch, targets=targets)

    def _read_graft(self, donor: TrainingPatient, random: PatchRandom) -> Patch:
        """Most grafts are shrunk, because recurrences are far smaller than tumours at diagnosis."""
        visit, scale = donor.visits[0], random.rng.choice((1, 2, 3), p=(0.3, 0.4, 0.3))
        centre = draw_lesion_centre(visit, scale * random.size / 4, random)
        transform = PatchTransform.draw_random(centre, random, warp_probability=1)
        return self._read_patch(
            donor, visit, replace(transform, axes=scale * transform.axes), random
        )

    def _simulate_follow_up(
        self, patient: TrainingPatient, transforms: list[PatchTransform], random: PatchRandom
    ) -> Iterator[Patch]:
        visit, stages = patient.visits[0], _draw_stages(len(transforms), random)
        resection, collapse = None, random.draw_uniform(0.3, 1)
        for stage, transform in zip(stages, transforms, strict=True):
            has_history = resection is not None
            if stage in ("resected", "ring_recurrence"):
                ring = "ring_recurrence" in stages
                resection = resection or Resection.draw_random(visit, transform, random, ring=ring)
                transform = resection.add_collapse(transform, collapse)
                collapse = min(collapse + random.draw_uniform(-0.1, 0.4), 1)
            patch = self._read_patch(patient, visit, transform, random)
            if stage == "tumour":
                yield patch
            elif resection and stage == "ring_recurrence":
                yield resection.paint_ring_recurrence(patch, random)
            else:
                reflected = transform.reflect_hemisphere((visit.shape[0] - 1) / 2)
                contralateral = self._read_patch(patient, visit, reflected, random)
                healthy = lesions.estimate_healthy_images(patch, contralateral, random)
                if resection:
                    yield resection.paint_cavity(patch, healthy, random, has_history=has_history)
                else:
                    yield lesions.remove_lesions(patch, healthy)


def _draw_stages(length: int, random: PatchRandom) -> list[Stage]:
    stages: list[Stage] = []
    for _ in range(length):
        options = STAGE_TRANSITIONS[stages[-1] if stages else None]
        stages.append(list(options)[random.rng.choice(len(options), p=list(options.values()))])
    return stages


def _draw_visits(patient: TrainingPatient, length: int, random: PatchRandom) -> list[CachedVisit]:
    """Return consecutive visits, or one repeated. A short series repeats its last visit."""
    visits = patient.visits
    if random.draw_bool(0.15):
        return [visits[int(random.rng.integers(len(visits)))]] * length
    start = int(random.rng.integers(max(len(visits) - length, 0) + 1))
    return [visits[min(start + offset, len(visits) - 1)] for offset in range(length)]


def _vary_appearance(patches: list[Patch], random: PatchRandom) -> Iterator[Patch]:
    """Enhancement is redrawn between visits, so that the network cannot copy it from memory."""
    contrast = lesions.draw_lesion_contrast(random) if random.draw_bool(0.25) else None
    fraction = lesions.draw_enhancement_fraction(random, change_probability=0.15)
    for patch in patches:
        patch = lesions.reduce_enhancement(patch, fraction, random)
        if contrast is not None:
            patch = lesions.scale_lesion_contrast(patch, contrast, random)
        if random.draw_bool(0.06):
            patch = lesions.add_haemorrhage(patch, random)
        if random.draw_bool(0.15):
            patch = lesions.add_dural_changes(patch, random)
        yield patch
        if random.draw_bool(0.4):
            fraction = lesions.draw_enhancement_fraction(random, change_probability=0.6)
