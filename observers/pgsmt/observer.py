"""The observer plug-in that segments each visit with PGSMT."""

from pathlib import Path

import numpy as np

from twin.core.errors import InputError
from twin.core.labels import ALL_TISSUES, Segmentation, Tissue
from twin.core.scan import Memory, Observation, Scan
from twin.networks.checkpoint import Checkpoint

# No adult brain is this large; a head with its scalp is.
MAX_BRAIN_ML = 2400


class PgsmtObserver:
    """Segments MRI, with a memory of the earlier visits.

    Args:
        checkpoint: A file that `twin train observer` wrote. The default is the shipped weights.

    Raises:
        InputError: If the file is missing, or is not a PGSMT checkpoint with a model card.
    """

    def __init__(self, checkpoint: str | Path | None = None) -> None:
        self._checkpoint = Checkpoint.from_path_or_default("pgsmt", checkpoint)
        if self._checkpoint.card is None:
            raise InputError(f"{checkpoint} has no model card. Use one that `twin train` wrote.")
        self.info = self._checkpoint.info
        self._untrained_tissues = set() if self._checkpoint.card.knows_cavities else {Tissue.CAVITY}

    def observe(self, scan: Scan, memory: Memory) -> Observation:
        """Label `scan`. A class that its sequences cannot show is unknown.

        Raises:
            InputError: If the scan has T1 alone, or is not skull-stripped.
        """
        from twin.observers.pgsmt.inference import segment_scan

        known = _get_observable_tissues(scan) - self._untrained_tissues
        _check_skull_stripped(scan)
        labels, memory = segment_scan(self._checkpoint, scan, memory)
        if undivided_core := Tissue.ENHANCING not in known:
            labels[labels == Tissue.ENHANCING.value] = Tissue.NON_ENHANCING
        for tissue in {Tissue.FLAIR, Tissue.CAVITY} - known:
            labels[labels == tissue.value] = 0
        segmentation = Segmentation.measure(labels, scan.grid, known, undivided_core=undivided_core)
        return Observation(scan, segmentation, memory)

    def remember(self, scan: Scan, segmentation: Segmentation, memory: Memory) -> Memory:
        """Return the memory for the next visit, after a visit whose labels were supplied."""
        from twin.observers.pgsmt.inference import update_memory

        return update_memory(self._checkpoint, scan, segmentation, memory)


def _get_observable_tissues(scan: Scan) -> frozenset[Tissue]:
    """Dividing the core requires T1c, and the FLAIR abnormality requires FLAIR or T2w."""
    known = ALL_TISSUES
    if "t1c" not in scan.images:
        known -= {Tissue.ENHANCING, Tissue.NON_ENHANCING}
    if not {"flair", "t2w"} & scan.images.keys():
        known -= {Tissue.FLAIR}
    if known == {Tissue.CAVITY}:
        raise InputError(
            "PGSMT needs at least one of T1c, FLAIR and T2w to segment a tumour; got only "
            f"{', '.join(scan.images)}. Add one to the session, or supply a mask."
        )
    return known


def _check_skull_stripped(scan: Scan) -> None:
    for sequence, image in scan.images.items():
        filled_ml = np.count_nonzero(image) * scan.grid.voxel_ml
        if filled_ml > MAX_BRAIN_ML:
            raise InputError(
                f"The {sequence} image fills {filled_ml:,.0f} mL, so it is not a brain alone, and "
                "PGSMT would label the scalp. Strip the skull first, or supply a mask."
            )
