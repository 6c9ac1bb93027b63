"""Commands on one patient: ingest, treat, forecast, show, report and export."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

import twin
from twin.cli import options
from twin.cli.console import print_json, print_line, show_progress
from twin.cli.formatters.forecast import print_forecast, print_forecast_score
from twin.cli.formatters.patient import print_review, print_visits
from twin.cli.formatters.upgrade import report_upgrades
from twin.core.errors import InputError
from twin.core.quality import list_messages
from twin.core.treatment import TREATMENT_KINDS, SameDayScan
from twin.report.formatting import format_count

if TYPE_CHECKING:
    from twin.engine.ingest.types import IngestResult


RegionOption = Annotated[
    Literal["enhancing", "whole"] | None,
    Option(help="Assess response on this region only. Use whole for low-grade tumours."),
]
CriteriaOption = Annotated[
    Literal["rano-2.0", "rano-2010"],
    Option(help="The response criteria. rano-2010 counts T2/FLAIR and non-measurable disease."),
]
MeasurementOption = Annotated[
    Literal["volume", "area"],
    Option(help="Compare volumes, or the target lesions' summed diameter products."),
]


def run_ingest_command(
    patient: options.Patient,
    session_dir: Annotated[
        Path, Argument(help="The session: a directory of NIfTI or DICOM, or a zip of DICOM.")
    ],
    day: options.Day = None,
    date: options.Date = None,
    day_zero: options.DayZero = None,
    labels: options.Labels = None,
    visit: Annotated[str | None, Option(metavar="ID", help="The visit to replace.")] = None,
    series: options.Series = None,
    same_patient: options.SamePatient = False,
    override_checks: options.OverrideChecks = None,
    observer: options.Observer = None,
    model: options.Model = None,
    assimilation: options.Assimilation = None,
    rule: options.Rule = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Add a visit: segment its scan and assimilate the result."""
    with report_upgrades([patient], store, json=json), show_progress() as progress:
        result = twin.Twin.open(patient, store, progress=progress).ingest(
            session_dir,
            day=day,
            date=date,
            day_zero=day_zero,
            labels=labels,
            visit=visit,
            series=series,
            same_patient=same_patient,
            override_checks=override_checks or (),
            observer=observer,
            model=model,
            assimilation=assimilation,
            rule=rule,
        )
    if json:
        print_json(result.model_dump(mode="json"))
        return
    print_visits(f"{patient}: visit {result.outcome}", [result])
    _print_ingest_details(result)
    for message in list_messages(result.quality):
        print_line(f"Quality: {message}")
    if not result.evaluable:
        print_line("The visit is not evaluable: its volumes are unknown, and no result uses it.")
    elif result.partial:
        print_line("Some tumour classes are unknown, so the proxy is partial.")
    if result.day is None:
        print_line(
            "The visit is undated, so it follows the visits ingested before it. "
            "Ingest it again with --day to date it."
        )
    if result.last_forecast:
        print_forecast_score(result.last_forecast)
    if result.recomputed:
        print_line(f"Recomputed {format_count(result.recomputed, 'other visit')}.")


def _print_ingest_details(result: IngestResult) -> None:
    sequences = (
        f"{sequence} ({result.chosen[sequence]})" if sequence in result.chosen else sequence
        for sequence in result.sequences
    )
    print_line(f"Sequences: {', '.join(sequences) or 'none'}.")
    if result.skipped:
        print_line(f"Not used: {', '.join(result.skipped)}.")
    if result.preprocessing:
        print_line(f"Preprocessing: {'; '.join(result.preprocessing)}.")
    registration = result.registration
    distance = f" by {registration.moved_mm:.1f} mm" if registration.moved_mm else ""
    score = "" if registration.score is None else f", score {registration.score:.2f}"
    print_line(f"Registration: {registration.status}{distance}{score}.")
    if registration.doubtful and not result.quality:
        print_line(
            "The registration is doubtful: the scan may be misaligned or belong to another "
            "patient. Inspect it with `twin report`."
        )


