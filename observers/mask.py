"""The observer that returns the supplied tumour mask."""

from dataclasses import replace

from twin.core.errors import InputError
from twin.core.grid import Volume
from twin.core.resample import resample_volume
from twin.core.scan import Memory, Observation, Scan


class MaskObserver:
    """Resamples the supplied mask to the twin's grid, and keeps its native-grid volumes."""

    def observe(self, scan: Scan, memory: Memory) -> Observation:
        """Return the mask of `scan` as an observation. Raise `InputError` if it has no mask."""
        if scan.mask is None:
            raise InputError(
                "This visit has no tumour mask for the mask observer to read. Add mask.nii.gz to "
                "its directory, or segment the images with --observer pgsmt."
            )
        labels = resample_volume(Volume(scan.mask.labels, scan.mask.grid), scan.grid, labels=True)
        return Observation(scan, replace(scan.mask, labels=labels, grid=scan.grid), memory)
