"""Tests of response assessment on stored twins: source grids, older records, alerts and options."""

import json

import nibabel
import numpy as np
import pytest
from typer.testing import CliRunner

from twin import Twin
from twin.cli.main import app
from twin.response import LesionMeasurements, measuring
from twin.review.alerts import collect_alerts

X, Y, Z = np.ogrid[:80, :80, :80]
RADIUS_MM = np.sqrt((X - 45) ** 2 + (Y - 45) ** 2 + (Z - 30) ** 2)
SPHERE = 3 * (RADIUS_MM <= 10)


@pytest.fixture
def patient(tmp_path):
    return Twin.open("p", tmp_path / "store")


def ingest_mask(patient, labels, day, *, scheme="brats2024", thickness_mm=1):
    directory = patient.path.parents[1] / f"session-{day}"
    directory.mkdir()
    slices = labels[:, :, ::thickness_mm].astype(np.uint8)
    image = nibabel.Nifti1Image(slices, np.diag([1, 1, thickness_mm, 1]))
    nibabel.save(image, directory / "mask.nii.gz")
    patient.ingest(directory, day=day, labels=scheme, observer="masks-only", model="persistence")


@pytest.mark.parametrize(("slice_count", "category"), [(1, "stable disease"), (2, "progression")])
def test_new_lesion_needs_two_source_slices_and_always_alerts(patient, slice_count, category):
    patch = (abs(X - 15) <= 6) & (abs(Y - 15) <= 6) & (Z >= 60) & (60 + 4 * slice_count > Z)
    ingest_mask(patient, SPHERE, 0, thickness_mm=4)
    ingest_mask(patient, SPHERE + 3 * patch, 90, thickness_mm=4)
    review = patient.review()
    assert review.follow_up.responses[1].category == category
    assert "new enhancing lesion E2 at day 90" in [a.message for a in collect_alerts(review)]

    store = str(patient.path.parent)
    options = ["--criteria", "rano-2010", "--measurement", "area", "--store", store, "--json"]
    document = json.loads(CliRunner().invoke(app, ["show", "p", *options]).stdout)
    assert (document["criteria"], document["measurement"]) == ("rano-2010", "area")
    assert document["responses"][1]["category"] == "progression"


def test_late_scan_without_postoperative_baseline_alerts(patient):
    patient.treat("surgery", day=1)
    ingest_mask(patient, 3 * (RADIUS_MM <= 20), 0)
    ingest_mask(patient, np.select([RADIUS_MM < 18, RADIUS_MM < 20], [1, 3]), 262)
    (alert, *_) = collect_alerts(patient.review())
    assert alert.message == "disease at day 262, with no post-operative baseline"


def test_stored_diameters_across_necrosis_are_measured_again(patient, monkeypatch):
    measure_lesions = measuring.measure_lesions

    def measure_across_core(*arguments):
        """Return the record of release 0.1.0, whose diameters of a ring are the whole tumour's."""
        whole = measure_lesions(*arguments).regions["whole"]
        lesions = tuple(lesion.model_copy(update={"height_mm": None}) for lesion in whole.lesions)
        whole = whole.model_copy(update={"lesions": lesions})
        return LesionMeasurements(regions={"enhancing": whole, "whole": whole})

    with monkeypatch.context() as patch:
        patch.setattr(measuring, "measure_lesions", measure_across_core)
        ingest_mask(patient, np.select([RADIUS_MM < 18, RADIUS_MM < 20], [1, 3]), 0)
    (visit,) = patient.review().follow_up.visits
    assert visit.has_measurable_disease("whole")
    assert not visit.has_measurable_disease("enhancing")


def test_lumiere_necrosis_is_unknown_after_surgery(patient):
    def get_whole_volumes_ml():
        return [visit.volumes_ml["whole"] for visit in patient.summary().visits]

    for day, radius_mm in ((0, 20), (7, 17)):
        labels = np.select([RADIUS_MM < 15, radius_mm > RADIUS_MM], [2, 1])
        ingest_mask(patient, labels, day, scheme="lumiere")
    preoperative_ml, confounded_ml = get_whole_volumes_ml()
    patient.treat("surgery", day=5)
    assert get_whole_volumes_ml() == [preoperative_ml, None]
    assert patient.summary().visits[1].volumes_ml["enhancing"] == np.sum(labels == 1) / 1000
    state = patient.state()
    assert state.proxy[tuple(state.grid.to_index(np.array([45, 45, 30])).round().astype(int))] == 0
    patient.treat("surgery", day=5, remove=True)
    assert get_whole_volumes_ml() == [preoperative_ml, confounded_ml]
