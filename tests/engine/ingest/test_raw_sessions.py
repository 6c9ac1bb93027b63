"""Real brains with simulated skulls, cavities, bias fields and motion of known ground truth."""

import shutil

import nibabel
import numpy as np
import pytest
import raw_sessions
from nibabel.affines import apply_affine
from phantoms import read_directory_contents

from twin import Twin
from twin.cohort.layouts import read_cohort
from twin.core import InputError
from twin.core.grid import Grid, Volume
from twin.core.resample import resample_volume
from twin.engine.ingest.pipeline import read_session
from twin.observers.preprocessing.bias_field import correct_bias_field
from twin.observers.session.discovery import find_session
from twin.stores.schema.serialization import read_index
from twin.stores.zarr.timeline import Timeline

MASKS_ONLY = {"observer": "masks-only", "model": "persistence", "labels": "enhancing"}
CASE_PATH = "brats/BraTS-GLI-00000-000"


def write_visit(directory, **images):
    """Write `images` with an empty mask, so that no network runs."""
    first = next(iter(images.values()))
    mask = nibabel.Nifti1Image(np.zeros(first.shape, np.uint8), first.affine)
    return raw_sessions.save_images(directory, {"mask": mask} | images)


def load_session_images(directory):
    return raw_sessions.load_images(find_session(directory).images)


def read_last_transform(twin):
    transform = read_index(Timeline(twin.path).load_snapshot()).visits[-1].source.transform
    return np.array(transform or np.eye(4))


def convert_to_volume(image):
    return Volume(np.asarray(image.dataobj), Grid(image.shape, image.affine))


def test_registration_recovers_known_transforms_and_skips_identity(real_data, tmp_path, twin):
    t1c, rng = load_session_images(real_data / CASE_PATH)["t1c"], np.random.default_rng(0)
    brain_mm = apply_affine(t1c.affine, np.argwhere(t1c.dataobj)[::100])
    first = twin.ingest(write_visit(tmp_path / "day-0", t1c=t1c), **MASKS_ONLY)
    assert first.registration.status == "reference"

    for day, (degrees, shift_mm) in enumerate([(1, 1), (15, 20)], start=1):
        true_transform = raw_sessions.sample_rigid_transform(
            rng, degrees, shift_mm, raw_sessions.compute_centroid(t1c)
        )
        directory = write_visit(
            tmp_path / f"day-{day}", t1c=raw_sessions.simulate_scan(t1c, true_transform, (1, 1, 3))
        )
        registration = twin.ingest(directory, **MASKS_ONLY).registration
        recovered_mm = apply_affine(read_last_transform(twin) @ true_transform, brain_mm)
        assert np.linalg.norm(recovered_mm - brain_mm, axis=1).max() < 0.5
        true_mm = np.linalg.norm(apply_affine(true_transform, brain_mm) - brain_mm, axis=1).mean()
        assert (registration.status, registration.doubtful) == ("moved", False)
        assert registration.moved_mm == pytest.approx(true_mm, rel=0.05)

    data = np.asarray(t1c.dataobj)
    noisy = data + rng.integers(0, 40, data.shape, np.int16) * (data != 0)
    noisy_directory = write_visit(tmp_path / "day-3", t1c=nibabel.Nifti1Image(noisy, t1c.affine))
    unmoved = twin.ingest(noisy_directory, **MASKS_ONLY)
    assert unmoved.registration.status == "already aligned"
    assert twin.observation(unmoved.id).scan.images["t1c"].sum() == noisy.sum()

    rolled_image = nibabel.Nifti1Image(np.roll(data, (4, -3), (0, 2)), t1c.affine)
    rolled = twin.ingest(write_visit(tmp_path / "day-4", t1c=rolled_image), **MASKS_ONLY)
    assert rolled.registration.moved_mm == pytest.approx(5, abs=0.1)


