"""Commands on a whole cohort. They exit 1 if a visit or a patient failed."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

from typer import Exit, Option

from twin.cli import options
from twin.cli.console import print_json, show_progress
from twin.cli.formatters import cohort as cohort_formatter
from twin.cli.formatters.upgrade import report_upgrades
from twin.core.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Callable

    from twin.cohort.reconciliation.changes import Change
    from twin.cohort.types import Cohort
    from twin.report.replay_summary import CohortSummary


def run_import_command(
    cohort: options.Cohort,
    dry_run: options.DryRun = False,
    manifest: options.Manifest = None,
    labels: options.Labels = None,
    override_checks: options.OverrideChecks = None,
    observer: options.Observer = None,
    model: options.Model = None,
    assimilation: options.Assimilation = None,
    rule: options.Rule = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Ingest every visit of a cohort, with its treatments."""

    def preview_changes(listed_cohort: Cohort) -> list[Change]:
        from twin.cohort.importing import preview_import
        from twin.cohort.workers import Workers

        return preview_import(
            listed_cohort, store, labels=labels, workers=Workers(workers, scheduler)
        )

    loaded_cohort = _load_cohort(
        cohort, None, manifest, labels, dry_run=dry_run, json=json, preview_changes=preview_changes
    )
    patient_ids = [patient.id for patient in loaded_cohort.patients]
    with report_upgrades(patient_ids, store, json=json), show_progress() as progress:
        from twin.cohort.check_overrides import override_cohort_checks
        from twin.cohort.importing import import_cohort
        from twin.cohort.workers import Workers
        from twin.engine.model_selection import ModelSelection

        result = import_cohort(
            override_cohort_checks(loaded_cohort, override_checks or ()),
            store,
            labels=labels,
            choices=ModelSelection(observer, model, assimilation, rule),
            workers=Workers(workers, scheduler),
            progress=progress,
        )
    if json:
        print_json(
            asdict(result) | {"problems": [asdict(problem) for problem in loaded_cohort.problems]}
        )
    else:
        cohort_formatter.print_import_summary(result)
        cohort_formatter.print_exclusions_and_failures(
            problems=loaded_cohort.problems, failures=result.failures
        )
    raise Exit(1 if result.failures else 0)


def run_replay_command(
    cohort: options.Cohort,
    out: options.Out = Path("twin-replay"),
    dry_run: options.DryRun = False,
    manifest: options.Manifest = None,
    labels: options.Labels = None,
    protocol: options.Protocol = "default",
    split: options.Split = None,
    splits: options.Splits = None,
    keep_treated: options.KeepTreated = False,
    include_training: options.IncludeTraining = False,
    observer: options.Observer = None,
    model: options.Models = None,
    rule: options.Rule = None,
    calibration: options.Calibration = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    json: options.Json = False,
) -> None:
    """Score forecasts on a cohort, or on a table of volumes, against the persistence baseline."""
    loaded_cohort = _load_cohort(
        cohort, splits, manifest, labels, dry_run=dry_run, json=json, volumes_suffice=True
    )
    with show_progress() as progress:
        from twin.cohort.workers import Workers
        from twin.evaluation.protocol import PROTOCOLS
        from twin.evaluation.replay import replay

        preset = PROTOCOLS[protocol]
        summary = replay(
            loaded_cohort,
            out,
            protocol=replace(preset, split=split or preset.split, keep_treated=keep_treated),
            models=model or (),
            observer=observer,
            labels=labels,
            rule=rule,
            calibration=calibration,
            include_training=include_training,
            seed=seed,
            workers=Workers(workers, scheduler),
            progress=progress,
        )
    has_scores = bool(summary.scored.patients or summary.volumes.patients)
    _print_and_exit(
        summary,
        cohort_formatter.print_replay_summary,
        out / "report.html",
        json=json,
        has_scores=has_scores,
    )


def run_tune_command(
    cohort: options.Cohort,
    out: options.Out = Path("twin-tuning"),
    labels: options.Labels = None,
    protocol: options.Protocol = "default",
    splits: options.Splits = None,
    keep_treated: options.KeepTreated = False,
    observer: options.Observer = None,
    model: options.Models = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    json: options.Json = False,
) -> None:
    """Tune the OASA rule on a cohort's validation patients."""
    loaded_cohort = _load_cohort(cohort, splits)
    with show_progress() as progress:
        from twin.cohort.workers import Workers
        from twin.evaluation.protocol import PROTOCOLS
        from twin.evaluation.tuning import tune

        summary = tune(
            loaded_cohort,
            out,
            protocol=replace(PROTOCOLS[protocol], keep_treated=keep_treated),
            models=model or (),
            observer=observer,
            labels=labels,
            workers=Workers(workers, scheduler),
            progress=progress,
        )
    _print_and_exit(summary, cohort_formatter.print_tuning_summary, out / "rule.json", json=json)


