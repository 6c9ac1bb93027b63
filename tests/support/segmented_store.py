"""Write a small twin whose synthetic visits the bundled PGSMT labels, with scored forecasts.

Run it with a release's interpreter. The archive is immutable, because it represents user stores:

    python tests/support/segmented_store.py tests/stores/format1-pgsmt.tar.gz
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import nibabel
import numpy as np

from twin import Twin

AFFINE = np.diag([2.0, 2.0, 2.0, 1.0])
POINTS_MM = np.moveaxis(np.indices((32, 32, 32)), 0, -1) * 2.0 - 31
# The intensities of background, brain, FLAIR abnormality and enhancing tumour.
INTENSITIES = {
    "t1c": (0, 300, 260, 700),
    "t1n": (0, 300, 250, 230),
    "flair": (0, 200, 450, 400),
    "t2w": (0, 200, 500, 420),
}


def write_sphere_session(directory, radius_mm, *, with_mask=False):
    """Write the MRI of an enhancing sphere inside 4 mm of FLAIR abnormality."""
    directory.mkdir(parents=True)
    distance_mm = np.linalg.norm(POINTS_MM - (6, 2, 0), axis=-1)
    tissues = (np.linalg.norm(POINTS_MM / (30, 28, 26), axis=-1) < 1).astype(np.uint8)
    tissues[distance_mm < radius_mm + 4] = 2
    tissues[distance_mm < radius_mm] = 3
    volumes = {name: np.int16(values)[tissues] for name, values in INTENSITIES.items()}
    if with_mask:
        volumes["mask"] = np.uint8([0, 0, 2, 3])[tissues]
        (directory / "session.json").write_text(json.dumps({"labels": "brats2024"}))
    for name, data in volumes.items():
        nibabel.save(nibabel.Nifti1Image(data, AFFINE), directory / f"{name}.nii.gz")
    return directory


def write_store(store_directory, scratch_directory):
    patient = Twin.open("segmented", store_directory)
    for day, radius_mm in ((0, 6), (30, 5), (60, 6.5)):
        session = write_sphere_session(scratch_directory / str(day), radius_mm, with_mask=day == 30)
        patient.ingest(session, day=day)
        patient.forecast(days=30)


if __name__ == "__main__":
    (archive,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as name:
        write_store(Path(name, "twins"), Path(name))
        with tarfile.open(archive, "x:gz") as tar:
            tar.add(Path(name, "twins"), "twins")