def test_identity_check_accepts_follow_up_and_rejects_other_patient(real_data, tmp_path, twin):
    before, after = (load_session_images(f)["t1c"] for f in sorted(real_data.glob("followup/*/")))
    twin.ingest(write_visit(tmp_path / "day-0", t1c=before), **MASKS_ONLY)
    assert not twin.ingest(
        write_visit(tmp_path / "day-262", t1c=after), **MASKS_ONLY
    ).registration.doubtful
    landmarks_mm, later_landmarks_mm = (
        np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:] * (-1, -1, 1)  # LPS to RAS
        for path in sorted(real_data.glob("followup/*.csv"))
    )
    errors_mm = [
        np.linalg.norm(apply_affine(transform, later_landmarks_mm) - landmarks_mm, axis=1).mean()
        for transform in (read_last_transform(twin), np.eye(4))
    ]
    assert errors_mm[0] <= errors_mm[1]

    other_patient_directory = write_visit(
        tmp_path / "day-400", t1c=load_session_images(real_data / CASE_PATH)["t1c"]
    )
    stored = read_directory_contents(twin.path)
    with pytest.raises(InputError, match=r"another person's.* --same-patient"):
        twin.ingest(other_patient_directory, **MASKS_ONLY)
    assert read_directory_contents(twin.path) == stored
    assert twin.ingest(
        other_patient_directory, same_patient=True, **MASKS_ONLY
    ).registration.doubtful

    rng = np.random.default_rng(1)
    operated = raw_sessions.simulate_resection(after.slicer[40:200, 30:230], rng)
    operated = raw_sessions.simulate_scan(
        operated, raw_sessions.sample_rigid_transform(rng, 8, 8, (-120, 120, 70)), (1, 1, 5)
    )
    result = twin.ingest(write_visit(tmp_path / "day-500", t1c=operated), **MASKS_ONLY)
    assert result.registration.status == "moved"


def test_mask_without_images_is_unregistered(twin, make_session):
    twin.ingest(
        make_session("day-0", 8, sequences=("t1c",)), observer="masks-only", model="scaled-dilation"
    )
    registration = twin.ingest(make_session("day-9", 9)).registration
    assert (registration.status, registration.score) == ("unregistered mask", None)


def test_sequences_are_registered_to_the_masked_sequence(real_data, tmp_path):
    images = load_session_images(real_data / CASE_PATH)
    true_transform = raw_sessions.sample_rigid_transform(
        np.random.default_rng(2), 6, 8, raw_sessions.compute_centroid(images["t1c"])
    )
    t1n = raw_sessions.simulate_scan(images["t1n"], true_transform, (1, 1, 5))
    directory = write_visit(tmp_path / "v", t1n=t1n, t1c=images["t1c"])
    session = read_session(find_session(directory), labels="enhancing")
    assert session.preprocessing[0] == "t1c registered to t1n"
    supplied = read_session(
        find_session(raw_sessions.save_images(tmp_path / "w", {"t1c": images["t1c"]}))
    )
    expected_mm = apply_affine(true_transform, supplied.images["t1c"].grid.corners_mm)
    assert np.linalg.norm(session.images["t1c"].grid.corners_mm - expected_mm, axis=1).mean() < 1


def test_weakly_matching_sequence_is_doubtful_if_near_and_rejected_if_far(
    real_data, tmp_path, twin
):
    images = load_session_images(
        real_data / "brats/BraTS2021_01479"
    )  # its T1c shows almost no sulci
    near_shift, far_shift = (
        nibabel.affines.from_matvec(np.eye(3), (mm, 0, 0)) for mm in (3.5, 20.5)
    )
    flair = np.asarray(images["flair"].dataobj), images["flair"].affine
    directory = write_visit(tmp_path / "v", t1c=images["t1c"])
    raw_sessions.save_images(
        directory, {"flair": nibabel.Nifti1Image(flair[0], far_shift @ flair[1])}
    )
    with pytest.raises(InputError, match=r"flair.nii cannot be registered to .*t1c"):
        twin.ingest(directory, **MASKS_ONLY)
    raw_sessions.save_images(
        directory, {"flair": nibabel.Nifti1Image(flair[0], near_shift @ flair[1])}
    )
    result = twin.ingest(directory, **MASKS_ONLY)
    assert result.registration.doubtful
    assert "flair matched t1c only weakly" in result.preprocessing
    (stored,) = read_cohort(twin.path.parent).patients[0].visits
    assert Twin.open("copy", tmp_path).ingest(stored.input, **MASKS_ONLY).registration.doubtful


def test_supplied_brain_mask_takes_precedence(real_data, tmp_path, twin):
    head = nibabel.load(next(real_data.glob("head/*"))).slicer[::2, ::2, ::2]
    directory = write_visit(tmp_path / "v", t1n=head)
    for box_width in (50, 40):
        box = np.zeros(head.shape, np.uint8)
        box[20 : 20 + box_width, 30:80, 20:70] = 255
        raw_sessions.save_images(directory, {"brain_mask": nibabel.Nifti1Image(box, head.affine)})
        result = twin.ingest(directory, **MASKS_ONLY)
        assert result.preprocessing[0] == "skull removed with the supplied mask"
        assert not result.skipped
        image = twin.observation(result.id).scan.images["t1n"]
        assert np.count_nonzero(image) == pytest.approx(8 * np.count_nonzero(box), rel=0.03)
    assert result.outcome == "corrected"


