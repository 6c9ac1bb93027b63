"""Read a visit's lesion measurements in the form that the response criteria require."""

import numpy as np

from twin.response import LesionMeasurements
from twin.stores.schema.records import VisitRecord
from twin.stores.schema.serialization import read_labels
from twin.stores.zarr.timeline import Snapshot


def read_lesions(store: Snapshot, visit: VisitRecord) -> LesionMeasurements:
    """Return the lesions of `visit`, with the slice thickness of its source grid.

    Labels are read only for a record of release 0.1.0 that may contain a measurable lesion. It has
    no heights, and its diameters may cross necrosis. Both errors only overstate a lesion.
    """
    findings = store.get_attributes(visit.observation)["findings"]
    grid = visit.source.registered_grid
    slice_axis = np.abs(grid.affine[2, :3] / grid.spacing_mm).argmax()
    thickness_mm = round(float(grid.spacing_mm[slice_axis]), 2)
    lesions = LesionMeasurements.model_validate(findings).with_slice_thickness(thickness_mm)
    if any(
        lesion.height_mm is None and lesion.measurable
        for region_lesions in lesions.regions.values()
        for lesion in region_lesions.lesions
    ):
        from twin.response.measuring import remeasure_lesions  # imports SciPy

        labels = read_labels(store, visit.observation)
        return remeasure_lesions(lesions, labels).with_slice_thickness(thickness_mm)
    return lesions
