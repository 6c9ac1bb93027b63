"""Convert a DICOM series to a volume with dcm2niix."""

import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import dcm2niix
import pydicom
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels.utils import get_expected_length

from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.observers.dicom.archive import READ_ERRORS, open_members
from twin.observers.dicom.series import DicomSeries
from twin.observers.formats.nifti import read_nifti

# Ignore the user's defaults, and write one uncompressed volume.nii without a sidecar or comment.
_DCM2NIIX_OPTIONS = ("-g", "i", "-b", "n", "-z", "n", "-c", "", "-m", "y", "-f", "volume")
_DCM2NIIX_TIMEOUT_SECONDS = 600


def convert_series(series: DicomSeries, display_path: Path) -> Volume:
    """Return the volume of `series`. dcm2niix's output is discarded: it contains patient names.

    Raises:
        InputError: If conversion fails or loses slices. The message names `display_path`.
    """
    with tempfile.TemporaryDirectory(prefix="twin-dicom-") as temporary_directory:
        slice_directory = Path(temporary_directory, "slices")
        slice_directory.mkdir()
        try:
            for index, (_, file) in enumerate(open_members(series.members)):
                with (slice_directory / f"{index}.dcm").open("wb") as output_file:
                    shutil.copyfileobj(file, output_file)
                if series.frame_indices[index]:
                    _extract_frames(Path(output_file.name), series.frame_indices[index])
            command = [
                dcm2niix.bin,
                *_DCM2NIIX_OPTIONS,
                "-o",
                temporary_directory,
                str(slice_directory),
            ]
            subprocess.run(
                command, capture_output=True, timeout=_DCM2NIIX_TIMEOUT_SECONDS, check=True
            )
            (nifti_path,) = Path(temporary_directory).glob("*.nii")
            volume = read_nifti(nifti_path)
            if volume.data.size == series.pixel_count * len(series.depths_mm):
                return volume
        except (*READ_ERRORS, subprocess.SubprocessError, ValueError, InputError):
            pass
        is_intact = all(map(_has_complete_pixel_data, slice_directory.iterdir()))
    cause = (
        "dcm2niix does not support its compression or its frame layout, or the temporary "
        "directory is full. Export it as uncompressed single-frame DICOM"
        if is_intact
        else "a slice file is truncated or corrupt. Export it again"
    )
    raise InputError(
        f"{display_path} cannot be converted to one complete volume: {cause}, or choose another "
        "series with --series."
    )


def _extract_frames(path: Path, frame_indices: Sequence[int]) -> None:
    """Rewrite the multi-frame file `path` with only `frame_indices`, without decoding them.

    Raises:
        ValueError: If the file cannot be parsed, or lacks one of the frames.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            dataset = pydicom.dcmread(path, force=True)
            groups = dataset.PerFrameFunctionalGroupsSequence
            if len(groups) == len(frame_indices):
                return
            if dataset["PixelData"].is_undefined_length:
                frames = list(generate_frames(dataset.PixelData, number_of_frames=len(groups)))
                dataset.PixelData = encapsulate([frames[index] for index in frame_indices])
                dataset.pop("ExtendedOffsetTable", None)
                dataset.pop("ExtendedOffsetTableLengths", None)
            else:
                frame_bytes = get_expected_length(dataset) // len(groups)
                dataset.PixelData = b"".join(
                    dataset.PixelData[index * frame_bytes : (index + 1) * frame_bytes]
                    for index in frame_indices
                )
            dataset.PerFrameFunctionalGroupsSequence = [groups[index] for index in frame_indices]
            dataset.NumberOfFrames = len(frame_indices)
            dataset.save_as(path)
    except Exception as error:  # A corrupt file can raise any exception in pydicom.
        raise ValueError("the frames cannot be extracted") from error


def _has_complete_pixel_data(path: Path) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            dataset = pydicom.dcmread(path, force=True)
            pixel_data = dataset["PixelData"]
            return pixel_data.is_undefined_length or len(pixel_data.value) >= get_expected_length(
                dataset
            )
    except Exception:
        return False