def test_small_head_with_zero_background_is_skull_stripped(real_data, tmp_path):
    t1c = load_session_images(real_data / "brats/Brats18_CBICA_ATD_1")["t1c"].slicer[
        40:200, 30:230, 60:100
    ]
    brain = nibabel.Nifti1Image((t1c.get_fdata() != 0).astype(np.uint8), t1c.affine)
    raw_sessions.save_images(
        tmp_path, raw_sessions.add_skulls({"t1c": t1c}) | {"brain_mask": brain}
    )
    extracted = read_session(find_session(tmp_path)).images["t1c"]
    assert np.count_nonzero(extracted.data) == np.count_nonzero(brain.dataobj)


def test_child_sized_head_is_skull_stripped(real_data, tmp_path):
    adult = nibabel.load(next(real_data.glob("head/*")))
    voxels, scale = adult.get_fdata(dtype=np.float32), 0.8
    voxels[voxels < voxels.max() / 10] = 0
    child = nibabel.Nifti1Image(voxels, np.diag([scale, scale, scale, 1]) @ adult.affine)
    nibabel.save(child, tmp_path / "t1.nii")
    brain = read_session(find_session(tmp_path)).images["t1n"]
    assert 1500 < np.count_nonzero(brain.data) * brain.grid.voxel_ml / scale**3 < 2200


def test_mni_head_is_skull_stripped(real_data, tmp_path):
    shutil.copy(next(real_data.glob("head/*")), tmp_path / "t1.nii.gz")
    brain = read_session(find_session(tmp_path)).images["t1n"]
    assert 1700 < np.count_nonzero(brain.data) * brain.grid.voxel_ml < 2100  # MNI is large.


def test_skull_stripping_keeps_superficial_cavity(real_data, tmp_path):
    t1c = load_session_images(real_data / CASE_PATH)["t1c"].slicer[40:200, 30:230]
    brain = np.asarray(t1c.dataobj) != 0
    x, y, z = np.ogrid[: brain.shape[0], : brain.shape[1], : brain.shape[2]]
    cavity = brain & ((x - 35) ** 2 + (y - 125) ** 2 + (z - 95) ** 2 < 32**2)
    data = np.where(cavity, np.median(t1c.get_fdata()[brain]) / 5, t1c.dataobj)
    heads = raw_sessions.add_skulls({"t1c": nibabel.Nifti1Image(data, t1c.affine)})
    session = read_session(find_session(raw_sessions.save_images(tmp_path, heads)))
    assert session.preprocessing[0] == "skull removed with deepbet"
    extracted = (
        resample_volume(session.images["t1c"], convert_to_volume(t1c).grid, labels=False) != 0
    )
    assert extracted[cavity].mean() > 0.98
    assert 2 * np.sum(extracted & brain) / (extracted.sum() + brain.sum()) > 0.93


def test_only_strong_bias_field_is_corrected(real_data):
    clean = convert_to_volume(
        load_session_images(real_data / CASE_PATH)["t1n"].slicer[::4, ::4, ::4]
    )
    gain = np.exp(np.linspace(-0.7, 0.7, clean.data.shape[1]))[:, None]
    brain = clean.data != 0
    corrected = correct_bias_field(Volume(clean.data * gain, clean.grid))
    residual_std = np.log(corrected.data[brain] / clean.data[brain]).std()
    assert residual_std < np.log(np.broadcast_to(gain, brain.shape)[brain]).std() / 2
    assert correct_bias_field(corrected) is None


def test_raw_session_dice_is_close_to_preprocessed_session(real_data, tmp_path):
    files = find_session(real_data / CASE_PATH)
    images = {
        name: image.slicer[40:200, 30:230]
        for name, image in raw_sessions.load_images(files.images).items()
    }
    raw_sessions.save_images(tmp_path / "clean", images)
    raw_sessions.write_dicom_study(tmp_path / "raw", raw_sessions.simulate_raw_session(images))
    clean, raw = (Twin.open(name, tmp_path / "twins") for name in ("clean", "raw"))
    assert clean.ingest(tmp_path / "clean").preprocessing == ()
    assert raw.ingest(tmp_path / "raw").preprocessing[:3] == (
        "converted from DICOM",
        "t1n, flair, t2w registered to t1c",
        "skull removed with deepbet",
    )
    dice = [raw_sessions.compute_whole_tumour_dice(twin, files.mask) for twin in (clean, raw)]
    assert dice[1] > dice[0] - 0.05


def test_native_case_ingests_with_default_preprocessing(real_data, twin):
    result = twin.ingest(real_data / "native/TCGA-DU-7294", model="persistence")
    assert result.preprocessing[0] == "t1n, flair, t2w registered to t1c"
    t1c, *others = (image != 0 for image in twin.observation(result.id).scan.images.values())
    for brain in others:
        assert 2 * (brain & t1c).sum() / (brain.sum() + t1c.sum()) > 0.95
