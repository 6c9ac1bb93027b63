"""Remove the class that a label scheme confounds with the resection cavity after surgery."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from twin.core.labels import REGIONS, Segmentation, Tissue
from twin.core.surgery import flag_possibly_operated_visits
from twin.core.treatment import Treatment
from twin.core.volume_series import Measurement
from twin.stores.schema.records import TwinIndex

# DeepBraTumIA has no cavity class, and labels a cavity as necrosis.
CONFOUNDED_SCHEME = "lumiere"


def flag_operated_days(days: Iterable[int | None], treatments: Iterable[Treatment]) -> list[bool]:
    """Return, for each visit's day in time order, whether it may follow a recorded operation."""
    return flag_possibly_operated_visits([Measurement(day, {}) for day in days], treatments)


def find_confounded_visit_ids(index: TwinIndex) -> set[str]:
    """Return the evaluable visits whose supplied non-enhancing core may be a resection cavity."""
    index = index.with_evaluable_visits()
    flags = flag_operated_days([visit.day for visit in index.visits], index.treatments)
    return {
        visit.id
        for visit, is_operated in zip(index.visits, flags, strict=True)
        if is_operated and visit.source.scheme == CONFOUNDED_SCHEME
    }


def remove_non_enhancing_core(mask: Segmentation) -> Segmentation:
    """Return `mask` with that class unlabelled, and with it and its regions unknown."""
    tissue = Tissue.NON_ENHANCING
    return replace(
        mask,
        labels=np.where(mask.labels == tissue.value, np.uint8(0), mask.labels),
        known=mask.known - {tissue},
        volumes_ml={
            region: None if tissue in REGIONS[region] else volume_ml
            for region, volume_ml in mask.volumes_ml.items()
        },
    )
