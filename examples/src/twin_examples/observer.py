"""An example observer, which maps a scan to a segmentation."""

import numpy as np
from scipy import ndimage

from twin.core import InputError, Memory, ModelInfo, Observation, Scan, Segmentation, Tissue

# The threshold is a multiple of the median FLAIR intensity in the brain.
BRIGHTNESS_THRESHOLD = 1.5
MIN_LESION_ML = 0.5


class BrightFlair:
    """Labels FLAIR hyperintensity. A small component counts only if it overlaps the last lesion."""

    # Stored results are keyed by the fingerprint, so it includes every setting that affects them.
    info = ModelInfo(fingerprint=f"{BRIGHTNESS_THRESHOLD} {MIN_LESION_ML}")

    def observe(self, scan: Scan, memory: Memory) -> Observation:
        if "flair" not in scan.images:
            raise InputError("bright-flair needs a FLAIR image. Add one, or use another observer.")
        flair = scan.images["flair"]
        brain = flair != 0
        median_intensity = np.median(flair[brain])
        if flair.min() < -median_intensity / 10:
            raise InputError(
                "bright-flair requires raw intensities, but the FLAIR image appears z-scored "
                f"(min={flair.min():.3g}). Pass the original image, or use another observer."
            )

        components, _ = ndimage.label(flair > BRIGHTNESS_THRESHOLD * median_intensity)
        is_retained = np.bincount(components.ravel()) * scan.grid.voxel_ml >= MIN_LESION_ML
        if "lesion" in memory:
            is_retained[components[memory["lesion"]]] = True
        is_retained[0] = False
        lesion = is_retained[components]

        # FLAIR cannot show the other classes. Classes outside `known` are unknown, not 0 mL.
        labels = lesion * np.uint8(Tissue.FLAIR)
        segmentation = Segmentation.measure(labels, scan.grid, known=frozenset({Tissue.FLAIR}))
        return Observation(scan, segmentation, memory={"lesion": lesion})

    def remember(self, scan: Scan, segmentation: Segmentation, memory: Memory) -> Memory:
        """Optional: return the memory for a visit that a mask or another observer labelled."""
        return {"lesion": ~np.isin(segmentation.labels, (0, Tissue.CAVITY))}
