"""Compressed slices come from pydicom's sample files, so that no encoder has to be installed."""

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file
from pydicom.uid import JPEG2000Lossless, JPEGLSLossless
from raw_sessions import TAGS_BY_SEQUENCE, write_dicom_series

from twin.core.grid import Grid
from twin.core.resample import resample_volume
from twin.observers.dicom.conversion import convert_series
from twin.observers.dicom.headers import read_series


@pytest.mark.parametrize(
    ("sample_name", "transfer_syntax"),
    [
        ("MR_small_jp2klossless.dcm", JPEG2000Lossless),
        ("MR_small_jpeg_ls_lossless.dcm", JPEGLSLossless),
    ],
)
def test_compressed_series_decodes_to_original_pixels(tmp_path, sample_name, transfer_syntax):
    original, compressed = (
        get_testdata_file(name, read=True, download=False) for name in ("MR_small.dcm", sample_name)
    )
    assert compressed.file_meta.TransferSyntaxUID == transfer_syntax
    expected = np.repeat(original.pixel_array.T[..., None], 12, axis=2)
    affine = np.diag([2.0, 2, 3, 1])
    for path in write_dicom_series(
        tmp_path, nibabel.Nifti1Image(expected, affine), **TAGS_BY_SEQUENCE["t1c"]
    ):
        dataset = pydicom.dcmread(path)
        dataset["PixelData"] = compressed["PixelData"]
        dataset.file_meta.TransferSyntaxUID = transfer_syntax
        dataset.save_as(path)
    (series,) = read_series(tmp_path)[0]
    actual = resample_volume(
        convert_series(series, tmp_path), Grid(expected.shape, affine), labels=False
    )
    np.testing.assert_array_equal(actual, expected)
