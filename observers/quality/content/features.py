"""Features of one skull-stripped image that identify its sequence.

They are invariant to the offset and scale of the intensities, so a z-scored image has the features
of its original. The intensity unit is the range from the brain's 10th to its 90th percentile.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from twin.core.grid import Volume

LATTICE_SPACING_MM = 2
_SAMPLE_SIZE = 20_000
_MIN_SAMPLE_SIZE = 1000
_MIN_REGION_SAMPLE_SIZE = 100
_LAGS_MM = (2, 4, 12)
_SHELL_DEPTHS_MM = {"surface": (0, 6), "cortex": (6, 12), "subcortex": (12, 24)}


@dataclass(frozen=True)
class ImageFeatures:
    """The measurements of one image.

    Attributes:
        values: The classifier's inputs, by name.
        noise_ratio: The mean absolute difference of voxels 2 mm apart, over that of voxels 12 mm
            apart, in the noisiest octant. It is about 0.6 for a brain and 1 for white noise.
    """

    values: dict[str, float]
    noise_ratio: float


@dataclass(frozen=True, eq=False)
class _Samples:
    """Voxels of the brain, with normalized intensities.

    Attributes:
        intensity: Shape (n,).
        neighbours: By lag in mm, with shape (axis, direction, n). NaN outside the brain.
        depth_mm: The distance to the brain's surface, with shape (n,).
        octant: The octant of the brain, 0 to 7, with shape (n,).
    """

    intensity: np.ndarray
    neighbours: dict[int, np.ndarray]
    depth_mm: np.ndarray
    octant: np.ndarray


def measure_features(image: Volume) -> ImageFeatures | None:
    """Return the features of `image`, which is zero outside the brain.

    None if fewer than 1000 sampled voxels have all their neighbours, as in a single slice.
    """
    samples = _sample_brain(image)
    if samples is None:
        return None
    values = _measure_histogram(samples) | _measure_depth_profile(samples)
    for lag_mm in _LAGS_MM[:2]:
        values |= _measure_texture(samples, lag_mm)
    differences = [np.abs(samples.neighbours[lag][:, 0] - samples.intensity) for lag in _LAGS_MM]
    fine, medium, coarse = (np.nanmean(difference) + 1e-3 for difference in differences)
    values |= {"roughness_2mm": fine / medium, "roughness_4mm": medium / coarse}
    values |= {"local_contrast": np.log(coarse)}
    return ImageFeatures(
        {name: float(np.arcsinh(value)) for name, value in values.items()},
        _measure_noise_ratio(differences[0], differences[-1], samples.octant),
    )


def _sample_brain(image: Volume) -> _Samples | None:
    # Voxels are skipped and not averaged, because averaging erases both vessels and noise.
    strides = _convert_to_steps(LATTICE_SPACING_MM, image.grid.spacing_mm)
    spacing_mm = image.grid.spacing_mm * strides
    margins = _convert_to_steps(max(_LAGS_MM), spacing_mm)
    data = np.pad(image.data[*(slice(None, None, stride) for stride in strides)], margins[:, None])
    foreground = data != 0
    indices = np.flatnonzero(foreground)
    indices = indices[:: len(indices) // _SAMPLE_SIZE + 1]
    if len(indices) < _MIN_SAMPLE_SIZE:
        return None
    low, median, high = _get_percentiles(data.ravel()[indices].astype(np.float32), 10, 50, 90)
    scale = (high - low) or np.ptp(data.ravel()[indices].astype(float)) or 1

    def get_intensity(flat_indices: np.ndarray) -> np.ndarray:
        values = data.take(flat_indices).astype(np.float32, copy=False)
        values[values == 0] = np.nan
        return (values - median) / np.float32(scale)

    element_strides = np.array([data.shape[1] * data.shape[2], data.shape[2], 1])
    neighbours = {}
    for lag_mm in _LAGS_MM:
        offsets = np.outer(_convert_to_steps(lag_mm, spacing_mm) * element_strides, (1, -1))
        neighbours[lag_mm] = get_intensity(indices + offsets[..., None])
    if min(np.isfinite(neighbours[lag]).all(axis=(0, 1)).sum() for lag in _LAGS_MM[:2]) < 100:
        return None
    positions = np.array(np.unravel_index(indices, data.shape))
    octant = (4, 2, 1) @ (positions > np.median(positions, axis=1, keepdims=True))
    depth_mm = _measure_depth_mm(foreground, spacing_mm, positions)
    return _Samples(get_intensity(indices), neighbours, depth_mm, octant)


def _convert_to_steps(distance_mm: float, spacing_mm: np.ndarray) -> np.ndarray:
    return np.maximum(np.rint(distance_mm / spacing_mm), 1).astype(int)


def _measure_depth_mm(
    foreground: np.ndarray, spacing_mm: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Return the depth of (3, n) voxel `positions` within their axial slice.

    The distance is two-dimensional, so the faces of a slab do not count as the brain's surface.
    """
    strides = _convert_to_steps(4, spacing_mm)
    coarse = foreground[*(slice(None, None, stride) for stride in strides)]
    in_plane = ndimage.generate_binary_structure(2, 1)[..., None]
    # Windowing can set the ventricles to zero, so only the background at the border counts.
    components = ndimage.label(~coarse, np.pad(in_plane, ((0,), (0,), (1,))))[0]
    coarse = components != components[:1, :1]
    sampling = spacing_mm * strides * (1, 1, 1000)
    depth_mm = ndimage.distance_transform_edt(coarse, sampling=sampling)
    return np.asarray(depth_mm[*(positions // strides[:, None])])


def _measure_histogram(samples: _Samples) -> dict[str, float]:
    return _name_percentiles("intensity", samples.intensity, (1, 5, 25, 75, 90, 95, 99, 99.8))


def _measure_depth_profile(samples: _Samples) -> dict[str, float]:
    """Fluid and cortex lie at the surface, then white matter, and the ventricles in the core."""
    values = dict[str, float]()
    for name, (inner_mm, outer_mm) in _SHELL_DEPTHS_MM.items():
        in_shell = (samples.depth_mm >= inner_mm) & (samples.depth_mm < outer_mm)
        values |= _name_percentiles(name, samples.intensity[in_shell], (10, 50, 98))
    in_core = samples.depth_mm >= _get_percentiles(samples.depth_mm, 85)
    return values | _name_percentiles("core", samples.intensity[in_core], (3, 50))


def _measure_texture(samples: _Samples, lag_mm: int) -> dict[str, float]:
    """Sulci are dark or bright sheets, and enhancing vessels are bright tubes."""
    upper, lower = (reduce(samples.neighbours[lag_mm], axis=1) for reduce in (np.max, np.min))
    spread = upper.max(axis=0) - lower.min(axis=0)
    is_interior = np.isfinite(spread)
    intensity, spread = samples.intensity[is_interior], spread[is_interior]
    # The prominence over both neighbours, by axis. It is positive on one axis across a sheet, and
    # on two across a tube. The edge of a lesion or a ventricle has none.
    bright_tube, bright_sheet = _get_two_largest(intensity - upper.compress(is_interior, axis=1))
    dark_tube, dark_sheet = _get_two_largest(lower.compress(is_interior, axis=1) - intensity)
    is_bright = intensity > 0
    values = dict[str, float]()
    for name, prominence in {
        "bright_sheet": bright_sheet,
        "bright_tube": bright_tube,
        "dark_sheet": dark_sheet,
        "dark_tube": dark_tube,
        "vessel": np.minimum(bright_sheet, intensity),
    }.items():
        tails = _name_percentiles(f"{name}_{lag_mm}mm", prominence, (90, 98, 99.7))
        values |= {key: np.log(max(tail, 0) + 0.03) for key, tail in tails.items()}

    # White matter is the most homogeneous tissue.
    low, high = _get_percentiles(spread, 20, 90)
    values[f"homogeneous_intensity_{lag_mm}mm"] = np.median(intensity[spread <= low])
    values[f"heterogeneous_intensity_{lag_mm}mm"] = np.median(intensity[spread >= high])
    values[f"spread_ratio_{lag_mm}mm"] = np.log((high + 0.03) / (low + 0.03))
    values[f"bright_spread_{lag_mm}mm"] = np.log(
        (np.mean(spread * is_bright) + 0.01) / (np.mean(spread * ~is_bright) + 0.01)
    )
    return values


def _measure_noise_ratio(fine: np.ndarray, coarse: np.ndarray, octant: np.ndarray) -> float:
    """Return the largest ratio over the octants, from (axis, n) absolute differences."""
    ratios = [0.0]
    is_valid = np.isfinite(fine + coarse)
    sums = np.array(
        [
            [np.bincount(octant, np.where(valid, weights, 0), 8) for weights in (near, far, 1)]
            for near, far, valid in zip(fine, coarse, is_valid, strict=True)
        ]
    )
    for near, far, count in sums.transpose(2, 1, 0):
        if (is_usable := (count >= _MIN_REGION_SAMPLE_SIZE) & (far > 0)).any():
            # Thick slices raise the ratio on one axis, and interpolated slices lower it.
            ratios.append(np.median(near[is_usable] / far[is_usable]))
    return float(max(ratios))


def _name_percentiles(
    name: str, values: np.ndarray, percentiles: tuple[float, ...]
) -> dict[str, float]:
    """Return {f"{name}_p{percentile}": value}. An empty region takes the brain's median, zero."""
    results = _get_percentiles(values, *percentiles) if values.size else np.zeros(len(percentiles))
    return {f"{name}_p{p:g}": value for p, value in zip(percentiles, results, strict=True)}


def _get_percentiles(values: np.ndarray, *percentiles: float) -> np.ndarray:
    # One vectorized sort is several times faster than `np.percentile`.
    return np.sort(values)[(np.array(percentiles) / 100 * len(values)).astype(int)]


def _get_two_largest(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the second largest and the largest of (3, n) `values` along the first axis."""
    largest = values.max(axis=0)
    return values.sum(axis=0) - largest - values.min(axis=0), largest
