"""Evaluation of observers against a cohort's reference masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import ClassVar

import pandas as pd
from pydantic import Field, TypeAdapter

from twin.cohort.label_scheme import resolve_label_scheme
from twin.cohort.types import Cohort, CohortPatient, Problem
from twin.cohort.workers import Workers
from twin.core.errors import InputError
from twin.core.labels import REGIONS, make_tissue_mask
from twin.core.progress import ProgressCallback, ignore_progress
from twin.core.scan import Observation
from twin.core.schema import Record
from twin.engine.model_selection import ModelSelection
from twin.engine.plugins import OBSERVER_REGISTRY, PluginSpec, get_model_info
from twin.engine.twin import Twin
from twin.evaluation.jobs.runner import PatientResult, ingest_evaluable_visits
from twin.evaluation.jobs.selection import Split, run_evaluation, select_split, tabulate_rows
from twin.evaluation.metrics.segmentation import (
    RegionScores,
    compute_fluctuation,
    compute_temporal_variance,
    score_region,
)
from twin.evaluation.output_files import CACHE_DIRECTORY_NAME, write_json, write_rows
from twin.evaluation.rows import ObserverRow
from twin.evaluation.statistics import run_paired_tests
from twin.observers.mask import MaskObserver
from twin.report.replay_summary import CohortSummary
from twin.stores.output_directory import stage_output_directory
from twin.stores.schema.records import ModelRecord

VISIT_METRICS = ("dice", "hd95_mm", "volumetric_similarity")
PATIENT_METRICS = {
    "temporal_variance": compute_temporal_variance,
    "fluctuation": compute_fluctuation,
}
LESION_COUNT_COLUMNS = ("lesions", "lesions_found", "false_lesions")
OBSERVER_COLUMNS = (
    "patient",
    "visit",
    "day",
    "observer",
    "region",
    *VISIT_METRICS,
    "predicted_ml",
    "true_ml",
)


class VisitCounts(Record):
    """The numbers of scored visits and patients."""

    visits: int
    patients: int


class ObserverRegionSummary(Record):
    """One observer's scores for one region: means over people, and totals over visits.

    Attributes:
        temporal_variance: In percent. None, like `fluctuation`, if no patient has two visits.
        hd95_undefined: The number of visits that `hd95_mm` omits because a mask is empty.
        both_empty: The number of visits in which both masks are empty, and Dice is 1.
    """

    observer: str
    region: str
    visits: int
    dice: float
    hd95_mm: float | None
    volumetric_similarity: float
    temporal_variance: float | None
    fluctuation: float | None
    hd95_undefined: int
    both_empty: int
    lesions: int
    lesions_found: int
    false_lesions: int


class ObserverComparison(Record):
    """The `PairedTests` of observer `first` minus observer `second`, with one pair per person."""

    first: str
    second: str
    region: str
    metric: str
    pairs: int
    mean_difference: float | None
    t_p: float | None
    wilcoxon_p: float | None
    effect_size: float | None


class ObserverScores(Record):
    """The scores of all observers. The defaults apply if no visit was scored."""

    scored: VisitCounts = VisitCounts(visits=0, patients=0)
    regions: list[ObserverRegionSummary] = Field(default_factory=list)
    comparisons: list[ObserverComparison] = Field(default_factory=list)


class ObserverSummary(CohortSummary, ObserverScores):
    """The content of observers.json."""


@dataclass(frozen=True)
class ObserverJob:
    """Scores each observer on a patient's visits, in a separate temporary twin per observer."""

    observers: dict[str, ModelRecord]
    labels: str | None

    result_adapter: ClassVar = TypeAdapter(PatientResult[ObserverRow])

    @property
    def identity(self) -> object:
        return [{name: record.identity for name, record in self.observers.items()}, self.labels]

    def run_patient(
        self, patient: CohortPatient, scratch_directory: Path
    ) -> PatientResult[ObserverRow]:
        patient_result: PatientResult[ObserverRow] = PatientResult()
        exclusions_by_visit = {}
        for observer_index, (name, observer) in enumerate(self.observers.items()):
            twin = Twin.open(str(observer_index), scratch_directory)
            model_selection = ModelSelection(str(observer), "persistence")
            results = ingest_evaluable_visits(twin, patient, self.labels, model_selection)
            for visit, result in zip(patient.visits, results, strict=True):
                patient_result.record_visit(result)
                if isinstance(result, Problem):
                    exclusions_by_visit[visit.name] = result
                    continue
                patient_result.rows.extend(
                    ObserverRow(
                        visit=visit.name,
                        marks=result.scan_digests,
                        day=visit.day,
                        observer=name,
                        region=region,
                        **vars(scores),
                    )
                    for region, scores in _score_regions(twin.observation(result.id))
                )
        # Observers are compared on the same visits.
        rows = [row for row in patient_result.rows if row.visit not in exclusions_by_visit]
        return replace(patient_result, rows=rows, exclusions=list(exclusions_by_visit.values()))


