import itertools

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from twin import Twin
from twin.core.errors import InputError
from twin.core.grid import Grid, Volume
from twin.core.scan import SEQUENCES
from twin.observers.quality.content.checks import check_content
from twin.observers.session.discovery import find_session
from twin.observers.session.loader import load_session
from twin.observers.session.types import Session
from twin.simulation.acquisition import simulate_acquisition
from twin.simulation.template import build_template_anatomy

GRID_AFFINE = np.diag([2.0, 2, 2, 1])
MASKS_ONLY = {"labels": "brats2024", "observer": "masks-only", "model": "persistence"}


@pytest.fixture(scope="module")
def simulated_images():
    """Return a simulated brain without a tumour, at 2 mm. The classifier was not fitted on it."""
    anatomy = build_template_anatomy()
    images, _ = simulate_acquisition(
        anatomy.images, anatomy.labels, anatomy, np.random.default_rng(0)
    )
    subsampled = np.moveaxis(images[::2, ::2, ::2], -1, 0).astype(np.float32)
    return dict(zip(SEQUENCES, subsampled, strict=True))


@pytest.fixture(scope="module")
def real_images(real_data):
    """Return a validation case at 2 mm."""
    (directory,) = real_data.glob("brats/BraTS-GLI-00000-000")
    return {
        sequence: nibabel.load(path).get_fdata(dtype=np.float32)[::2, ::2, ::2]
        for sequence, path in find_session(directory).images.items()
    }


@pytest.fixture(params=["simulated", "real"])
def images(request):
    return request.getfixturevalue(f"{request.param}_images")


def check_images(images, affine=GRID_AFFINE):
    volumes = {name: Volume(data, Grid(data.shape, affine)) for name, data in images.items()}
    grid = next(iter(volumes.values())).grid
    return list(check_content(Session(None, {}, volumes, grid, {})))


def list_failures(findings):
    return {(f.check, f.sequence) for f in findings if f.outcome in ("failed", "refused")}


def write_images(directory, images):
    directory.mkdir()
    for name, data in images.items():
        nibabel.save(nibabel.Nifti1Image(data, GRID_AFFINE), directory / f"{name}.nii")
    return directory


def add_noise(image, relative_sd):
    noise = np.random.default_rng(0).normal(0, relative_sd * image[image != 0].std(), image.shape)
    return (image + noise) * (image != 0)


def test_sound_images_pass_every_check(images):
    findings = check_images(images)
    assert {(f.check, f.sequence) for f in findings if f.outcome == "passed"} == {
        *itertools.product(("noise", "sequence"), SEQUENCES),
        ("contrast", "t1c"),
    }


@pytest.mark.parametrize(("claimed", "actual"), list(itertools.product(SEQUENCES, repeat=2)))
def test_single_image_passes_only_as_its_own_sequence(images, claimed, actual):
    is_acceptable = claimed == actual or (claimed, actual) == ("t1n", "t1c")
    assert bool(list_failures(check_images({claimed: images[actual]}))) != is_acceptable


def test_z_scores_give_the_values_of_the_original(images):
    z_scores = {
        name: (image - image[image != 0].mean()) / image[image != 0].std() * (image != 0)
        for name, image in images.items()
    }
    expected = [finding.value for finding in check_images(images)]
    assert [finding.value for finding in check_images(z_scores)] == pytest.approx(expected, abs=0.1)


def test_windowed_images_pass(images):
    def apply_window(image):
        low, high = np.percentile(image[image != 0], (1, 99))
        return np.rint(255 * np.clip((image - low) / (high - low), 0, 1))

    assert not list_failures(check_images({n: apply_window(i) for n, i in images.items()}))


def test_thick_slices_pass_and_are_still_checked(images):
    thick = {
        name: (ndimage.uniform_filter1d(image, 3, axis=2) * (image != 0))[..., ::3]
        for name, image in images.items()
    }
    affine = np.diag([2.0, 2, 6, 1])
    assert not list_failures(check_images(thick, affine))
    swapped = thick | {"t1c": thick["t1n"], "t1n": thick["t1c"]}
    assert list_failures(check_images(swapped, affine)) == {("contrast", "t1c")}


def test_repeated_t1n_has_no_contrast(images):
    findings = check_images(images | {"t1c": add_noise(images["t1n"], 0.1)})
    assert list_failures(findings) == {("contrast", "t1c")}


@pytest.mark.parametrize("sequence", SEQUENCES)
def test_heavy_noise_is_attributed_to_its_sequence(images, sequence):
    failures = list_failures(check_images(images | {sequence: add_noise(images[sequence], 3)}))
    assert {name for check, name in failures if check == "noise"} == {sequence}


@pytest.mark.parametrize("kind", ["fat", "subtraction", "smooth noise", "gradient", "two values"])
def test_image_without_anatomy_fails_as_t1c(images, kind):
    t1c, t1n, rng = images["t1c"], images["t1n"], np.random.default_rng(0)
    image = {
        "fat": t1n / t1n.max() + rng.rayleigh(1, t1n.shape),
        "subtraction": np.abs(t1c / np.median(t1c[t1c != 0]) - t1n / np.median(t1n[t1n != 0])),
        "smooth noise": 5 + ndimage.gaussian_filter(rng.normal(size=t1n.shape), 2),
        "gradient": 100.0 + np.indices(t1n.shape)[0],
        "two values": 100.0 + (rng.random(t1n.shape) < 0.001),
    }[kind]
    assert list_failures(check_images({"t1c": image * (t1n != 0)}))


@pytest.mark.parametrize(
    ("shape", "spacing_mm"), [((40, 40, 40), 4), ((40, 40, 40), 1), ((400, 400, 1), 2)]
)
def test_image_that_resolves_no_anatomy_has_no_finding(shape, spacing_mm):
    noise = np.random.default_rng(0).uniform(1, 100, shape)
    assert check_images({"t1c": noise}, np.diag([spacing_mm] * 3 + [1])) == []


def test_swapped_files_are_refused_by_name_unless_overridden(simulated_images, tmp_path):
    swapped = {"t1c": simulated_images["t1n"], "t1n": simulated_images["t1c"]}
    directory = write_images(tmp_path / "visit", swapped | {"mask": 0 * swapped["t1c"]})
    twin = Twin.open("p", tmp_path / "store")
    with pytest.raises(InputError, match=r"t1c\.nii: .* swapped.* log odds .*Rename.* contrast\.$"):
        twin.ingest(directory, **MASKS_ONLY)
    result = twin.ingest(directory, override_checks=["contrast"], **MASKS_ONLY)
    assert [f.check for f in result.quality if f.outcome == "warning"] == ["contrast"]


def test_healthy_head_without_contrast_is_refused_as_t1c(real_data, tmp_path):
    (tmp_path / "visit").mkdir()
    (real_data / "head/MNI152lin_T1_1mm.nii.gz").copy(tmp_path / "visit/t1c.nii.gz")
    with pytest.raises(InputError, match="no contrast agent"):
        Twin.open("p", tmp_path / "store").ingest(tmp_path / "visit")


@pytest.mark.parametrize(
    "directory", ["lumiere/mri/Patient-048/week-000-2", "lumiere/unaligned/Patient-006/week-112"]
)
def test_real_post_operative_visit_passes(real_data, directory):
    findings = list(check_content(load_session(find_session(real_data / directory))))
    assert {finding.outcome for finding in findings} == {"passed"}
