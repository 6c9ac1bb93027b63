"""Tests of the labels that training reads from a cohort."""

import nibabel
import numpy as np
import pytest

from twin.cohort.layouts import read_cohort
from twin.core import Tissue
from twin.training.dataset import load_cached_patients


@pytest.mark.parametrize(("scheme", "is_removed"), [("lumiere", True), ("decathlon", False)])
def test_lumiere_necrosis_is_not_trained_on_after_surgery(tmp_path, scheme, is_removed):
    radius_mm = np.linalg.norm(np.indices((40, 40, 40)) - 20, axis=0)
    cohort_directory = tmp_path / "cohort"
    for day, outer_radius_mm in ((0, 15), (30, 12)):
        directory = cohort_directory / "p" / f"day-{day}"
        directory.mkdir(parents=True)
        labels = np.select([radius_mm < 10, radius_mm < outer_radius_mm], [2, 1]).astype(np.uint8)
        nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), directory / "mask.nii.gz")
    (cohort_directory / "treatments.csv").write_text("patient,kind,day\np,surgery,5\n")
    patients = read_cohort(cohort_directory).patients
    visits = load_cached_patients(patients, scheme, tmp_path, lambda _: None)["p"]
    for visit, expected in zip(visits, (True, not is_removed), strict=True):
        labels = visit.read_labels(tuple(slice(0, size) for size in visit.shape))
        assert (Tissue.NON_ENHANCING in visit.known) == expected
        assert (labels == Tissue.NON_ENHANCING.value).any() == expected
