"""Validate a supplied mask as a label map, and translate its values to `Tissue` values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from twin.core.errors import InputError
from twin.core.grid import Grid, Volume
from twin.core.labels import Segmentation
from twin.core.resample import crop_to_nonzero, resample_volume
from twin.observers.formats.label_schemes import (
    LabelScheme,
    find_compatible_schemes,
    format_scheme_remedy,
)
from twin.observers.preprocessing.sanitization import canonicalize_volume, fill_non_finite

_ROUNDING_TOLERANCE = 0.05
_MAX_LABEL_COUNT = 16
# Interpolation blurs only label edges, so at least this fraction of the voxels stays integer.
_MIN_INTEGER_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class LabelMap:
    """A mask in its supplied label values.

    Attributes:
        grid: The grid as supplied.
        cropped: The canonical volume, cropped to its labelled voxels. None if the mask is empty.
        values: The sorted non-zero label values.
        segment_names: The name of each label value, if the file is a 3D Slicer segmentation.
        is_correction: Whether the file is in an export, whose scheme the user did not state.
        exported_values: The label values of that export, if the file has `segment_names`.
    """

    path: Path
    grid: Grid
    cropped: Volume | None
    values: tuple[int, ...]
    segment_names: Mapping[int, str] = field(default_factory=dict)
    is_correction: bool = False
    exported_values: tuple[int, ...] = ()

    @classmethod
    def from_volume(cls, volume: Volume, path: Path) -> LabelMap:
        """Validate `volume`. Raise `InputError`, naming `path`, unless it has discrete labels."""
        cropped = crop_to_nonzero(Volume(fill_non_finite(volume.data, path), volume.grid))
        if cropped is not None and cropped.data.dtype.kind == "f":
            cropped = crop_to_nonzero(Volume(_round_labels(cropped.data, path), cropped.grid))
        if cropped is None:
            return cls(path, volume.grid, None, ())
        cropped = canonicalize_volume(cropped)
        values = np.unique(cropped.data[cropped.data != 0])
        if len(values) > _MAX_LABEL_COUNT:
            raise _make_not_a_mask_error(path, f"it has {len(values):,} different values")
        return cls(path, volume.grid, cropped, tuple(map(int, values)))

    def describe_values(self) -> str:
        values = ", ".join(map(str, self.values))
        return f"{self.path} holds the labels {values}" if values else f"{self.path} is empty"

    def to_segmentation(self, scheme: LabelScheme) -> Segmentation:
        """Apply `scheme` on the supplied grid. Raise `InputError` if it lacks a label value."""
        if unknown_values := [value for value in self.values if value not in scheme.tissues]:
            raise InputError(
                f"{self.describe_values()}, but the scheme {scheme.name} has no "
                f"{' or '.join(map(str, unknown_values))}. "
                f"{format_scheme_remedy(find_compatible_schemes(self.values))}"
            )
        if self.cropped is None:
            labels = np.zeros(self.grid.shape, np.uint8)
        else:
            tissue_labels = np.zeros(self.cropped.data.shape, dtype=np.uint8)
            for value in self.values:
                tissue_labels[self.cropped.data == value] = scheme.tissues[value] or 0
            labels = resample_volume(
                Volume(tissue_labels, self.cropped.grid), self.grid, labels=True
            )
        return Segmentation.measure(
            labels, self.grid, scheme.known, undivided_core=scheme.undivided_core
        )


def _round_labels(data: np.ndarray, path: Path) -> np.ndarray:
    rounded = np.rint(data)
    non_integer_count = np.count_nonzero(np.abs(data - rounded) > _ROUNDING_TOLERANCE)
    if not non_integer_count:
        return rounded
    if non_integer_count > (1 - _MIN_INTEGER_FRACTION) * np.count_nonzero(data):
        raise _make_not_a_mask_error(path, "its values are continuous")
    raise InputError(
        f"{path} has {non_integer_count:,} voxels with non-integer labels, so it was interpolated. "
        "Resample the original mask with nearest-neighbour interpolation."
    )


def _make_not_a_mask_error(path: Path, evidence: str) -> InputError:
    return InputError(
        f"{path} is an image, not a mask: {evidence}. Give a map of integer labels, "
        "or remove it to have the scan segmented."
    )
