import gzip
import tracemalloc

import nibabel as nib
import numpy as np
import pytest

from twin.core.errors import InputError
from twin.observers.formats.nifti import read_nifti

VOXELS = np.random.default_rng(0).integers(1, 999, (20, 21, 22), dtype=np.int16)


def encode_nifti(array=VOXELS, **fields):
    """Return NIfTI bytes with the header `fields` overridden, bypassing nibabel's validation."""
    content = nib.Nifti1Image(array, np.eye(4)).to_bytes()
    header = nib.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + content[348:]


def compress_with_bad_checksum(content):
    compressed = bytearray(gzip.compress(content))
    compressed[-6] ^= 1
    return bytes(compressed)


INVALID_FILES = {
    "empty.nii": (b"", "not NIfTI"),
    "pointer.nii.gz": (b"version https://git-lfs", "not NIfTI"),
    "text.nii": (b"no image " * 99, "not NIfTI"),
    "short.nii": (encode_nifti()[:-1], "truncated"),
    "short.nii.gz": (gzip.compress(encode_nifti())[:5000], "truncated"),
    "checksum.nii.gz": (compress_with_bad_checksum(encode_nifti()), "corrupt"),
    "datatype.nii": (encode_nifti(datatype=99), "corrupt"),
    "offset.nii": (encode_nifti(vox_offset=np.nan), "corrupt"),
    "series.nii": (encode_nifti(np.stack([VOXELS] * 3, axis=-1)), "4D series"),
    "slice.nii": (encode_nifti(VOXELS[..., 0]), "not a 3D volume"),
    "complex.nii": (encode_nifti(VOXELS.astype(np.complex64)), "complex"),
    "flat.nii": (encode_nifti(srow_z=0), "singular or non-finite affine"),
    "nan.nii": (encode_nifti(srow_x=np.nan), "singular or non-finite affine"),
    "metres.nii": (encode_nifti(xyzt_units=1), "voxels of 1000 x 1000 x 1000 mm"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_raises_with_cause(tmp_path, name):
    content, message = INVALID_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        read_nifti(tmp_path / name)


def test_oversized_header_raises_before_allocation(tmp_path):
    path = tmp_path / "huge.nii.gz"
    path.write_bytes(gzip.compress(encode_nifti(dim=[3, 1000, 1000, 1000, 1, 1, 1, 1])))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit is 134,217,728"):
            read_nifti(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_broken_symlink_raises(tmp_path):
    (tmp_path / "t1c.nii.gz").symlink_to("gone.nii.gz")
    with pytest.raises(InputError, match="cannot be read"):
        read_nifti(tmp_path / "t1c.nii.gz")


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 1), (1, 0), (0, 2), (0, 0)])
def test_affine_precedence_matches_nibabel(tmp_path, qform_code, sform_code):
    path = tmp_path / "t1.nii"
    path.write_bytes(encode_nifti(qform_code=qform_code, sform_code=sform_code, qoffset_x=30))
    np.testing.assert_array_equal(read_nifti(path).grid.affine, nib.load(path).affine)


def test_harmless_header_errors_are_repaired_without_output(tmp_path, capfd):
    (tmp_path / "t1.nii").write_bytes(encode_nifti(pixdim=0, vox_offset=0))
    np.testing.assert_array_equal(read_nifti(tmp_path / "t1.nii").data, VOXELS)
    assert capfd.readouterr() == ("", "")


def test_fuzzed_header_is_parsed_or_raises_input_error(tmp_path):
    rng, path, rejected_count = np.random.default_rng(0), tmp_path / "t1.nii", 0
    for _ in range(400):
        content = np.frombuffer(
            encode_nifti(sform_code=rng.integers(2), qform_code=1), np.uint8
        ).copy()
        content[rng.integers(348, size=8)] = rng.integers(256, size=8)
        path.write_bytes(content.tobytes())
        try:
            assert np.isfinite(read_nifti(path).grid.affine).all()
        except InputError:
            rejected_count += 1
    assert 0 < rejected_count < 400
