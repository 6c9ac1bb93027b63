"""N4 bias-field correction."""

import numpy as np

from twin.core.grid import Grid, Volume
from twin.core.resample import resample_volume
from twin.observers.preprocessing.sanitization import reduce_float_precision

# The ratio of the gain's 95th to its 5th percentile. 90% of the observer's training scans are below
# this value.
MIN_BIAS_STRENGTH = 1.4

_N4_VOXEL_MM = 8
# One fitting level keeps the field smooth. A finer field would also remove oedema contrast.
_N4_ITERATIONS = (50,)
# This is twice ITK's default, which leaves most of a strong field uncorrected.
_N4_FIELD_FWHM = 0.3


def correct_bias_field(brain: Volume) -> Volume | None:
    """Return the skull-stripped image `brain` divided by its bias field.

    Return None if the field is weaker than `MIN_BIAS_STRENGTH`, or if over 1% of the non-zero
    voxels are negative, which indicates normalized intensities.
    """
    if np.count_nonzero(brain.data < 0) > 0.01 * np.count_nonzero(brain.data):
        return None
    log_gain, strength = estimate_bias_field(brain)
    if strength < MIN_BIAS_STRENGTH:
        return None
    gain = np.exp(resample_volume(log_gain, brain.grid, labels=False))
    return Volume(reduce_float_precision(brain.data / gain), brain.grid)


def estimate_bias_field(brain: Volume) -> tuple[Volume, float]:
    """Return the log gain on a coarse grid, and the gain's 95th / 5th percentile in `brain`."""
    import SimpleITK as sitk  # Slow to import, and unused for preprocessed scans.

    strides = np.maximum(np.rint(_N4_VOXEL_MM / brain.grid.spacing_mm), 1).astype(int)
    # Padding extends the field beyond the outermost voxels.
    data = np.pad(brain.data[:: strides[0], :: strides[1], :: strides[2]].astype(np.float32), 1)
    to_fine = np.diag([*strides, 1.0])
    to_fine[:3, 3] = -strides
    grid = Grid(data.shape, brain.grid.affine @ to_fine)
    foreground = data > 0
    image = sitk.GetImageFromArray(np.where(foreground, data, np.float32(1)))
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetNumberOfWorkUnits(1)  # A fixed summation order makes the result deterministic.
    n4.SetMaximumNumberOfIterations(_N4_ITERATIONS)
    n4.SetBiasFieldFullWidthAtHalfMaximum(_N4_FIELD_FWHM)
    n4.Execute(image, sitk.GetImageFromArray(foreground.astype(np.uint8)))
    log_gain = sitk.GetArrayFromImage(n4.GetLogBiasFieldAsImage(image))
    low, median, high = np.percentile(log_gain[foreground], (5, 50, 95))
    return Volume(log_gain - np.float32(median), grid), float(np.exp(high - low))