def evaluate_observers(
    cohort: Cohort,
    out: Path,
    *,
    observers: Sequence[PluginSpec] = (),
    labels: str | None = None,
    split: Split = "all",
    include_training: bool = False,
    workers: Workers = Workers(),
    progress: ProgressCallback = ignore_progress,
) -> ObserverSummary:
    """Score observers against the masks of `cohort`, and return the content of `observers.json`.

    Args:
        cohort: The patients.
        out: The directory for `observers.csv`, `observers.json` and the job files.
        observers: The observers to score and compare. Default: PGSMT.
        labels: The label scheme of the masks.
        split: The patients to score.
        include_training: Also score patients that an observer was trained on.
        workers: Where the patients are processed.
        progress: Receives a message for each step.

    Raises:
        InputError: If no visit has both MRI and a mask, an option is invalid, or `out` cannot be
            used.
        StoreError: If a result cannot be written.
    """
    observer_records = {
        str(spec): OBSERVER_REGISTRY.resolve_spec(spec)
        for spec in observers or [OBSERVER_REGISTRY.default]
    }
    patients, exclusions = select_split(cohort, split)
    scorable_patients = list(_select_scorable_patients(patients, exclusions))
    if not scorable_patients:
        raise InputError(
            "No visit has both MRI and a mask, so no observer can be scored. Add visits "
            "that have both."
        )
    models_under_test = [
        get_model_info(OBSERVER_REGISTRY.load_plugin(observer))
        for observer in observer_records.values()
    ]
    result = run_evaluation(
        ObserverJob(observer_records, resolve_label_scheme(cohort, labels)),
        scorable_patients,
        out / CACHE_DIRECTORY_NAME,
        models_under_test=() if include_training else models_under_test,
        workers=workers,
        progress=progress,
    )
    rows = tabulate_rows(result.rows)
    cohort_summary = result.with_exclusions(exclusions).summarize_cohort(cohort)
    summary = ObserverSummary(**dict(_summarize_observers(rows)), **dict(cohort_summary))
    with stage_output_directory(out) as directory:
        write_rows(directory / "observers.csv", rows, OBSERVER_COLUMNS + LESION_COUNT_COLUMNS)
        write_json(directory / "observers.json", summary.to_json_document())
    return summary


def _select_scorable_patients(
    patients: Sequence[CohortPatient], exclusions: list[Problem]
) -> Iterator[CohortPatient]:
    """Yield the patients with a scorable visit, and append unscorable visits to `exclusions`.

    Visits with MRI and no mask are still ingested, because they update an observer's memory.
    """
    for patient in patients:
        for visit in patient.visits:
            if not (visit.has_images and visit.has_mask):
                missing_input = "mask" if visit.has_images else "MRI"
                message = f"{patient.id}, {visit.name} has no {missing_input}."
                exclusions.append(
                    Problem(patient.id, visit.name, f"no-{missing_input.lower()}", message)
                )
        visits = tuple(visit for visit in patient.visits if visit.has_images)
        if any(visit.has_mask for visit in visits):
            yield replace(patient, visits=visits)


def _score_regions(observation: Observation) -> Iterator[tuple[str, RegionScores]]:
    """Yield the name and scores of each region that both the observer and the mask know."""
    if observation.scan.mask is None:
        return
    segmentations = (
        observation.segmentation,
        MaskObserver().observe(observation.scan, {}).segmentation,
    )
    for region, tissues in REGIONS.items():
        if all(segmentation.volumes_ml[region] is not None for segmentation in segmentations):
            yield (
                region,
                score_region(
                    *(
                        make_tissue_mask(segmentation.labels, tissues)
                        for segmentation in segmentations
                    )
                ),
            )


def _summarize_observers(rows: pd.DataFrame) -> ObserverScores:
    if rows.empty:
        return ObserverScores()
    rows = rows.astype(dict.fromkeys(VISIT_METRICS, float))
    groups = rows.groupby(["observer", "region"], sort=False)
    person_scores = {key: _aggregate_by_person(group) for key, group in groups}
    regions = [
        ObserverRegionSummary(
            observer=observer,
            region=region,
            visits=len(group),
            **{
                metric: None if pd.isna(value) else value
                for metric, value in person_scores[observer, region].mean().items()
            },
            hd95_undefined=int(group["hd95_mm"].isna().sum()),
            both_empty=int((group["predicted_ml"] + group["true_ml"] == 0).sum()),
            **{name: int(group[name].sum()) for name in LESION_COUNT_COLUMNS},
        )
        for (observer, region), group in groups
    ]
    comparisons = []
    for (first, region), (second, second_region) in combinations(person_scores, 2):
        if region != second_region:
            continue
        for metric in (*VISIT_METRICS, *PATIENT_METRICS):
            pairs = pd.concat(
                [person_scores[name, region][metric] for name in (first, second)], axis=1
            )
            tests = run_paired_tests(*pairs.dropna().T.to_numpy())
            comparisons.append(
                ObserverComparison(
                    first=first, second=second, region=region, metric=metric, **vars(tests)
                )
            )
    visits = rows.drop_duplicates(["patient", "visit"])
    scored = VisitCounts(visits=len(visits), patients=visits["patient"].nunique())
    return ObserverScores(scored=scored, regions=regions, comparisons=comparisons)


def _aggregate_by_person(rows: pd.DataFrame) -> pd.DataFrame:
    """Average each metric per person, so that a long follow-up does not count as many samples."""
    patients = [
        {"person": person, **visits[list(VISIT_METRICS)].mean()}
        | {
            metric: compute_metric(list(visits["predicted_ml"]), list(visits["true_ml"]))
            for metric, compute_metric in PATIENT_METRICS.items()
        }
        for (person, _), visits in rows.groupby(["person", "patient"])
    ]
    return pd.DataFrame(patients).set_index("person").astype(float).groupby("person").mean()
