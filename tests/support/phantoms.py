"""Phantom sessions (a 4 mm ellipsoid brain with spherical lesions), and command-line helpers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np

SHAPE = (40, 49, 40)
VOXEL_ML = 0.064
AFFINE = np.diag([4.0, 4.0, 4.0, 1.0])
AFFINE[:3, 3] = (-78, -96, -78)
POINTS = np.moveaxis(np.indices(SHAPE), 0, -1) * 4.0 + AFFINE[:3, 3]
BRAIN = np.square(POINTS / (66, 84, 62)).sum(axis=-1) <= 1


def make_sphere_mask(radius_mm, centre=(-22, 4, 10)):
    return np.linalg.norm(POINTS - centre, axis=-1) < radius_mm


def make_lesion_labels(radius_mm, cavity_mm=0, centre=(-22, 4, 10)):
    """Return BraTS 2024 labels: enhancing tumour, a 6 mm FLAIR shell and a central cavity."""
    labels = np.zeros(SHAPE, dtype=np.uint8)
    if radius_mm:
        labels[make_sphere_mask(radius_mm + 6, centre)] = 2
        labels[make_sphere_mask(radius_mm, centre)] = 3
    labels[make_sphere_mask(cavity_mm, centre)] = 4
    return labels


def save_nifti(path, data, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(data, affine), path)


def write_session(directory, labels, *, mask=True, sequences=(), scheme="brats2024", **sidecar):
    """Write `sequences`, the mask, and `sidecar` as session.json, and return `directory`."""
    rng = np.random.default_rng(int(labels.sum()))
    for name in sequences:
        hyperintense = {"t1c": labels == 3, "t1n": np.zeros(SHAPE)}.get(name, labels > 1)
        image = BRAIN * (100 + rng.integers(0, 20, SHAPE) + 200 * hyperintense)
        save_nifti(directory / f"{name}.nii.gz", image.astype(np.int16))
    if mask:
        save_nifti(directory / "mask.nii.gz", labels)
    if mask and scheme:
        sidecar["labels"] = scheme
    (directory / "session.json").write_text(json.dumps(sidecar))
    return directory


def read_directory_contents(directory):
    """Return the bytes of every file below `directory`, by relative path."""
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def make_subprocess_environment():
    """Return an environment in which a subprocess finds the test plug-ins."""
    directories = filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH")))
    return os.environ | {"PYTHONPATH": os.pathsep.join(directories)}


def run_twin(*arguments, status=0, cwd=None):
    """Run `twin` in a subprocess, and assert that it exits with `status` and no traceback."""
    command = [sys.executable, "-m", "twin.cli", *map(str, arguments)]
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=cwd,
        env=make_subprocess_environment(),
        input="",
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def run_twin_json(*arguments, **options):
    return json.loads(run_twin(*arguments, "--json", **options).stdout)
