"""Write the files of `twin export`."""

from collections.abc import Sequence
from pathlib import Path

from twin.core.labels import REGIONS
from twin.core.progress import ProgressCallback
from twin.core.tables import write_table
from twin.engine.output.tables import write_tables
from twin.review.review import build_review
from twin.stores.export.nifti import ExportSpace, export_visit
from twin.stores.output_directory import stage_output_directory
from twin.stores.schema.records import SupersededLabels, VisitRecord
from twin.stores.schema.serialization import read_index
from twin.stores.zarr.timeline import Snapshot

TIMELINE_FILENAME = "timeline.nc"


def export_twin(
    store: Snapshot,
    patient: str,
    output_directory: Path,
    progress: ProgressCallback,
    *,
    space: ExportSpace,
    dicom_paths: Sequence[Path],
    netcdf: bool,
    superseded: bool,
) -> list[str]:
    """Write all export files, or none on an error, and return the visit IDs.

    `Twin.export` documents the arguments and the exceptions.
    """
    index = read_index(store)
    simulated = index.enrolment.simulated
    with stage_output_directory(output_directory, owner=patient) as staging_directory:
        if dicom_paths:
            # This is slow to import, and needs an optional dependency.
            from twin.engine.output.dicom import find_source_series

            progress("Finding the source series")
            for source in find_source_series(index.visits, dicom_paths):
                if not source.visit.evaluable:
                    continue
                progress(f"Writing the segmentation of visit {source.visit.id}")
                source.write_segmentation(
                    get_dicom_seg_path(staging_directory, source.visit.id),
                    store,
                    simulated=simulated,
                )
        if netcdf:
            from twin.stores.export.netcdf import write_netcdf

            progress("Writing the timeline")
            write_netcdf(staging_directory / TIMELINE_FILENAME, store, patient)
        for visit_number, visit in enumerate(index.visits, start=1):
            progress(f"Exporting visit {visit_number} of {len(index.visits)}")
            export_visit(staging_directory / visit.id, store, visit, space, simulated=simulated)
        if superseded:
            _export_superseded_labels(staging_directory, store, patient, space)
        write_tables(staging_directory, build_review(store, index, patient))
    return [visit.id for visit in index.visits]


def _export_superseded_labels(
    output_directory: Path, store: Snapshot, patient: str, space: ExportSpace
) -> None:
    """Write `superseded/VISIT-N` for each visit's Nth superseded labels, and `superseded.csv`."""
    index, rows = read_index(store), []
    simulated = index.enrolment.simulated
    for visit in index.visits:
        for version, labels in enumerate(visit.superseded, start=1):
            directory = output_directory / "superseded" / f"{visit.id}-{version}"
            directory.parent.mkdir(exist_ok=True)
            old_visit = _restore_visit(visit, labels)
            export_visit(directory, store, old_visit, space, simulated=simulated)
            observer_cells = labels.cause, labels.observer.name, labels.observer.fingerprint
            volume_cells = (labels.volumes_ml[region] for region in REGIONS)
            rows.append(
                (patient, visit.id, visit.day, version, *observer_cells, *volume_cells, simulated)
            )
    header = (
        *("patient", "visit", "day", "version", "cause", "observer", "fingerprint"),
        *(f"{region}_ml" for region in REGIONS),
        "simulated",
    )
    write_table(output_directory / "superseded.csv", header, rows)


def _restore_visit(visit: VisitRecord, labels: SupersededLabels) -> VisitRecord:
    """Return `visit` with the groups and geometry of `labels`, and no findings on later input."""
    quality = visit.source.quality if labels.scan == visit.scan and visit.evaluable else ()
    source = visit.source.model_copy(
        update={"grid": labels.grid, "transform": labels.transform, "quality": quality}
    )
    scan_group = labels.mask or visit.scan
    return visit.model_copy(
        update={"observation": labels.observation, "scan": scan_group, "source": source}
    )


def get_dicom_seg_path(output_directory: Path, visit_id: str) -> Path:
    """Return a visit's DICOM-SEG path. It is outside the visit's directory, which is anonymous."""
    return output_directory / "dicom" / f"{visit_id}.dcm"
