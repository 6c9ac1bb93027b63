"""Write a tiny store of synthetic visits that uses every part of the format.

    python tests/support/sample_store.py tests/stores/format1.tar.gz

The archive of a released format is immutable, because it represents existing user stores.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from phantoms import save_nifti
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from twin import Twin
from twin.core.treatment import Treatment
from twin.networks import checkpoint
from twin.stores.schema.records import Enrolment

INTENSITIES = {"t1c": 400, "t1n": 300, "flair": 200, "t2w": 100}


def write_cube_session(directory, side_mm, *, mri=False):
    """Write a session with an enhancing cube inside 1 mm of FLAIR abnormality."""
    # A first visit sets the twin's grid, which is smallest for a head's field of view.
    labels = np.zeros((32, 32, 32) if mri else (160, 196, 160), np.uint8)
    labels[(slice(11, 13 + side_mm),) * 3] = 2
    labels[(slice(12, 12 + side_mm),) * 3] = 3
    save_nifti(directory / "mask.nii.gz", labels, np.eye(4))
    (directory / "session.json").write_text(json.dumps({"labels": "brats2024"}))
    for name, intensity in INTENSITIES.items() if mri else ():
        image = np.pad(np.full((24, 24, 24), intensity, np.int16), 4) + 20 * labels
        save_nifti(directory / f"{name}.nii.gz", image, np.eye(4))
    return directory


def write_store(store_directory, scratch_directory):
    with patch.object(
        checkpoint, "BUNDLED_WEIGHTS_DIRECTORY", _write_older_weights(scratch_directory)
    ):
        mri_twin = Twin.open("imaged", store_directory)
        models = {"model": "reaction-diffusion", "assimilation": "ensemble:16"}
        mri_twin.ingest(write_cube_session(scratch_directory / "a", 4), day=0, **models)
        second_visit = mri_twin.ingest(
            write_cube_session(scratch_directory / "b", 7, mri=True), day=60
        )
        mri_twin.ingest(
            write_cube_session(scratch_directory / "corrected", 5), visit=second_visit.id
        )
        mri_twin.treat("radiotherapy", day=70, end_day=112, note="60 Gy")
        mri_twin.forecast(days=60)

    mask_twin = Twin.open("outlined", store_directory)
    surgery = Treatment("surgery", -7, None, "")
    enrolment = Enrolment(simulated=True, split="test", origin="cube", treatments=(surgery,))
    mask_twin.record_enrolment(enrolment, day_zero="2024-02-20")
    models = {"observer": "masks-only", "model": "persistence", "assimilation": "direct"}
    mask_twin.ingest(write_cube_session(scratch_directory / "c", 3), date="2024-03-01", **models)
    mask_twin.ingest(write_cube_session(scratch_directory / "d", 4))


def _write_older_weights(directory):
    """Write PGSMT weights with a fingerprint that no release has, and return `directory`."""
    bundled_path = checkpoint.Checkpoint.from_path_or_default("pgsmt", None).path
    with safe_open(bundled_path, "numpy") as file:
        save_file(
            load_file(bundled_path),
            directory / bundled_path.name,
            file.metadata() | {"older": "yes"},
        )
    return directory


if __name__ == "__main__":
    (archive,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as name:
        write_store(Path(name, "twins"), Path(name))
        with tarfile.open(archive, "x:gz") as tar:
            tar.add(Path(name, "twins"), "twins")
