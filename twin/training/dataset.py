"""From a cohort's files to the training cache."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from twin.assimilation.innovation import observed_state
from twin.cohort.types import CohortPatient
from twin.core.boxes import bounding_box
from twin.core.hashing import compute_content_key
from twin.core.progress import ProgressCallback
from twin.core.quality import QUALITY_CHECKS_VERSION, is_evaluable
from twin.core.state import Prior, State
from twin.core.surgery import SURGERY_RULE_VERSION, is_treatment_certain
from twin.engine.ingest.pipeline import iterate_scans
from twin.engine.postoperative_labels import (
    CONFOUNDED_SCHEME,
    flag_operated_days,
    remove_non_enhancing_core,
)
from twin.networks.inputs import stack_mri_channels
from twin.observers.mask import MaskObserver
from twin.stores.training_cache import (
    CACHE_FORMAT,
    CachedVisit,
    TrainingVisit,
    read_training_cache,
    write_training_cache,
)
from twin.stores.zarr.locking import acquire_write_lock


def load_cached_patients(
    patients: Sequence[CohortPatient],
    labels: str | None,
    cache_directory: Path,
    progress: ProgressCallback,
) -> dict[str, list[CachedVisit]]:
    """Return each patient's labelled, evaluable visits by ID, and omit a patient who has none.

    The cache is built once for the same files. `labels` is the masks' label scheme, if it is given.
    Each omitted visit with a mask is named in a logged warning.
    """

    def iterate_patients() -> Iterator[tuple[str, list[TrainingVisit]]]:
        for number, patient in enumerate(patients, start=1):
            progress(f"Caching patient {number} of {len(patients)}")
            yield patient.id, _read_patient(patient, labels)

    key = compute_content_key(
        CACHE_FORMAT,
        SURGERY_RULE_VERSION,
        QUALITY_CHECKS_VERSION,
        labels,
        [p.cache_key_parts for p in patients],
    )
    path = cache_directory / f"cache-{key}.h5"
    with acquire_write_lock(path):  # the nodes of a run request the cache concurrently
        if not path.exists():
            write_training_cache(path, iterate_patients())
    visits_by_id = read_training_cache(path)
    _log_omitted_visits(patients, visits_by_id)
    return visits_by_id


def _log_omitted_visits(
    patients: Sequence[CohortPatient], visits_by_id: Mapping[str, Sequence[CachedVisit]]
) -> None:
    cached_names = {visit.name for visits in visits_by_id.values() for visit in visits}
    names = (f"{p.id}/{visit.name}" for p in patients for visit in p.visits if visit.has_mask)
    if omitted_names := [name for name in names if name not in cached_names]:
        logging.getLogger(__name__).warning(
            "Training omits the visits that are not evaluable or hold no voxels: %s. "
            "`twin import` lists the quality checks that they fail.",
            ", ".join(omitted_names),
        )


def _read_patient(patient: CohortPatient, labels: str | None) -> list[TrainingVisit]:
    visits = [visit for visit in patient.visits if visit.has_mask]
    if not visits:
        return []
    evaluable_visits, scan_digests, observations = [], [], []
    visit_inputs = [visit.require_voxel_input() for visit in visits]
    scans = iterate_scans(visit_inputs, labels=labels, treatments=patient.treatments)
    flags = flag_operated_days([visit.day for visit in patient.visits], patient.treatments)
    operated_flags = itertools.compress(flags, (visit.has_mask for visit in patient.visits))
    for visit, is_operated, (session, scan) in zip(visits, operated_flags, scans, strict=True):
        if is_operated and scan.mask and session.scheme == CONFOUNDED_SCHEME:
            scan = replace(scan, mask=remove_non_enhancing_core(scan.mask))
        if is_evaluable(session.quality):
            evaluable_visits.append(visit)
            scan_digests.append(session.scan_digests)
            observations.append(MaskObserver().observe(scan, {}))
    if not observations:
        return []
    box = bounding_box(
        *(x for o in observations for x in (o.segmentation.labels, *o.scan.images.values()))
    )
    if box is None:
        return []
    training_visits = []
    previous: State | None = None
    for visit, digests, observation in zip(
        evaluable_visits, scan_digests, observations, strict=True
    ):
        state = observed_state(Prior(visit.day, patient.treatments, previous), observation)
        has_new_treatment = (
            previous is not None
            and previous.day is not None
            and visit.day is not None
            and is_treatment_certain(patient.treatments, previous.day, visit.day)
        )
        training_visits.append(
            TrainingVisit(
                f"{patient.id}/{visit.name}",
                stack_mri_channels(observation.scan.images, box),
                observation.segmentation.labels[box],
                visit.day,
                observation.segmentation.known,
                digests,
                state.maybe_after_surgery or has_new_treatment,
            )
        )
        previous = state
    return training_visits
