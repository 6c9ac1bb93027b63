"""Terminal output for the cohort commands."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from twin.cli.console import format_number, print_line, print_table
from twin.report import formatting
from twin.report.formatting import METRIC_TITLES, format_count, format_method_cells

if TYPE_CHECKING:
    from twin.cohort.importing import ImportResult
    from twin.cohort.reconciliation.changes import Change
    from twin.cohort.types import Problem
    from twin.evaluation.calibrating import CalibrationSummary
    from twin.evaluation.observers import ObserverSummary
    from twin.evaluation.tuning import TuningSummary
    from twin.report.replay_summary import ProblemRecord, ReplaySummary, VolumeSummary


def print_dry_run(listing: dict[str, Any]) -> None:
    print_table(
        f"{_format_patient_count(listing['patients'], listing['simulated'])} (layout: "
        f"{listing['layout']})",
        ("Patient", "Visit", "Day", "Labels", "Files"),
        (
            (
                visit["patient"],
                visit["visit"],
                visit["day"],
                visit["labels"],
                _format_files(visit["files"]),
            )
            for visit in listing["visits"]
        ),
    )
    from twin.cohort.types import UNREAD_INPUT_REASONS  # slow to import

    for problem in listing["problems"]:
        if problem["reason"] not in UNREAD_INPUT_REASONS:  # These are printed with the counts.
            print_line(problem["message"])
    triplets = listing["triplets"]
    print_line(
        f"{format_count(len(listing['visits']), 'visit')}, "
        f"{format_count(len(listing['treatments']), 'treatment')} "
        f"and {format_count(triplets['candidates'], 'candidate triplet')}; "
        f"{triplets['no_new_treatment']} of those, from "
        f"{format_count(triplets['patients'], 'patient')}, with no new treatment."
    )


def print_import_preview(changes: Sequence[Change]) -> None:
    _print_changes(changes)
    actions = _format_reason_counts(
        c.action for c in changes if c.action not in ("keep", "unlisted")
    )
    print_line(f"Changes that an import would make: {actions or 'none'}.")


def _print_changes(changes: Sequence[Change]) -> None:
    """Print one line per change, and one for all unlisted patients."""
    unlisted_ids = [c.patient for c in changes if c.action == "unlisted" and c.visit is None]
    for change in changes:
        if change.action != "unlisted" or change.visit:
            print_line(change.message)
    if unlisted_ids:
        print_line(f"In the store but not in the cohort, and kept: {', '.join(unlisted_ids)}.")


def print_import_summary(result: ImportResult) -> None:
    corrected_ids = {change.patient for change in result.changes if change.action != "add"}
    _print_changes([change for change in result.changes if change.patient in corrected_ids])
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in sorted(result.outcomes.items()))
    print_line(f"Visits: {outcomes or 'none ingested'}.")
    for problem in result.not_evaluable:
        print_line(problem.message)


def print_replay_summary(summary: ReplaySummary) -> None:
    if summary.layout != "volumes":
        _print_map_scores(summary)
    _print_volume_scores("Volume intervals", summary.volumes, summary.simulated)


def print_calibration_summary(summary: CalibrationSummary) -> None:
    _print_volume_scores("Refitted intervals", summary.volumes, summary.simulated)
    _print_volume_scores("Shipped intervals", summary.shipped, summary.simulated)
    for region in summary.volumes.regions:
        if region not in summary.refitted:
            print_line(
                f"Too few changes in {region} volume are known, so it keeps the shipped model."
            )
    print_line(
        "To use the refit, pass the file to --calibration in `twin forecast` or `twin replay`."
    )


def _print_volume_scores(title: str, volumes: VolumeSummary, simulated: bool) -> None:
    if not volumes.patients:
        print_line(formatting.NO_VOLUMES_MESSAGE)
        return
    title = f"{title}, on {_format_patient_count(volumes.patients, simulated)}"
    print_table(
        title, formatting.VOLUME_SCORE_HEADERS, formatting.format_volume_score_rows(volumes)
    )
    print_line(formatting.format_calibration_note(volumes))


def _print_map_scores(summary: ReplaySummary) -> None:
    scored = summary.scored
    if summary.methods:
        patients = _format_patient_count(scored.patients, summary.simulated)
        print_table(
            f"{format_count(scored.triplets, 'triplet')} of {patients}",
            ("Method", *METRIC_TITLES.values()),
            ((name, *format_method_cells(means)) for name, means in summary.methods.items()),
        )
        if both_empty_count := summary.methods["persistence"].both_empty_02:
            print_line(
                f"In {both_empty_count:g} of these triplets, the last scan and the target are both "
                "empty, so Dice is 1."
            )
        print_line(formatting.format_gains_note(summary.gains or {}))
    for sentence in summary.conclusion:
        print_line(sentence)
    print_line("oasa-calibrated and dilation are post-processing controls, not growth models.")
    for model in summary.models:
        training_data = f", trained on: {model.trained_on}" if model.trained_on else ""
        print_line(f"Model: {model.name}{training_data}.")
    if summary.protocol.include_training:
        print_line("Caution: training patients were included, so the scores may be optimistic.")


def print_tuning_summary(summary: TuningSummary) -> None:
    rule = summary.rule
    print_table(
        f"Tiers, tuned on {rule.tuned_on}",
        ("Tier", "Minimum change burden", "Minimum innovation", "Beta"),
        ((tier.name, tier.burden, tier.innovation, tier.beta) for tier in rule.tiers),
    )
    print_line(
        f"The calibration threshold is {rule.calibration_threshold}, "
        f"and the dilation radius is {rule.dilation_radius_mm} mm."
    )
    print_table(
        "Scores on the tuning patients (optimistic for the tuned methods)",
        ("Method", "Mean of Dice at 0.2 and 0.5"),
        (
            (name, format_number(mean_dice, 4))
            for name, mean_dice in summary.validation_mean_dice.items()
        ),
    )


def print_observer_scores(summary: ObserverSummary) -> None:
    scored = summary.scored
    print_table(
        f"{format_count(scored.visits, 'visit')} of "
        f"{_format_patient_count(scored.patients, summary.simulated)}",
        ("Observer", "Region", "Dice", "HD95 mm", "VS", "TV %", "ISF %", "TP", "FP"),
        (
            (
                *(
                    scores.observer,
                    scores.region,
                    format_number(scores.dice, 3),
                    format_number(scores.hd95_mm, 1),
                ),
                format_number(scores.volumetric_similarity, 3),
                *(format_number(scores.temporal_variance, 1), format_number(scores.fluctuation, 1)),
                *(f"{scores.lesions_found} of {scores.lesions}", scores.false_lesions),
            )
            for scores in summary.regions
        ),
    )
    print_line("VS: volumetric similarity. TV: temporal variance. ISF: inter-scan fluctuation.")
    print_line("TP: reference lesions detected. FP: false-positive lesions.")
    for scores in summary.regions:
        if scores.hd95_undefined:
            print_line(
                f"{scores.observer}, {scores.region}: HD95 excludes "
                f"{format_count(scores.hd95_undefined, 'visit')} "
                f"with an empty mask; in {scores.both_empty} both are empty, and Dice is 1."
            )
    if summary.comparisons:
        print_table(
            "Paired by patient",
            (
                "Observers",
                "Region",
                "Metric",
                "Pairs",
                "Difference",
                "t-test p",
                "Wilcoxon p",
                "Cohen's d",
            ),
            (
                (
                    *(
                        f"{comparison.first} - {comparison.second}",
                        comparison.region,
                        comparison.metric,
                        comparison.pairs,
                    ),
                    *(
                        format_number(value, 4)
                        for value in (
                            comparison.mean_difference,
                            comparison.t_p,
                            comparison.wilcoxon_p,
                            comparison.effect_size,
                        )
                    ),
                )
                for comparison in summary.comparisons
            ),
        )


def print_exclusions_and_failures(
    *,
    problems: Sequence[Problem | ProblemRecord] = (),
    exclusions: Sequence[Problem | ProblemRecord] = (),
    failures: Sequence[Problem | ProblemRecord] = (),
    output_path: Path | None = None,
) -> None:
    """Print `problems` and `exclusions` counted by reason, each failure, and `output_path`."""
    from twin.cohort.types import UNREAD_INPUT_REASONS  # slow to import

    for problem in problems:
        if problem.reason in UNREAD_INPUT_REASONS:
            print_line(problem.message)
    for heading, entries in (
        ("Problems in the cohort's files", problems),
        ("Excluded", exclusions),
    ):
        if entries:
            print_line(f"{heading}: {_format_reason_counts(entry.reason for entry in entries)}.")
    for failure in failures:
        print_line(f"Failed: {failure.message}")
    if output_path:
        print_line(f"Wrote {output_path}.")


def _format_patient_count(patient_count: int, simulated: bool) -> str:
    return format_count(patient_count, "simulated patient" if simulated else "patient")


def _format_files(files: dict[str, str]) -> str:
    return ", ".join(f"{role}={Path(path).name}" for role, path in files.items())


def _format_reason_counts(reasons: Iterable[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in Counter(reasons).most_common())
