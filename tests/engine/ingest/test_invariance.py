"""The default observer's volumes are independent of file encoding, and unknown if unobservable."""

import csv

import nibabel
import numpy as np
import pytest
import raw_sessions

from twin import Twin
from twin.observers.session.discovery import find_session

DTYPES = ("<i2", ">i2", "<u2", "<f4", ">f8")


@pytest.fixture(scope="module")
def images(real_data):
    """Return a real case, cropped to the hemisphere with the tumour."""
    files = find_session(real_data / "brats/BraTS-GLI-00000-000")
    return {
        name: image.slicer[100:190, 35:145, 30:120]
        for name, image in raw_sessions.load_images(files.images).items()
    }


def save_cropped_session(directory, images):
    """Write `images`, and accept the coverage findings that their crop causes."""
    raw_sessions.save_images(directory, images)
    (directory / "session.json").write_text('{"override_checks": ["coverage", "tumour-coverage"]}')
    return directory


def randomize_encoding(image, rng):
    """Randomize the axis order, byte order, dtype and scale. Integers get a header slope."""
    order = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
    image = image.as_reoriented(order)
    dtype = np.dtype(rng.choice(DTYPES))
    header = nibabel.Nifti1Header(endianness=dtype.str[0])
    header.set_data_dtype(dtype)
    return nibabel.Nifti1Image(image.get_fdata() * 10 ** rng.uniform(-4, 4), image.affine, header)


def test_volumes_are_invariant_to_orientation_dtype_and_scale(images, tmp_path):
    def measure_volumes_ml(name, images):
        directory = save_cropped_session(tmp_path / name, images)
        return Twin.open(name, tmp_path / "twins").ingest(directory, model="persistence").volumes_ml

    expected = measure_volumes_ml("clean", images)
    assert expected["whole"] > 20
    for seed in range(5):
        rng = np.random.default_rng(seed)
        variant = {name: randomize_encoding(image, rng) for name, image in images.items()}
        assert measure_volumes_ml(f"seed {seed}", variant) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(
    ("sequences", "expected_unknown"),
    [(("t1n", "flair", "t2w"), {"enhancing", "core"}), (("t1c", "t1n"), {"whole"})],
)
def test_regions_without_required_sequences_are_unknown_in_every_output(
    images, tmp_path, twin, sequences, expected_unknown
):
    def get_unknown_regions(volumes):
        return {region for region in ("enhancing", "core", "whole") if volumes.get(region) is None}

    directory = save_cropped_session(tmp_path / "day-0", {name: images[name] for name in sequences})
    visit = twin.ingest(directory, model="persistence")
    assert visit.partial
    assert (
        get_unknown_regions(visit.volumes_ml)
        == get_unknown_regions(twin.summary().visits[0].volumes_ml)
        == expected_unknown
    )
    assert get_unknown_regions(twin.forecast(90).record.intervals_ml) >= expected_unknown
    volumes = twin.timeline().volume_ml.isel(visit=0).to_series()
    assert set(volumes.index[volumes.isna()]) == expected_unknown

    twin.export(tmp_path / "out")
    with (tmp_path / "out/volumes.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert (
        get_unknown_regions({r: row[f"{r}_ml"] or None for r in visit.volumes_ml})
        == expected_unknown
    )
    other_twin = Twin.open("other", tmp_path / "twins")
    assert (
        get_unknown_regions(
            other_twin.ingest(tmp_path / "out" / visit.id, model="persistence").volumes_ml
        )
        == expected_unknown
    )
