"""Generation of a store's cohort page and of the patient pages that it links to."""

from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from twin.cohort.types import CohortPatient, Problem
from twin.cohort.workers import Workers
from twin.core.errors import InputError, TwinError
from twin.core.progress import ProgressCallback, ignore_progress
from twin.engine.output.report import compute_page_digest
from twin.engine.twin import Twin
from twin.report.pages.cohort import CohortPageRow, render_cohort_page
from twin.report.pages.rendering import read_page_digest, validate_page_path, write_page
from twin.response.types import Criteria, MeasurementMethod, ResponseRegion
from twin.review.alerts import Alert, AlertSeverity, collect_alerts
from twin.stores.catalog import resolve_store_directory


def report_cohort(
    out: str | Path,
    store: str | Path | None = None,
    *,
    region: ResponseRegion | None = None,
    criteria: Criteria = "rano-2.0",
    measurement: MeasurementMethod = "volume",
    workers: Workers = Workers(),
    progress: ProgressCallback = ignore_progress,
) -> list[CohortPageRow]:
    """Write the cohort page, and regenerate the patient pages of twins that have changed.

    Args:
        out: The path of the page. Patient pages go in the sibling directory `STEM_patients`.
        store: The store directory, or None for the default store.
        region: The region on which response is assessed.
        criteria: The response criteria, as in `Twin.review`.
        measurement: The measurement method, as in `Twin.review`.
        workers: Where the patient pages are rendered.
        progress: Receives a message after each page.

    Returns:
        The rows of the page, in descending order of severity.

    Raises:
        InputError: If the store has no twin, or `out` is not a valid page path.
    """
    out, store_directory = Path(out), resolve_store_directory(store)
    if not (twins := Twin.all(store_directory)):
        raise InputError(f"{store_directory} contains no twin. Name the store with --store.")
    validate_page_path(out)
    page_writer = _PatientPageWriter(
        store_directory.resolve(),
        out.resolve().with_name(f"{out.stem}_patients"),
        region,
        criteria,
        measurement,
    )
    rows_by_patient = {twin.patient: page_writer.build_row(twin) for twin in twins}
    outdated = [
        CohortPatient(patient_id, ())
        for patient_id, row in rows_by_patient.items()
        if page_writer.is_outdated(row)
    ]
    for completed_count, (patient, problem) in enumerate(
        workers.map_patients(page_writer.write_patient_page, outdated), start=1
    ):
        progress(f"Wrote {completed_count} of {len(outdated)} pages")
        if isinstance(problem, Problem):
            rows_by_patient[patient.id] = _mark_failed(rows_by_patient[patient.id], problem.message)
    page_writer.remove_pages_except({row.patient for row in rows_by_patient.values() if row.link})
    sorted_rows = sorted(rows_by_patient.values(), key=lambda row: -row.severity)
    write_page(out, render_cohort_page(sorted_rows))
    return sorted_rows


def _mark_failed(row: CohortPageRow, error: str) -> CohortPageRow:
    alert = Alert(AlertSeverity.FAILED, "its page could not be made; run twin report for the error")
    return replace(row, link=None, alerts=[alert, *row.alerts], error=error)


@dataclass(frozen=True)
class _PatientPageWriter:
    store_directory: Path
    output_directory: Path
    region: ResponseRegion | None
    criteria: Criteria
    measurement: MeasurementMethod

    def build_row(self, twin: Twin) -> CohortPageRow:
        try:
            review = twin.review(
                region=self.region, criteria=self.criteria, measurement=self.measurement
            )
        except TwinError as error:
            return _mark_failed(CohortPageRow(twin.patient, None, None, []), str(error))
        link = (
            quote(f"{self.output_directory.name}/{twin.patient}.html")
            if review.summary.visits
            else None
        )
        return CohortPageRow(twin.patient, review, link, collect_alerts(review))

    def is_outdated(self, row: CohortPageRow) -> bool:
        if not (row.review and row.link):
            return False
        return read_page_digest(self._get_page_path(row.patient)) != compute_page_digest(row.review)

    def write_patient_page(self, patient: CohortPatient) -> None:
        Twin.open(patient.id, self.store_directory).report(
            self._get_page_path(patient.id),
            region=self.region,
            criteria=self.criteria,
            measurement=self.measurement,
        )

    def remove_pages_except(self, patient_ids: set[str]) -> None:
        """Delete the generated pages of other patients, so that removed data does not persist."""
        for page_path in {*self.output_directory.glob("*.html")} - {
            *map(self._get_page_path, patient_ids)
        }:
            if read_page_digest(page_path) is not None:
                page_path.unlink()

    def _get_page_path(self, patient: str) -> Path:
        return self.output_directory / f"{patient}.html"
