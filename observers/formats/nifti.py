"""Read a NIfTI file. nibabel parses the header, and ISA-L decompresses the voxels."""

import contextlib
import io
import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip, isal_zlib
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError

from twin.core.errors import InputError
from twin.core.grid import Grid, Volume

MAX_VOXEL_COUNT = 512**3
VOXEL_RANGE_MM = (0.05, 20.0)

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # The codes of metres and microns; the default is mm.

_CORRUPT_FILE_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    HeaderDataError,
    isal_zlib.error,
)

# nibabel repairs harmless header errors, and would log each one to stderr.
_HEADER_LOGGER = logging.getLogger(__name__)
_HEADER_LOGGER.addHandler(logging.NullHandler())


def read_nifti(path: Path) -> Volume:
    """Return the 3D volume in its stored axis order. Unscaled integers keep their dtype.

    All other data becomes float32.

    Raises:
        InputError: If the file is unreadable, corrupt, not a real-valued 3D volume or larger than
            `MAX_VOXEL_COUNT`, or its affine is invalid.
    """
    with _open_nifti(path) as (stream, header, grid):
        return Volume(_read_voxels(stream, header, grid, path), grid)


def align_qform_mask_to_sform(mask: Volume, image_paths: Iterable[Path]) -> Volume:
    """Return `mask` on an image's sform grid if it matches only that image's qform.

    ITK prefers the qform to most sforms, so ITK-SNAP, 3D Slicer and HD-BET write such masks.
    """
    matching_grids = []
    for path in image_paths:
        with _open_nifti(path) as (_, header, grid):
            if grid.is_close_to(mask.grid):
                return mask
        with contextlib.suppress(ValueError, HeaderDataError):  # The quaternion may be invalid.
            qform = _scale_affine_to_mm(header.get_qform(), header)
            if header["qform_code"] and Grid(grid.shape, qform).is_close_to(mask.grid):
                matching_grids.append(grid)
    return Volume(mask.data, matching_grids[0]) if matching_grids else mask


@contextlib.contextmanager
def _open_nifti(path: Path) -> Iterator[tuple[io.BufferedIOBase, Nifti1Header, Grid]]:
    open_file = igzip.open if path.suffix.lower() == ".gz" else open
    try:
        # A corrupt header or an overflow yields NaN or infinity, which later checks detect.
        with open_file(path, "rb") as stream, np.errstate(all="ignore"):
            header = _read_header(stream)
            yield stream, header, Grid(_read_shape(header, path), _read_affine(header, path))
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except _CORRUPT_FILE_ERRORS as error:
        raise InputError(
            f"{path} is truncated, corrupt or not NIfTI ({error}). Copy or export it again."
        ) from error


def _read_header(stream: io.BufferedIOBase) -> Nifti1Header:
    block = stream.read(Nifti2Header.sizeof_hdr)
    for header_class in (Nifti2Header, Nifti1Header):
        if header_class.may_contain_header(block):
            header = header_class(block[: header_class.sizeof_hdr], check=False)
            header.check_fix(logger=_HEADER_LOGGER)
            return header
    raise ValueError("it has no NIfTI header")


def _read_shape(header: Nifti1Header, path: Path) -> tuple[int, ...]:
    shape = header.get_data_shape()
    shape_text = " x ".join(map(str, shape))
    if len(shape) < 3 or min(shape[:3]) < 2:
        raise InputError(
            f"{path} is not a 3D volume: its shape is {shape_text}. Export all its slices."
        )
    if any(extent != 1 for extent in shape[3:]):
        raise InputError(
            f"{path} is a 4D series of shape {shape_text}. Save each 3D volume as a separate file."
        )
    if math.prod(shape) > MAX_VOXEL_COUNT:
        raise InputError(
            f"{path} claims {shape_text} voxels, and the limit is {MAX_VOXEL_COUNT:,}. "
            "If its header is right, crop or downsample it."
        )
    return shape[:3]


def _read_affine(header: Nifti1Header, path: Path) -> np.ndarray:
    affine = _scale_affine_to_mm(header.get_best_affine(), header)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    determinant = np.linalg.det(affine)
    if not np.isfinite(affine).all() or abs(determinant) <= 0.01 * spacing.prod():
        raise InputError(
            f"{path} has a singular or non-finite affine (determinant={determinant:.3g}). Repair "
            "its sform, or export it again."
        )
    min_mm, max_mm = VOXEL_RANGE_MM
    if spacing.min() < min_mm or spacing.max() > max_mm:
        spacing_text = " x ".join(f"{size_mm:g}" for size_mm in spacing)
        raise InputError(
            f"{path} claims voxels of {spacing_text} mm, outside {min_mm:g} to {max_mm:g} mm. "
            "Correct the voxel size or the unit in its header."
        )
    return affine


def _scale_affine_to_mm(affine: np.ndarray, header: Nifti1Header) -> np.ndarray:
    scale = _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    return affine * np.array([[scale], [scale], [scale], [1]])


def _read_voxels(
    stream: io.BufferedIOBase, header: Nifti1Header, grid: Grid, path: Path
) -> np.ndarray:
    dtype = header.get_data_dtype()
    if dtype.kind not in "iuf":
        raise InputError(
            f"{path} holds colour or complex voxels (dtype={dtype}). Export it as a greyscale "
            "image."
        )
    # Pages are allocated lazily, so a short file with an oversized header uses little memory.
    buffer = np.empty(math.prod(grid.shape) * dtype.itemsize, dtype=np.uint8)
    stream.seek(max(header.get_data_offset(), header.single_vox_offset))
    if stream.readinto(buffer.data) < buffer.size:
        raise EOFError("it ends before its last voxel")
    stream.read(1)  # gzip verifies its CRC only at the end of the stream.

    data = buffer.view(dtype).reshape(grid.shape, order="F")
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        data = data * np.float64(slope) + intercept
    return data.astype(np.float32 if data.dtype.kind == "f" else dtype.type, copy=False)
