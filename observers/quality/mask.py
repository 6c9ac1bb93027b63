"""Check a supplied mask's position: its grid, its orientation and its field of view."""

from collections.abc import Collection, Iterator

import numpy as np

from twin.core.boxes import bounding_box
from twin.core.grid import Grid, Volume
from twin.core.labels import REGIONS, Segmentation, make_tissue_mask
from twin.core.quality import QualityFinding
from twin.core.sampling import get_nearest_values, is_inside_grid, sample_nonzero_values
from twin.observers.quality.coverage import MAX_MISSING_TUMOUR_FRACTION, sample_tumour_regions
from twin.observers.session.filenames import MASK_ROLE
from twin.observers.session.types import Session

# The labels are truncated if a border slice holds this area, and this fraction of the largest.
MIN_BORDER_AREA_CM2 = 1
MIN_BORDER_FRACTION = 0.3
# In standard deviations of the brain's intensity.
MIN_REFLECTED_CONTRAST_GAIN_SD = 1.0
_MAX_CROP_MARGIN_MM = 10
_REFLECTED_AXES = ((0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2))


def check_mask_grid(session: Session) -> Iterator[QualityFinding]:
    """Refuse a mask that has the shape of one of the session's images, but not its geometry.

    The axis order may differ. A mask of any other shape has its own grid, and is not checked.
    """
    if session.label_map is None:
        return
    mask_grid = session.label_map.grid
    distances_mm = {
        grid: _measure_corner_distance_mm(mask_grid, grid)
        for grid in session.supplied_grids.values()
        if sorted(grid.shape) == sorted(mask_grid.shape)
    }
    if not distances_mm:
        return
    grid = min(distances_mm, key=distances_mm.__getitem__)
    yield QualityFinding.from_measurement(
        "mask-grid",
        distances_mm[grid],
        "refused" if distances_mm[grid] > grid.spacing_mm.min() / 2 else "passed",
        f"The mask has the images' shape, but its header gives another voxel size, origin or "
        f"orientation: voxels of {_format_spacing(mask_grid)} against {_format_spacing(grid)}, and "
        f"corners up to {distances_mm[grid]:.1f} mm apart. Copy the image's affine to the mask.",
        MASK_ROLE,
    )


def check_mask_alignment(session: Session) -> Iterator[QualityFinding]:
    """Refuse a mask that matches the lesion only after its voxel axes are reversed.

    A tool that confuses LPS with RAS writes such a mask under the images' own header.
    """
    if session.mask is None:
        return
    grid = session.mask.grid
    for region in sample_tumour_regions(session.mask)[-1:]:
        sequences = ("flair", "t2w") if session.mask.volumes_ml["whole"] else ("t1c",)
        for sequence in [name for name in sequences if name in session.images][:1]:
            image, indices = session.images[sequence], grid.to_index(region.points_mm)
            brain_values = sample_nonzero_values(image).astype(float)
            medians = []
            for axes in ((), *_REFLECTED_AXES):
                reflected = indices.copy()
                reflected[:, axes] = (np.array(grid.shape) - 1 - indices)[:, axes]
                values = get_nearest_values(image, grid.to_world(reflected))
                is_in_brain = np.count_nonzero(values) > len(values) / 2
                medians.append(np.median(values[values != 0] if is_in_brain else brain_values))
            contrast_sd, *reflected_sd = (medians - np.median(brain_values)) / (
                brain_values.std() or 1
            )
            gain_sd = max(reflected_sd) - max(contrast_sd, 0)
            is_reflected = gain_sd > MIN_REFLECTED_CONTRAST_GAIN_SD and contrast_sd < gain_sd / 2
            yield QualityFinding.from_measurement(
                "mask-alignment",
                gain_sd,
                "refused" if is_reflected else "passed",
                f"The mask does not lie on the lesion in the {sequence} image, but its reflection "
                "does. Save it again in the orientation of the images.",
                MASK_ROLE,
            )


def check_mask_coverage(
    mask: Segmentation, images: Collection[Volume], previous_labels: Segmentation | None
) -> Iterator[QualityFinding]:
    """Yield findings on tumour that lies outside the grid of `mask`, and so is unknown.

    Args:
        mask: The supplied mask on its own grid, in the twin's world coordinates.
        images: The visit's skull-stripped images. No tumour lies outside them.
        previous_labels: The previous visit's labels, if there is one.
    """
    box = bounding_box(mask.labels) or tuple(slice(n // 2, n // 2) for n in mask.grid.shape)
    # An editor may crop a mask to its labels, and all that it omits is then background.
    is_cropped = all(
        max(side.start, size - side.stop) * spacing_mm <= _MAX_CROP_MARGIN_MM
        and abs(side.start - (size - side.stop)) <= 1
        for side, size, spacing_mm in zip(box, mask.grid.shape, mask.grid.spacing_mm, strict=True)
    )
    area_cm2 = 0 if is_cropped else _measure_truncation_cm2(mask, images)
    yield QualityFinding.from_measurement(
        "mask-truncation",
        area_cm2,
        "failed" if area_cm2 >= MIN_BORDER_AREA_CM2 else "passed",
        f"The tumour meets the border of the mask's grid over {area_cm2:.0f} cm², so its extent "
        "is unknown. Supply a mask of the whole brain.",
        MASK_ROLE,
    )
    if previous_labels and not is_cropped:
        regions = sample_tumour_regions(previous_labels)
        fraction = max(
            (1 - is_inside_grid(mask.grid, r.points_mm).mean() for r in regions), default=0
        )
        yield QualityFinding.from_measurement(
            "mask-coverage",
            fraction,
            "failed" if fraction > MAX_MISSING_TUMOUR_FRACTION else "passed",
            f"The mask's grid lacks {fraction:.0%} of the region of the previous visit's tumour. "
            "Supply a mask of the whole brain, in the coordinates of the other visits.",
            MASK_ROLE,
        )


def _measure_truncation_cm2(mask: Segmentation, images: Collection[Volume]) -> float:
    """Return the largest area in which a border of the grid passes through the tumour."""
    areas_cm2, grid = [0.0], mask.grid
    for axis in range(3):
        slices = np.moveaxis(mask.labels, axis, 0)
        for slice_index, outer_index in ((0, -2), (len(slices) - 1, len(slices) + 1)):
            indices = np.argwhere(make_tissue_mask(slices[slice_index], REGIONS["whole"]))
            if images:
                outer_mm = grid.to_world(np.insert(indices, axis, outer_index, axis=1))
                indices = indices[np.any([get_nearest_values(v, outer_mm) for v in images], axis=0)]
            if not len(indices):
                continue
            counts = make_tissue_mask(slices, REGIONS["whole"]).sum(axis=(1, 2))
            if len(indices) >= MIN_BORDER_FRACTION * counts.max():
                areas_cm2.append(len(indices) * np.delete(grid.spacing_mm, axis).prod() / 100)
    return max(areas_cm2)


def _measure_corner_distance_mm(first: Grid, second: Grid) -> float:
    distances_mm = np.linalg.norm(first.corners_mm[:, None] - second.corners_mm, axis=-1)
    return float(distances_mm.min(axis=1).max())


def _format_spacing(grid: Grid) -> str:
    return " x ".join(f"{size_mm:.3g}" for size_mm in grid.spacing_mm) + " mm"