def run_calibrate_command(
    cohort: options.Cohort,
    out: options.Out = Path("twin-calibration"),
    name: Annotated[
        str | None,
        Option(metavar="TEXT", help="The cohort name that forecasts cite. Default: COHORT."),
    ] = None,
    credit: Annotated[str | None, Option(metavar="TEXT", help="The data attribution.")] = None,
    labels: options.Labels = None,
    split: Annotated[
        Literal["all", "train", "validation", "test"], Option(help="The split to fit on.")
    ] = "all",
    splits: options.Splits = None,
    observer: options.Observer = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    json: options.Json = False,
) -> None:
    """Fit the volume intervals to a cohort, or to a table of its volumes."""
    loaded_cohort = _load_cohort(cohort, splits, volumes_suffice=True)
    with show_progress() as progress:
        from twin.cohort.workers import Workers
        from twin.evaluation.calibrating import calibrate

        summary = calibrate(
            loaded_cohort,
            out,
            name=name or cohort.resolve().name,
            credit=credit,
            split=split,
            observer=observer,
            labels=labels,
            workers=Workers(workers, scheduler),
            progress=progress,
        )
    _print_and_exit(
        summary,
        cohort_formatter.print_calibration_summary,
        out / "calibration.json",
        json=json,
        has_scores=summary.volumes.patients > 0,
    )


def run_evaluate_command(
    cohort: options.Cohort,
    out: options.Out = Path("twin-evaluation"),
    observer: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="An observer or checkpoint. Repeat it to compare them."),
    ] = None,
    labels: options.Labels = None,
    split: options.Split = "all",
    splits: options.Splits = None,
    include_training: options.IncludeTraining = False,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    json: options.Json = False,
) -> None:
    """Score observers against a cohort's masks."""
    loaded_cohort = _load_cohort(cohort, splits)
    with show_progress() as progress:
        from twin.cohort.workers import Workers
        from twin.evaluation.observers import evaluate_observers

        summary = evaluate_observers(
            loaded_cohort,
            out,
            observers=observer or (),
            labels=labels,
            split=split or "all",
            include_training=include_training,
            workers=Workers(workers, scheduler),
            progress=progress,
        )
    _print_and_exit(
        summary,
        cohort_formatter.print_observer_scores,
        out / "observers.csv",
        json=json,
        has_scores=summary.scored.patients > 0,
    )


def _load_cohort(
    path: Path,
    splits: Path | None,
    manifest: Path | None = None,
    labels: str | None = None,
    *,
    dry_run: bool = False,
    json: bool = False,
    volumes_suffice: bool = False,
    preview_changes: Callable[[Cohort], list[Change]] | None = None,
) -> Cohort:
    """Read the cohort at `path`. If `dry_run` is True, print its listing and exit."""
    from twin.cohort.dry_run import describe_cohort
    from twin.cohort.label_scheme import apply_label_scheme
    from twin.cohort.layouts import read_cohort
    from twin.cohort.manifest import write_manifest

    if manifest and not dry_run:
        raise InputError(
            f"--manifest {manifest} is an output file and requires --dry-run. "
            "To read a manifest, pass it as COHORT."
        )
    cohort = read_cohort(path, splits=splits, volumes_suffice=volumes_suffice)
    if dry_run:
        cohort = apply_label_scheme(cohort, labels)
        if manifest:
            write_manifest(cohort, manifest)
        changes = preview_changes(cohort) if preview_changes else None
        if json:
            change_fields = {} if changes is None else {"changes": [*map(asdict, changes)]}
            print_json(describe_cohort(cohort) | change_fields)
        else:
            cohort_formatter.print_dry_run(describe_cohort(cohort))
            if changes is not None:
                cohort_formatter.print_import_preview(changes)
            cohort_formatter.print_exclusions_and_failures(
                problems=cohort.problems, output_path=manifest
            )
        raise Exit(0)
    return cohort


def _print_and_exit[Summary: CohortSummary](
    summary: Summary,
    print_scores: Callable[[Summary], None],
    output_path: Path,
    *,
    json: bool,
    has_scores: bool = True,
) -> NoReturn:
    """Print `summary`, then exit with status 1 if it lists a failure or `has_scores` is False."""
    if json:
        print_json(summary.to_json_document())
    else:
        print_scores(summary)
        cohort_formatter.print_exclusions_and_failures(
            problems=summary.problems,
            exclusions=summary.exclusions,
            failures=summary.failures,
            output_path=output_path,
        )
    raise Exit(0 if has_scores and not summary.failures else 1)
