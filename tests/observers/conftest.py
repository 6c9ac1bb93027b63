import json

import nibabel as nib
import numpy as np
import pytest

from twin.core.scan import SEQUENCES
from twin.engine.ingest.pipeline import read_session
from twin.observers.session.discovery import find_session


class Phantom:
    """A small asymmetric brain with a ring-enhancing tumour, oedema and a cavity, in brats2024."""

    def __init__(self, root_directory):
        self.root_directory = root_directory
        self.affine = np.eye(4)
        self.affine[:3, 3] = (-20.25, -31.5, 7)
        x, y, z = np.ogrid[:40, :46, :36]
        self.brain = ((x - 20) / 16) ** 2 + ((y - 22) / 19) ** 2 + ((z - 17) / 14) ** 2 < 1
        radius = np.sqrt((x - 16) ** 2 + (y - 26) ** 2 + (z - 18) ** 2)
        labels = np.select([radius < 3.5, radius < 6, radius < 8], [1, 3, 2]).astype(np.uint8)
        labels[24:30, 12:18, 14:19] = 4
        contrast = {
            "t1c": [500, 350, 480, 1100, 150],
            "t1n": [500, 380, 450, 470, 150],
            "flair": [400, 500, 800, 600, 100],
            "t2w": [400, 900, 800, 600, 1200],
        }
        noise = np.random.default_rng(0).integers(-60, 60, (len(SEQUENCES), *labels.shape))
        self.arrays = {
            sequence: ((np.array(contrast[sequence])[labels] + sequence_noise) * self.brain).astype(
                np.int16
            )
            for sequence, sequence_noise in zip(SEQUENCES, noise, strict=True)
        } | {"mask": labels}

    def write_session(
        self, name="visit", *, make_image=None, suffix=".nii.gz", sidecar=None, **arrays
    ):
        """Write a session. Each of `arrays` replaces that role's default; None omits the file."""
        session_directory = self.root_directory / name
        session_directory.mkdir(parents=True)
        for role, array in (self.arrays | arrays).items():
            if isinstance(array, np.ndarray):
                array = (make_image or nib.Nifti1Image)(array, self.affine)
            if array is not None:
                nib.save(array, session_directory / f"{role}{suffix}")
        record = {"labels": "brats2024"} if sidecar is None else sidecar
        (session_directory / "session.json").write_text(json.dumps(record))
        return session_directory

    def read_session(self, name="visit", *, labels=None, fallback_labels=None, **options):
        files = find_session(self.write_session(name, **options))
        return read_session(files, labels=labels, fallback_labels=fallback_labels)

    @staticmethod
    def make_transformed_factory(matrix=None, shift=(0, 0, 0)):
        """Return a `make_image` function that applies `matrix` and `shift` to the affine."""
        transform = nib.affines.from_matvec(np.eye(3) if matrix is None else matrix, shift)
        return lambda array, affine: nib.Nifti1Image(array, transform @ affine)


@pytest.fixture
def phantom(tmp_path):
    return Phantom(tmp_path)
