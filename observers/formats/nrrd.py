"""Read a mask from an NRRD segmentation or label map, as 3D Slicer saves them."""

import math
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from twin.core.errors import InputError
from twin.core.grid import Grid, Volume
from twin.observers.formats.nifti import MAX_VOXEL_COUNT

_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])


def read_nrrd(path: Path) -> tuple[Volume, dict[int, str]]:
    """Return the label volume in RAS coordinates, and the segment name of each label value.

    Raises:
        InputError: If the file is corrupt, not one 3D volume, or larger than `MAX_VOXEL_COUNT`.
    """
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        _check_size(reader, path)
        image = reader.Execute()
    except RuntimeError as error:
        raise InputError(f"{path} is truncated, corrupt or not NRRD. Save it again.") from error
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    labels = sitk.GetArrayFromImage(image).T
    return Volume(labels, Grid(labels.shape, _LPS_TO_RAS @ affine)), _read_segment_names(reader)


def _check_size(reader: sitk.ImageFileReader, path: Path) -> None:
    if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1:
        raise InputError(
            f"{path} is not one 3D volume (size={reader.GetSize()}, "
            f"components={reader.GetNumberOfComponents()}), as when segments overlap. In 3D "
            "Slicer, collapse its layers in the Segmentations module, or export it as a label map."
        )
    if math.prod(reader.GetSize()) > MAX_VOXEL_COUNT:
        raise InputError(
            f"{path} claims {math.prod(reader.GetSize()):,} voxels, and the limit is "
            f"{MAX_VOXEL_COUNT:,}. Crop it."
        )


def _read_segment_names(reader: sitk.ImageFileReader) -> dict[int, str]:
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    return {
        int(value): fields.get(key.replace("LabelValue", "Name"), value)
        for key, value in fields.items()
        if key.endswith("_LabelValue") and value.isdecimal()
    }
