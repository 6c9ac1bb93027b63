"""Skull detection and brain extraction."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Grid, Volume
from twin.core.resample import crop_to_nonzero, get_outer_corners_mm, resample_volume

# A brain's largest cross-section is below this; most heads and background noise exceed it.
MAX_BRAIN_SECTION_CM2 = 215
# A brain's darkest layer is above this ratio; skull bone is below it at any head size.
MIN_BRAIN_LAYER_RATIO = 0.55
BRAIN_RANGE_ML = (200, 2400)

_EXTRACTION_VOXEL_MM = 1.0
_MAX_SIDE_VOXELS = 300
_COARSE_VOXEL_MM = 2
_SKULL_SEARCH_DEPTH_MM = 22
# A cavity or bright tumour differs from the median brain intensity by this fraction, and is thicker
# than any layer of the skull.
_CAVITY_MIN_CONTRAST = 0.45
_CAVITY_MIN_RADIUS_MM = 5
_CAVITY_SEARCH_MARGIN_MM = 16
_LESION_MARGIN_MM = 2


def has_skull(image: Volume) -> bool:
    """Return whether `image` is too large for a brain, or has a dark outer layer like bone."""
    exceeds_brain_section = measure_largest_section_cm2(image) > MAX_BRAIN_SECTION_CM2
    return exceeds_brain_section or measure_darkest_layer_ratio(image) < MIN_BRAIN_LAYER_RATIO


def measure_largest_section_cm2(image: Volume) -> float:
    return max(area_cm2 for area_cm2, _, _ in _iterate_largest_sections(image))


def measure_darkest_layer_ratio(image: Volume) -> float:
    """Return the relative intensity of the darkest 2 mm layer under the image's outline.

    Each layer's median is divided by that of the brightest layer outside it or that of the deep
    tissue, whichever is lower.
    """
    from scipy import ndimage

    depths_mm, values = [], []
    for _, section, spacing_mm in _iterate_largest_sections(image):
        foreground = ndimage.binary_fill_holes(section != 0)
        depths_mm.append(ndimage.distance_transform_edt(foreground, spacing_mm)[foreground])
        values.append(section[foreground].astype(float))
    layers = np.ceil(
        np.minimum(np.concatenate(depths_mm), _SKULL_SEARCH_DEPTH_MM) / _COARSE_VOXEL_MM
    )
    intensities = np.concatenate(values)
    intensities -= intensities.min(initial=0)  # Z-scored images have no true zero.
    layer_medians = np.array(
        [np.median(intensities[layers == layer]) for layer in np.unique(layers)]
    )
    reference_levels = np.minimum(np.maximum.accumulate(layer_medians), layer_medians[-1:])
    return float(
        (layer_medians[reference_levels > 0] / reference_levels[reference_levels > 0]).min(
            initial=1
        )
    )


def _iterate_largest_sections(image: Volume) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """Yield the area in cm², pixels and spacing in mm of the largest slice along each axis."""
    foreground = image.data[::2, ::2, ::2] != 0
    for axis, plane in enumerate(((1, 2), (0, 2), (0, 1))):
        pixel_counts, spacing_mm = foreground.sum(plane), image.grid.spacing_mm[list(plane)]
        area_cm2 = float(pixel_counts.max() * (2 * spacing_mm).prod()) / 100
        yield area_cm2, np.moveaxis(image.data, axis, 0)[2 * pixel_counts.argmax()], spacing_mm


def extract_brain_mask(head: Volume, path: Path) -> Volume:
    """Return a boolean brain mask of `head`, on an axis-aligned grid.

    deepbet was trained on healthy brains, so cavities that it truncates are restored.

    Raises:
        InputError: If the brain volume is outside `BRAIN_RANGE_ML`. The message names `path`.
    """
    from twin.observers.preprocessing.deepbet.inference import predict_brain_mask  # imports torch

    voxel_size_mm = max(
        _EXTRACTION_VOXEL_MM,
        np.ptp(get_outer_corners_mm(head.grid), axis=0).max() / _MAX_SIDE_VOXELS,
    )
    grid = _make_axis_aligned_grid(head.grid, voxel_size_mm)
    brain = Volume(predict_brain_mask(resample_volume(head, grid, labels=False)), grid)
    min_ml, max_ml = BRAIN_RANGE_ML
    brain_ml = np.count_nonzero(brain.data) * grid.voxel_ml
    if not min_ml < brain_ml < max_ml:
        raise InputError(
            f"{path} looks like a whole head, and no brain was found in it: the extracted volume "
            f"is {brain_ml:,.0f} mL; expected {min_ml} to {max_ml:,} mL. Check the image and its "
            "voxel size, or put a brain_mask.nii.gz beside it."
        )
    return include_cavity_regions(brain, head)


def include_cavity_regions(brain: Volume, head: Volume) -> Volume:
    """Extend `brain` over each cavity or bright tumour in `head` that it mostly contains."""
    from scipy import ndimage

    def mask_farther_than(region: np.ndarray, distance_mm: float) -> np.ndarray:
        return ndimage.distance_transform_edt(~region, _COARSE_VOXEL_MM) > distance_mm

    grid = _make_axis_aligned_grid(
        (crop_to_nonzero(brain, margin=_CAVITY_SEARCH_MARGIN_MM) or brain).grid, _COARSE_VOXEL_MM
    )
    foreground = resample_volume(brain, grid, labels=False) >= 0.5
    values = resample_volume(head, grid, labels=False)
    contrast = values / np.median(values[foreground]) - 1
    search_region = ~mask_farther_than(foreground, _CAVITY_SEARCH_MARGIN_MM)
    cores = np.zeros(grid.shape, bool)
    for outlier_mask in (contrast < -_CAVITY_MIN_CONTRAST, contrast > _CAVITY_MIN_CONTRAST):
        components, component_count = ndimage.label(
            mask_farther_than(~outlier_mask, _CAVITY_MIN_RADIUS_MM) & search_region
        )
        component_ids = np.arange(1, component_count + 1)
        cores |= np.isin(
            components, component_ids[ndimage.mean(foreground, components, component_ids) > 0.5]
        )
    if not cores.any():
        return brain
    cavity_mask = resample_volume(
        Volume(~mask_farther_than(cores, _CAVITY_MIN_RADIUS_MM), grid), brain.grid, labels=False
    )
    return Volume(brain.data | (cavity_mask >= 0.5), brain.grid)


def include_lesion(brain: Volume, lesion: Volume) -> Volume:
    """Return the union of the mask `brain` and `lesion` dilated by about 2 mm."""
    from scipy import ndimage

    lesion_mask = resample_volume(lesion, brain.grid, labels=True) != 0
    dilation_count = max(round(_LESION_MARGIN_MM / brain.grid.spacing_mm.max()), 1)
    return Volume(
        brain.data | ndimage.binary_dilation(lesion_mask, iterations=dilation_count), brain.grid
    )


def apply_brain_mask(image: Volume, brain: Volume, path: Path) -> Volume:
    """Return `image` zeroed outside `brain` and cropped. Raise `InputError` if nothing remains."""
    foreground = resample_volume(brain, image.grid, labels=False) >= 0.5
    stripped = crop_to_nonzero(Volume(image.data * foreground, image.grid))
    if stripped is None:
        raise InputError(
            f"{path} does not overlap the visit's brain mask. Repair the header of either."
        )
    return Volume(np.ascontiguousarray(stripped.data), stripped.grid)


def _make_axis_aligned_grid(grid: Grid, voxel_size_mm: float) -> Grid:
    corners = get_outer_corners_mm(grid)
    affine = np.diag([voxel_size_mm, voxel_size_mm, voxel_size_mm, 1.0])
    affine[:3, 3] = corners.min(axis=0) + voxel_size_mm / 2
    return Grid(
        tuple(np.rint(np.ptp(corners, axis=0) / voxel_size_mm).astype(int).tolist()), affine
    )
