"""Commands that list, verify, rebuild, pin and delete the twins in a store."""

import sys
from typing import Annotated, Any

import typer

import twin
from twin.cli import options
from twin.cli.commands.patient import run_show_command
from twin.cli.console import print_json, print_line, print_table, sanitize_text, show_progress
from twin.cli.formatters.patient import VOLUME_HEADERS, format_volume_cells
from twin.cli.formatters.upgrade import print_upgrade, report_upgrades
from twin.core.errors import InputError, StoreError
from twin.report.formatting import format_count
from twin.stores.catalog import resolve_store_directory


def run_list_command(store: options.Store = None, json: options.Json = False) -> None:
    """List the patients, each with the latest visit."""
    patients: list[dict[str, Any]] = []
    read_errors = {}
    for patient_twin in twin.Twin.all(store):
        try:
            visits = patient_twin.summary().visits
        except StoreError as error:
            read_errors[patient_twin.patient] = str(error)
            continue
        latest = visits[-1].model_dump(mode="json") if visits else None
        patients.append({"patient": patient_twin.patient, "visits": len(visits), "latest": latest})
    if json:
        print_json({"patients": patients, "unreadable": read_errors})
    else:
        print_table(
            f"{format_count(len(patients), 'patient')} in {resolve_store_directory(store)} "
            f"(latest volumes in mL)",
            ("Patient", "Visits", "Latest day", *VOLUME_HEADERS),
            (
                (entry["patient"], entry["visits"], *_format_latest_visit_cells(entry["latest"]))
                for entry in patients
            ),
        )
        for problem in read_errors.values():
            print_line(problem)
    raise typer.Exit(1 if read_errors else 0)


def run_verify_command(
    patient: options.OptionalPatient = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Verify the checksums of all stored data. Exit with status 1 if any is damaged."""
    from twin.engine.lookup import require_patients

    if patient is None:
        require_patients(resolve_store_directory(store))
    patient_twins = twin.Twin.all(store) if patient is None else [twin.Twin.open(patient, store)]
    problems = {}
    with show_progress() as progress:
        for patient_twin in patient_twins:
            progress(f"Checking {patient_twin.patient}")
            try:
                problems[patient_twin.patient] = patient_twin.verify()
            except StoreError as error:
                problems[patient_twin.patient] = [str(error)]
    damaged_patients = [name for name, patient_problems in problems.items() if patient_problems]
    if json:
        print_json({"ok": not damaged_patients, "problems": problems})
    else:
        for name in damaged_patients:
            for problem in problems[name]:
                print_line(problem)
        print_line(
            f"Checked {format_count(len(patient_twins), 'twin')}: "
            f"{len(damaged_patients) or 'none'} damaged."
        )
    raise typer.Exit(1 if damaged_patients else 0)


def run_rebuild_command(
    patient: options.OptionalPatient = None,
    observer: options.Observer = None,
    model: options.Model = None,
    assimilation: options.Assimilation = None,
    rule: options.Rule = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Recompute a twin, or all twins, with other models or new weights."""
    from twin.engine.model_selection import ModelSelection

    model_selection = ModelSelection(observer, model, assimilation, rule)
    if patient is not None:
        with report_upgrades([patient], store, json=json), show_progress() as progress:
            twin.Twin.open(patient, store, progress=progress).rebuild(**vars(model_selection))
        run_show_command(patient, store=store, json=json)
        return

    with show_progress() as progress:
        from twin.cohort.rebuilding import rebuild_store
        from twin.cohort.workers import Workers

        result = rebuild_store(
            store,
            model_selection=model_selection,
            workers=Workers(workers, scheduler),
            progress=progress,
        )
    if json:
        upgrades = [upgrade.model_dump(mode="json") for upgrade in result.upgrades]
        print_json(vars(result) | {"upgrades": upgrades})
    else:
        for upgrade in result.upgrades:
            print_upgrade(upgrade)
        for failure in result.failures.values():
            print_line(failure)
        print_line(
            f"Rebuilt {format_count(len(result.upgrades), 'twin')}; {len(result.unchanged)} "
            f"current or pinned, {len(result.failures)} failed."
        )
    raise typer.Exit(1 if result.failures else 0)


def run_pin_command(
    patient: options.OptionalPatient = None,
    remove: Annotated[bool, typer.Option("--remove", help="Allow upgrades again.")] = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Keep the current weights of a twin, or of all present and future twins in the store."""
    from twin.engine.pinning import set_store_pinned

    unavailable: dict[str, list[str]] = {}
    failures: dict[str, str] = {}
    if patient is not None:
        unavailable[patient] = twin.Twin.open(patient, store).pin_weights(remove=remove)
    else:
        set_store_pinned(resolve_store_directory(store), pinned=not remove)
        for patient_twin in twin.Twin.all(store):
            try:
                unavailable[patient_twin.patient] = patient_twin.pin_weights(remove=remove)
            except StoreError as error:
                failures[patient_twin.patient] = str(error)
    if json:
        print_json({"pinned": not remove, "unavailable": unavailable, "failures": failures})
    else:
        for patient_id, names in unavailable.items():
            if names:
                print_line(
                    f"{patient_id} was computed with weights of {' and '.join(names)} that are no "
                    "longer bundled. To compute with them, pass their files to `twin rebuild`."
                )
        for failure in failures.values():
            print_line(failure)
        target = patient or (
            f"{format_count(len(unavailable), 'twin')}, and each new twin, in "
            f"{resolve_store_directory(store)}"
        )
        print_line(f"{'Unpinned' if remove else 'Pinned'} {target}.")
    raise typer.Exit(1 if failures else 0)


def run_remove_command(
    patient: options.Patient,
    visit: Annotated[str | None, typer.Option(metavar="ID", help="Delete only this visit.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Skip the confirmation prompt.")] = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Permanently delete a patient or one visit."""
    target = patient if visit is None else f"visit {visit} of {patient}"
    if not yes and not sys.stdin.isatty():
        raise InputError(f"Deleting {target} cannot be undone. Add --yes to confirm.")
    if not yes:
        typer.confirm(sanitize_text(f"Permanently delete {target}?"), abort=True, err=True)
    with report_upgrades([patient], store, json=json), show_progress() as progress:
        twin.Twin.open(patient, store, progress=progress).remove(visit)
    if json:
        print_json({"patient": patient, "visit": visit, "removed": True})
    else:
        print_line(f"Deleted {target}.")


def _format_latest_visit_cells(latest: dict[str, Any] | None) -> list[object]:
    if latest is None:
        return [None] * (1 + len(VOLUME_HEADERS))
    return [latest["day"], *format_volume_cells(latest["volumes_ml"])]
