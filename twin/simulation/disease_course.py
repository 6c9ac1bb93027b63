"""Sampling of a disease course: visit days, volumes and treatments, without images."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import ndtr

from twin.core.treatment import Treatment

# Quantiles of real follow-up (MU-Glioma-Post): the interval between visits, and the ratio of core
# volumes 60 to 120 days apart. The outermost values are assumed bounds.
FOLLOW_UP_QUANTILE_LEVELS = (0.0, 0.05, 0.25, 0.5, 0.75, 0.95, 1.0)
INTERVAL_DAYS_QUANTILES = (14, 25, 48, 77, 103, 180, 270)
CORE_RATIO_QUANTILES = (0.01, 0.04, 0.40, 1.12, 1.99, 6.07, 12.0)

TYPICAL_CORE_ML = 6.0
TYPICAL_FLAIR_ML = 35.0
MIN_CORE_ML = 0.1
MAX_CORE_ML = 110.0
MAX_FLAIR_ML = 170.0
PSEUDOPROGRESSION_DAYS = 84

DiseaseEvent = Literal["resection", "new-lesion", "pseudoprogression", "response", "stable"]


@dataclass(frozen=True)
class DiseaseStage:
    """The disease at one visit. `flair_ml` is the volume of the abnormality around the core.

    `event` is the event since the previous visit, or None for ordinary growth or shrinkage.
    """

    day: int
    core_ml: float
    flair_ml: float
    event: DiseaseEvent | None = None


@dataclass(frozen=True)
class DiseaseCourse:
    stages: tuple[DiseaseStage, ...]
    treatments: tuple[Treatment, ...] = ()


def sample_disease_course(
    initial_stage: DiseaseStage, visit_count: int, rng: np.random.Generator
) -> DiseaseCourse:
    """Return a random course of `visit_count` visits that starts with `initial_stage`."""
    stages = [initial_stage]
    treatments = []
    pseudoprogression_window = range(0)
    if visit_count > 1 and rng.random() < 0.75:
        stages.append(_sample_postoperative_stage(initial_stage, rng))
        start_day = initial_stage.day + int(rng.integers(21, 43))
        pseudoprogression_window = range(start_day + 14, start_day + 42 + PSEUDOPROGRESSION_DAYS)
        treatments = [
            Treatment("surgery", initial_stage.day + 1),
            Treatment("radiotherapy", start_day, start_day + 42),
            Treatment("chemotherapy", start_day, start_day + 42),
        ]
    while len(stages) < visit_count:
        previous = stages[-1]
        day = previous.day + _sample_interval_days(rng)
        if previous.event == "pseudoprogression":
            baseline, volume_ratio = stages[-2], rng.uniform(0.5, 1.1)
            stage = DiseaseStage(
                day, volume_ratio * baseline.core_ml, volume_ratio * baseline.flair_ml
            )
        elif day in pseudoprogression_window and rng.random() < 0.3:
            apparent_core_ml = max(previous.core_ml, 0.5) * rng.uniform(1.5, 3.5)
            stage = DiseaseStage(
                day, apparent_core_ml, previous.flair_ml * 1.4, "pseudoprogression"
            )
        elif rng.random() < (0.4 if previous.event == "stable" else 0.08):
            stage = replace(previous, day=day, event="stable")
        else:
            stage, new_treatments = _sample_drug_treatment(
                previous, _sample_next_stage(previous, day, rng), rng
            )
            treatments += new_treatments
        stages.append(stage)
    return DiseaseCourse(tuple(stages), tuple(t for t in treatments if t.day <= stages[-1].day))


def _sample_interval_days(rng: np.random.Generator) -> int:
    return round(np.interp(rng.random(), FOLLOW_UP_QUANTILE_LEVELS, INTERVAL_DAYS_QUANTILES))


def _sample_postoperative_stage(previous: DiseaseStage, rng: np.random.Generator) -> DiseaseStage:
    residual_ml = 0.0 if rng.random() < 0.25 else previous.core_ml * rng.uniform(0.03, 0.4)
    flair_ml = previous.flair_ml * rng.uniform(0.15, 0.9)
    return DiseaseStage(
        previous.day + _sample_interval_days(rng), residual_ml, flair_ml, "resection"
    )


def _sample_next_stage(previous: DiseaseStage, day: int, rng: np.random.Generator) -> DiseaseStage:
    horizon_scale = min(np.sqrt((day - previous.day) / 90), 1.3)
    if previous.core_ml == 0:
        core_ml = rng.lognormal(0.3, 0.9) if rng.random() < 0.7 else 0.0
    else:
        # Large tumours are treated and small ones recur, so successive changes anticorrelate.
        log_size = np.log(previous.core_ml / TYPICAL_CORE_ML) / 1.5
        quantile_level = ndtr(-0.4 * log_size + rng.standard_normal())
        core_ml = previous.core_ml * np.exp(
            horizon_scale
            * np.interp(quantile_level, FOLLOW_UP_QUANTILE_LEVELS, np.log(CORE_RATIO_QUANTILES))
        )
    core_ml = min(core_ml, MAX_CORE_ML) if core_ml >= MIN_CORE_ML else 0.0
    if core_ml == 0 and rng.random() < 0.3:
        return DiseaseStage(day, 0.0, 0.0)
    flair_ml = max(previous.flair_ml, 1.0)
    flair_ml *= np.exp(
        0.4 * np.log((core_ml + 2) / (previous.core_ml + 2))
        + horizon_scale * (0.25 * np.log(TYPICAL_FLAIR_ML / flair_ml) + 0.3 * rng.standard_normal())
    )
    has_new_lesion = core_ml > previous.core_ml + 0.3 and rng.random() < 0.35
    flair_ml = float(min(flair_ml, MAX_FLAIR_ML))
    return DiseaseStage(day, float(core_ml), flair_ml, "new-lesion" if has_new_lesion else None)


def _sample_drug_treatment(
    previous: DiseaseStage, stage: DiseaseStage, rng: np.random.Generator
) -> tuple[DiseaseStage, list[Treatment]]:
    """Sample a drug treatment conditional on the outcome, and return it with the updated stage.

    The real quantiles pool treated and untreated intervals. Most large responses follow a new drug,
    and some drugs have no effect.
    """
    responds = stage.core_ml < 0.5 * previous.core_ml
    if rng.random() > (0.7 if responds else 0.12):
        return stage, []
    kind = "antiangiogenic" if rng.random() < 0.4 else "chemotherapy"
    drug = Treatment(kind, previous.day + int(rng.integers(1, 11)), stage.day)
    return (replace(stage, event="response") if responds else stage), [drug]
