from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from twin.core.errors import InputError
from twin.core.scan import SEQUENCES
from twin.core.tables import read_table
from twin.engine.ingest.pipeline import read_session
from twin.observers.formats.nifti import read_nifti
from twin.observers.preprocessing.reference_grid import create_twin_grid, resample_to_grid
from twin.observers.session.discovery import find_session
from twin.observers.session.enhancement import check_label_scheme


def test_all_brats_cases_pass_and_most_contradict_a_wrong_scheme(real_data):
    cases, detected_count = read_table(real_data / "brats_split.csv"), 0
    for case in cases:
        files = find_session(real_data / "brats" / case["case"])
        session = read_session(files)
        assert (session.scheme, tuple(session.images)) == (case["labels"], SEQUENCES)
        assert not session.preprocessing
        assert {finding.outcome for finding in session.quality} == {"passed"}
        wrong_scheme = "brats2024" if session.scheme == "brats2021" else "lumiere"
        findings = check_label_scheme(replace(session, scheme=wrong_scheme))
        detected_count += any(finding.outcome == "refused" for finding in findings)
    assert len(cases) == 44
    # Of the other eight, four have no enhancing label and four enhance faintly.
    assert detected_count >= 36


def test_follow_up_fits_first_visit_grid(real_data):
    visits = [find_session(directory) for directory in sorted(real_data.glob("followup/*/"))]
    assert [files.day for files in visits] == [0, 262]
    scan = resample_to_grid(read_session(visits[1]), create_twin_grid(read_session(visits[0])))
    original = np.asarray(nib.load(visits[1].images["t1c"]).dataobj)
    assert scan.images["t1c"].sum() == original.sum()


def test_native_grid_sequences_overlap_after_resampling(real_data):
    session = read_session(find_session(real_data / "native/TCGA-DU-7294"))
    t1c, *others = (
        image != 0 for image in resample_to_grid(session, create_twin_grid(session)).images.values()
    )
    assert len(others) == 3
    for brain in others:
        assert 2 * (brain & t1c).sum() / (brain.sum() + t1c.sum()) > 0.95


@pytest.mark.parametrize(("collection", "expected_count"), [("masks", 52), ("unaligned", 3)])
def test_lumiere_visits_fit_their_patients_first_grid(real_data, collection, expected_count):
    directories, grids = sorted(real_data.glob(f"lumiere/{collection}/*/week-*")), {}
    assert len(directories) == expected_count
    for directory in directories:
        session = read_session(find_session(directory))
        scan = resample_to_grid(
            session, grids.setdefault(directory.parent, create_twin_grid(session))
        )
        enhancing_ml = np.count_nonzero(scan.mask.labels) / 1000
        assert scan.mask.volumes_ml["enhancing"] == pytest.approx(enhancing_ml)
        assert scan.mask.volumes_ml["whole"] is None


def test_read_nifti_matches_nibabel(real_data):
    paths = [*real_data.glob("formats/*.nii*"), *real_data.glob("head/*")]
    assert len(paths) == 7
    for path in paths:
        image = nib.load(path)
        if image.ndim == 4:
            with pytest.raises(InputError, match="4D series"):
                read_nifti(path)
        else:
            volume = read_nifti(path)
            np.testing.assert_allclose(volume.data, image.get_fdata(), rtol=1e-6)
            np.testing.assert_array_equal(volume.grid.affine, image.affine)
