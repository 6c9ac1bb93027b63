"""The in-memory form of a session, which every ingest stage up to registration takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from twin.core.grid import Grid, Volume
from twin.core.labels import Segmentation
from twin.core.quality import QualityFinding
from twin.observers.formats.label_map import LabelMap
from twin.observers.session.filenames import MASK_ROLE


@dataclass(frozen=True, eq=False)
class Session:
    """One visit's volumes, each on its own grid. A stage returns a copy with its fields set.

    Set by `load_session`:
        directory: Names the session in error messages.
        paths: The input path of each sequence and of "mask", for error messages.
        images: Volumes by sequence, in RAS axis order and cropped to their non-zero voxels.
            Preprocessing replaces them with images that are zero outside the brain.
        source_grid: The mask's grid, else the first image's, as supplied. Exports use it.
        digests: Digests of the supplied voxels, by sequence. Validation adds "mask".
        anchor: The sequence that the others are registered to. None without images.
        label_map: The supplied mask in its own label values.
        scheme: The name of the mask's label scheme. Validation resolves it.
        brain_mask: The supplied brain mask, if an image has a skull.
        brain_mask_digest: The digest of that brain mask.
        series_digests: The digest of each sequence's DICOM series.
        is_contrast_inferred: Whether only the acquisition order separated T1c from T1n.
        supplied_grids: Each sequence's grid as supplied, before reorientation and cropping.
        overridden_checks: The quality checks whose failure the user accepts.

    Set by `validate_session`:
        mask: The supplied mask in `Tissue` values, on its own grid.

    Set by `preprocess_session`:
        is_preprocessed: True from the start for a stored visit.
        preprocessing: A short description of each step that was applied.
        doubtful: Whether the sequences may be misregistered to one another.
        realigned: The sequences that were moved onto `anchor`.

    Set from `check_session`:
        quality: The findings of the quality checks.

    Set for a stored visit only:
        prior_transform: The 4 x 4 transform in RAS mm that its own twin has applied already.
    """

    directory: Path
    paths: Mapping[str, Path]
    images: Mapping[str, Volume]
    source_grid: Grid
    digests: Mapping[str, str]
    anchor: str | None = None
    label_map: LabelMap | None = None
    scheme: str | None = None
    brain_mask: Volume | None = None
    brain_mask_digest: str | None = None
    series_digests: Mapping[str, str] = field(default_factory=dict)
    is_contrast_inferred: bool = False
    supplied_grids: Mapping[str, Grid] = field(default_factory=dict)
    overridden_checks: tuple[str, ...] = ()

    mask: Segmentation | None = None

    is_preprocessed: bool = False
    preprocessing: tuple[str, ...] = ()
    doubtful: bool = False
    realigned: tuple[str, ...] = ()

    quality: tuple[QualityFinding, ...] = ()

    prior_transform: np.ndarray | None = None

    @property
    def sequence_digests(self) -> dict[str, str]:
        """`digests` without the mask's."""
        return {role: digest for role, digest in self.digests.items() if role != MASK_ROLE}

    @property
    def scan_digests(self) -> tuple[str, ...]:
        """Short digests of the images and of a non-empty mask.

        Two sessions that share one are the same scan. An empty mask without images has none,
        because different visits can have that same content.
        """
        has_labels = self.mask is not None and self.mask.labels.any()
        return tuple(
            digest[:16] for role, digest in self.digests.items() if role != MASK_ROLE or has_labels
        )