def run_treat_command(
    patient: options.Patient,
    kind: Annotated[str, Argument(help=f"One of {', '.join(TREATMENT_KINDS)}.")],
    day: options.Day = None,
    date: options.Date = None,
    end_day: Annotated[int | None, Option(metavar="N", help="The treatment's last day.")] = None,
    note: Annotated[str, Option(help="Free text, stored as given.")] = "",
    same_day_scan: Annotated[
        SameDayScan | None,
        Option(help="For surgery: whether the scans on its day precede it, follow it, or both."),
    ] = None,
    day_zero: options.DayZero = None,
    remove: Annotated[
        bool, Option("--remove", help="Delete the treatment from the record.")
    ] = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Record a treatment, past or planned."""
    with report_upgrades([patient], store, json=json), show_progress() as progress:
        patient_twin = twin.Twin.open(patient, store, progress=progress)
        is_new_patient = not patient_twin.path.exists()
        treatment = patient_twin.treat(
            kind,
            day=day,
            date=date,
            end_day=end_day,
            note=note,
            day_zero=day_zero,
            remove=remove,
            same_day_scan=same_day_scan,
        )
    if json:
        print_json(treatment.to_json())
        return
    patient_label = f"{patient} (a new patient)" if is_new_patient else patient
    print_line(
        f"{patient_label}: {'removed' if remove else 'recorded'} {kind} on day {treatment.day}."
    )


def run_forecast_command(
    patient: options.Patient,
    days: Annotated[
        str,
        Option(
            metavar="N[,N...]",
            help="The horizons in days after the latest visit, as in 90 or 30,90,180.",
        ),
    ] = "90",
    model: options.Model = None,
    assimilation: options.Assimilation = None,
    rule: options.Rule = None,
    calibration: options.Calibration = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write the forecast maps and a figure to this directory."),
    ] = None,
    keep: Annotated[bool, Option(help="Store the forecast in the twin.")] = True,
    verbose: Annotated[
        bool,
        Option(
            "--verbose",
            help="Also print growth probabilities, the point forecast and proxy volumes.",
        ),
    ] = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Forecast the tumour's map and volumes, with their uncertainty."""
    horizons = _parse_horizons(days)
    model_options: dict[str, Any] = {
        "model": model,
        "assimilation": assimilation,
        "rule": rule,
        "calibration": calibration,
    }
    with report_upgrades([patient], store, json=json), show_progress() as progress:
        from twin.engine.trajectory import forecast_trajectory, serialize_trajectory

        patient_twin = twin.Twin.open(patient, store, progress=progress)
        if len(horizons) == 1:
            forecasts = [patient_twin.forecast(horizons[0], out=out, keep=keep, **model_options)]
        else:
            forecasts = forecast_trajectory(
                patient_twin, horizons, out=out, keep=keep, **model_options
            )
    if json:
        print_json(
            serialize_trajectory(forecasts)
            if len(horizons) > 1
            else forecasts[0].record.model_dump(mode="json")
        )
        return
    print_forecast(patient, *(forecast.record for forecast in forecasts), verbose=verbose)
    if out and len(horizons) > 1:
        print_line(f"Wrote trajectory.png, trajectory.json and one directory per horizon in {out}.")
    elif out:
        print_line(
            f"Wrote proxy, probability and expected (.nii.gz) and forecast (.png, .json) in {out}."
        )


def _parse_horizons(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    # Reject leading zeros, so that 1,000 is not parsed as the horizons 1 and 0.
    if not all(re.fullmatch(r"[+-]?(0|[1-9][0-9]{0,17})", part) for part in parts):
        raise InputError(f"--days is {text!r}. Give whole numbers of days, as 90 or 30,90,180.")
    return [int(part) for part in parts]


def run_show_command(
    patient: options.Patient,
    region: RegionOption = None,
    criteria: CriteriaOption = "rano-2.0",
    measurement: MeasurementOption = "volume",
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Print a twin's visits, response, treatments and forecasts."""
    review = twin.Twin.open(patient, store).review(
        region=region, criteria=criteria, measurement=measurement
    )
    if json:
        print_json(review.to_json())
    else:
        print_review(review)


def run_report_command(
    out: Annotated[Path, Option(metavar="FILE.html", help="The HTML file to write.")],
    patient: Annotated[
        str | None, Argument(help="The patient's ID. Default: all patients.")
    ] = None,
    region: RegionOption = None,
    criteria: CriteriaOption = "rano-2.0",
    measurement: MeasurementOption = "volume",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Write an HTML report for one patient, or for all patients sorted by alert severity."""
    if patient is not None:
        with show_progress() as progress:
            review = twin.Twin.open(patient, store, progress=progress).report(
                out, region=region, criteria=criteria, measurement=measurement
            )
        from twin.report.status_text import format_current_status

        if json:
            print_json({"out": str(out), "state": format_current_status(review)})
        else:
            print_line(f"{format_current_status(review)} Wrote {out}.")
        return

    with show_progress() as progress:
        from twin.cohort.reporting import report_cohort
        from twin.cohort.workers import Workers

        worker_config = Workers(workers, scheduler)
        rows = report_cohort(
            out,
            store,
            region=region,
            criteria=criteria,
            measurement=measurement,
            workers=worker_config,
            progress=progress,
        )
    alerts_by_patient = {
        row.patient: [alert.message for alert in row.alerts] for row in rows if row.alerts
    }
    failures = {row.patient: row.error for row in rows if row.error}
    if json:
        outcome = {"patients": len(rows), "concerns": alerts_by_patient, "failures": failures}
        print_json({"out": str(out), **outcome})
    else:
        for failure in failures.values():
            print_line(failure)
        print_line(
            f"Wrote {out}: {format_count(len(rows), 'patient')}, "
            f"{len(alerts_by_patient)} with alerts."
        )
    raise typer.Exit(1 if failures else 0)


def run_export_command(
    patient: options.Patient,
    out: Annotated[Path, Option(metavar="DIR", help="The output directory.")],
    space: Annotated[
        Literal["source", "twin"],
        Option(help="The output grid: each visit's source grid, or the twin's."),
    ] = "source",
    dicom: Annotated[
        list[Path] | None,
        Option(
            metavar="DIR",
            help="Write a DICOM-SEG for the ingested series in this directory. Repeatable.",
        ),
    ] = None,
    netcdf: Annotated[
        bool, Option("--netcdf", help="Also write the whole timeline as one NetCDF file.")
    ] = False,
    superseded: Annotated[
        bool, Option("--superseded", help="Also write the labels that were replaced.")
    ] = False,
    store: options.Store = None,
    json: options.Json = False,
) -> None:
    """Write labels as NIfTI or DICOM-SEG, and measurements as CSV."""
    from twin.engine.output.export import TIMELINE_FILENAME, get_dicom_seg_path

    with show_progress() as progress:
        patient_twin = twin.Twin.open(patient, store, progress=progress)
        visits = patient_twin.export(
            out, space=space, dicom=dicom or (), netcdf=netcdf, superseded=superseded
        )
    candidate_paths = {visit: get_dicom_seg_path(out, visit) for visit in visits if dicom}
    dicom_seg_paths = {visit: str(path) for visit, path in candidate_paths.items() if path.exists()}
    if json:
        timeline = str(out / TIMELINE_FILENAME) if netcdf else None
        outputs = {"visits": visits, "dicom": dicom_seg_paths, "netcdf": timeline}
        print_json({"out": str(out), "space": space} | outputs)
        return
    netcdf_note = f", with {TIMELINE_FILENAME}," if netcdf else ""
    print_line(f"Wrote {format_count(len(visits), 'visit')} and CSV tables{netcdf_note} in {out}.")
    if superseded:
        print_line(f"{out / 'superseded.csv'} lists the superseded labels.")
    if dicom:
        print_line(
            f"Wrote {format_count(len(dicom_seg_paths), 'DICOM-SEG file')} in "
            f"{candidate_paths[visits[0]].parent}. "
            "That directory identifies the patient, as the source series do."
        )
    if unmatched_visits := [visit for visit in candidate_paths if visit not in dicom_seg_paths]:
        print_line(f"No source series was found for {', '.join(unmatched_visits)}.")
