"""Choose OASA's tiers, the calibration threshold and the dilation radius on validation patients."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement, product
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from twin.assimilation.oasa import (
    OasaRule,
    OasaTier,
    apply_update,
    compute_change_burden,
    get_usable_innovation,
)
from twin.cohort.label_scheme import resolve_label_scheme
from twin.cohort.types import Cohort
from twin.cohort.workers import Workers
from twin.core.boxes import crop_with_padding
from twin.core.errors import InputError
from twin.core.progress import ProgressCallback, ignore_progress
from twin.core.volume_distribution import SUPPORT_THRESHOLD
from twin.engine.plugins import PluginSpec
from twin.evaluation.jobs.runner import PatientResult
from twin.evaluation.jobs.triplet import TripletJob
from twin.evaluation.jobs.triplet_cases import TripletCase
from twin.evaluation.methods import raise_to_support
from twin.evaluation.metrics.forecast import score_proxy
from twin.evaluation.output_files import CACHE_DIRECTORY_NAME, write_json
from twin.evaluation.protocol import DEFAULT_PROTOCOL, EvaluationProtocol
from twin.evaluation.rows import SweepRow, SweepScores, TripletRow
from twin.forecasters.baselines import DilationModel
from twin.report.formatting import format_count
from twin.report.replay_summary import CohortSummary, ReportedRule
from twin.stores.output_directory import stage_output_directory

# Each grid includes the OASA paper's values, so its rule is always a candidate.
CANDIDATE_BETAS = (0.0, 0.1, 0.25, 0.5, 1.0)
CANDIDATE_BURDENS = (0.0, 0.001, 0.0025, 0.005, 0.01, 0.02)
CANDIDATE_INNOVATIONS = (0.0025, 0.005, 0.01, 0.015, 0.03)
CANDIDATE_THRESHOLDS = (SUPPORT_THRESHOLD, 0.175, 0.15, 0.125, 0.1, 0.075, 0.05)
CANDIDATE_RADII_MM = (1, 2, 3, 4)


class TuningSummary(CohortSummary):
    """The content of tuning.json.

    Attributes:
        validation_mean_dice: Each method's mean of Dice at 0.2 and 0.5 on the tuning triplets.
    """

    rule: ReportedRule
    validation_mean_dice: dict[str, float]


class SweepJob(TripletJob[SweepRow]):
    """Scores each proposal under every candidate, so that the rule search reads no voxels."""

    cache_name = "SweepJob"
    result_adapter = TypeAdapter(PatientResult[SweepRow])
    without_assimilation = False

    def score_case(self, case: TripletCase, triplet_row: TripletRow) -> Iterator[SweepRow]:
        box = self.get_scoring_box(case)
        (_, latest_state, target_state), proposal = case.states, case.proposals["direct"]
        update = proposal.proxy - latest_state.proxy
        observed, target = (
            crop_with_padding(latest_state.proxy, box),
            crop_with_padding(target_state.proxy, box),
        )
        probability = proposal.change_probability
        cropped_maps = (
            crop_with_padding(update, box),
            None if probability is None else crop_with_padding(probability, box),
        )
        gated = [apply_update(observed, *cropped_maps, beta) for beta in CANDIDATE_BETAS]
        dilated = [
            crop_with_padding(DilationModel(radius).dilate_proxy(latest_state.proxy), box)
            for radius in CANDIDATE_RADII_MM
        ]
        yield SweepRow(
            **vars(triplet_row),
            change_burden=compute_change_burden(update, latest_state.grid.voxel_ml),
            innovation=get_usable_innovation(latest_state),
            gated=[
                [
                    _compute_mean_dice(raise_to_support(p, threshold), target)
                    for threshold in CANDIDATE_THRESHOLDS
                ]
                for p in gated
            ],
            dilated=[_compute_mean_dice(proxy, target) for proxy in dilated],
        )


def tune(
    cohort: Cohort,
    out: Path,
    *,
    protocol: EvaluationProtocol = DEFAULT_PROTOCOL,
    models: Sequence[PluginSpec] = (),
    observer: PluginSpec | None = None,
    labels: str | None = None,
    workers: Workers = Workers(),
    progress: ProgressCallback = ignore_progress,
) -> TuningSummary:
    """Choose OASA's rule on the validation split, and return the content of `tuning.json`.

    Args:
        cohort: The patients.
        out: The directory for `rule.json`, `tuning.json` and the job files.
        protocol: The scored region, and whether treated triplets count. Its split is ignored.
        models: Process models, averaged as the seeds of one experiment. Default: SegMamba.
        observer: Labels every visit. By default, a supplied mask is used.
        labels: The label scheme of the masks.
        workers: Where the patients are processed.
        progress: Receives a message for each step.

    Raises:
        InputError: If no validation patient has a triplet, an option is invalid, or `out` cannot
            be used.
        StoreError: If a result cannot be written.
    """
    job = SweepJob.from_specs(
        replace(protocol, split="validation"),
        models,
        observer,
        resolve_label_scheme(cohort, labels),
        OasaRule(),
    )
    result = job.evaluate_cohort(
        cohort,
        out / CACHE_DIRECTORY_NAME,
        include_training=False,
        workers=workers,
        progress=progress,
    )
    if not result.rows:
        causes = result.failures or [p for p in result.exclusions if p.reason != "other-split"]
        raise InputError(f"No validation patient has a triplet to tune on. {causes[0].message}")
    progress("Searching the rules")
    rule, mean_dice_by_method = select_rule([r.row for r in result.rows])
    triplet_count = len(result.rows) // len(job.models)
    patient_count = len({r.patient for r in result.rows})
    split_description = "simulated validation" if cohort.simulated else "validation"
    tuned_on = (
        f"{format_count(triplet_count, 'triplet')} of "
        f"{format_count(patient_count, f'{split_description} patient')}"
    )
    rule = rule.model_copy(
        update={"tuned_on": tuned_on, "tuning_scans": tuple(sorted(set(result.scan_digests)))}
    )
    summary = TuningSummary(
        rule=rule, validation_mean_dice=mean_dice_by_method, **dict(result.summarize_cohort(cohort))
    )
    with stage_output_directory(out) as directory:
        write_json(directory / "rule.json", rule.model_dump(mode="json"))
        write_json(directory / "tuning.json", summary.to_json_document())
    return summary


def select_rule(rows: Sequence[SweepScores]) -> tuple[OasaRule, dict[str, float]]:
    """Return the rule with the highest mean Dice on `rows`, and each method's mean Dice.

    Ties are resolved in favour of the OASA paper's rule.
    """
    gated, dilated = np.array([r.gated for r in rows]), np.array([r.dilated for r in rows])
    gate_inputs = np.array([(r.change_burden, r.innovation) for r in rows], dtype=float).T

    def compute_dice_by_threshold(rule: OasaRule) -> np.ndarray:
        beta_indices = np.zeros(len(rows), dtype=int)
        for tier in reversed(rule.tiers):
            beta_indices[tier.meets_thresholds(*gate_inputs)] = CANDIDATE_BETAS.index(tier.beta)
        return gated[np.arange(len(rows)), beta_indices].mean(axis=0)

    best_rule = max(_iterate_candidate_rules(), key=lambda rule: compute_dice_by_threshold(rule)[0])
    dice_by_threshold, dice_by_radius = compute_dice_by_threshold(best_rule), dilated.mean(axis=0)
    rule = OasaRule(
        tiers=best_rule.tiers,
        calibration_threshold=CANDIDATE_THRESHOLDS[dice_by_threshold.argmax()],
        dilation_radius_mm=CANDIDATE_RADII_MM[dice_by_radius.argmax()],
    )
    return rule, {
        "persistence": float(gated[:, 0, 0].mean()),
        "oasa, the paper's rule": float(compute_dice_by_threshold(OasaRule())[0]),
        "oasa, tuned": float(dice_by_threshold[0]),
        "oasa-calibrated, tuned": float(dice_by_threshold.max()),
        "dilation, tuned": float(dice_by_radius.max()),
    }


def _compute_mean_dice(proxy: np.ndarray, target: np.ndarray) -> float:
    scores = score_proxy(proxy, target)
    return (scores.dice_02 + scores.dice_05) / 2


def _iterate_candidate_rules() -> Iterator[OasaRule]:
    """Yield the paper's rule, then all rules of its tier structure, most conservative first."""
    yield OasaRule()
    for betas, burdens, innovations in product(
        combinations_with_replacement(CANDIDATE_BETAS, 3),
        combinations_with_replacement(CANDIDATE_BURDENS[::-1], 2),
        combinations_with_replacement(CANDIDATE_INNOVATIONS[::-1], 2),
    ):
        high = OasaTier(name="high", burden=burdens[0], innovation=innovations[0], beta=betas[2])
        mid = OasaTier(name="mid", burden=burdens[0], innovation=innovations[1], beta=betas[1])
        yield OasaRule(tiers=(high, mid, OasaTier(name="low", burden=burdens[1], beta=betas[0])))
