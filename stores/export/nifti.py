"""Write NIfTI files, and export a visit as a session directory that `ingest` accepts."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import nibabel
from isal import igzip

from twin.core.grid import Grid, Volume
from twin.core.hashing import compute_file_digest
from twin.core.labels import UNDIVIDED_CORE, Tissue
from twin.core.proxy import compute_tumour_proxy
from twin.core.resample import resample_volume
from twin.stores.schema.records import VisitRecord
from twin.stores.schema.serialization import read_index, read_labels
from twin.stores.zarr.timeline import Snapshot

ExportSpace = Literal["source", "twin"]


def write_nifti(path: Path, volume: Volume) -> None:
    """Write a `.nii.gz` with equal qform and sform, and no descriptive text or timestamp."""
    image = nibabel.Nifti1Image(volume.data, volume.grid.affine)
    image.set_qform(volume.grid.affine, code="scanner")
    image.set_sform(volume.grid.affine, code="scanner")
    image.header.set_xyzt_units("mm")
    path.write_bytes(igzip.compress(image.to_bytes(), compresslevel=1, mtime=0))


@dataclass(frozen=True)
class NativeLabels:
    """A visit's labels on their native grid, positioned in the twin's world space.

    Attributes:
        labels: The label map.
        tissue_names: The label-scheme name of each known class. An absent class is unknown, not 0
            mL.
        observer: The observer that produced the labels; None for a user-supplied mask.
    """

    labels: Volume
    tissue_names: dict[Tissue, str]
    observer: str | None

    @classmethod
    def from_visit(cls, snapshot: Snapshot, visit: VisitRecord) -> NativeLabels:
        """Read the labels of `visit`: the user's mask if it was used, or else the observer's."""
        attributes = snapshot.get_attributes(visit.observation)
        is_user_mask = attributes["observer"] == "mask"
        array_location = (visit.scan, "mask") if is_user_mask else (visit.observation, "labels")
        labels = Volume(snapshot.read_array(*array_location), snapshot.get_grid(*array_location))
        tissue_names = {
            tissue: tissue.scheme_name for tissue in Tissue if tissue in attributes["known"]
        }
        core, is_whole_known = Tissue.NON_ENHANCING, attributes["volumes_ml"]["whole"] is not None
        if core not in tissue_names and (
            is_whole_known or not tissue_names or core.value in labels.data
        ):
            tissue_names = {core: UNDIVIDED_CORE} | tissue_names
        return cls(labels, tissue_names, None if is_user_mask else attributes["observer"])


def export_visit(
    output_directory: Path,
    snapshot: Snapshot,
    visit: VisitRecord,
    space: ExportSpace,
    *,
    simulated: bool,
) -> None:
    """Write `labels.nii.gz`, `proxy.nii.gz` and `session.json` for one visit.

    A visit that is not evaluable gets only `session.json`: an empty map would read as no tumour.

    Args:
        output_directory: The directory to create. It must not exist.
        snapshot: The commit to read.
        visit: The visit to export.
        space: "source" for the grid of the ingested files, or "twin" for the twin's grid.
        simulated: Whether `session.json` marks the data as simulated.
    """
    output_directory.mkdir()
    sidecar = {
        "day": visit.day,
        "simulated": simulated,
        "evaluable": visit.evaluable,
        "quality": [finding.model_dump(mode="json") for finding in visit.source.quality],
    }
    if visit.evaluable:
        sidecar |= _write_label_files(output_directory, snapshot, visit, space)
    (output_directory / "session.json").write_text(json.dumps(sidecar, indent=2) + "\n")


def _write_label_files(
    output_directory: Path, snapshot: Snapshot, visit: VisitRecord, space: ExportSpace
) -> dict[str, Any]:
    """Write `labels.nii.gz` and `proxy.nii.gz`, and return their keys of `session.json`."""
    native_labels = NativeLabels.from_visit(snapshot, visit)
    segmentation = read_labels(snapshot, visit.observation)
    labels = Volume(segmentation.labels, segmentation.grid)
    proxy = Volume(compute_tumour_proxy(segmentation.labels, segmentation.known), segmentation.grid)
    if space == "source":
        source_grid, registered_grid = (
            Grid.from_json(visit.source.grid),
            visit.source.registered_grid,
        )
        labels = Volume(
            resample_volume(native_labels.labels, registered_grid, labels=True), source_grid
        )
        proxy = Volume(resample_volume(proxy, registered_grid, labels=False), source_grid)
    write_nifti(output_directory / "labels.nii.gz", labels)
    write_nifti(output_directory / "proxy.nii.gz", proxy)
    digest = compute_file_digest(output_directory / "labels.nii.gz")
    return {
        "labels": ",".join(
            f"{tissue.value}={tissue_name}"
            for tissue, tissue_name in native_labels.tissue_names.items()
        ),
        "export": {
            "visit": visit.id,
            "space": space,
            "sha256": digest,
            "timeline": [other.id for other in read_index(snapshot).visits],
        },
    }
