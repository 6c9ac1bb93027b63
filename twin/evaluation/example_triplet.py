"""The example triplet of the replay page. It is selected last, so each triplet stores a slice."""

import base64
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from twin.core.boxes import SINGLE_VOXEL_BOX, bounding_box, crop_with_padding
from twin.core.volume_distribution import SUPPORT_THRESHOLD
from twin.evaluation.jobs.selection import PatientRow
from twin.evaluation.rows import ForecastRow, GatedForecastRow, PackedSlice
from twin.report.pages.replay import ExampleTriplet

EXAMPLE_METHODS = ("persistence", "direct", "oasa", "oasa-calibrated")


def pack_support_slice(proxies: Mapping[str, np.ndarray], target: np.ndarray) -> PackedSlice:
    """Pack the supports on the axial slice where the support of `target` is largest.

    All maps have shape (x, y, z). Bit 0 is the target, and the next bits are `EXAMPLE_METHODS`.
    """
    slice_index = (target >= SUPPORT_THRESHOLD).sum(axis=(0, 1)).argmax()
    layers = [target, *(proxies[name] for name in EXAMPLE_METHODS)]
    supports = [layer[..., slice_index] >= SUPPORT_THRESHOLD for layer in layers]
    bits = np.packbits(supports, axis=0, bitorder="little")[0]
    bits = crop_with_padding(
        bits[..., None], bounding_box(bits[..., None], margin=8) or SINGLE_VOXEL_BOX
    )
    return PackedSlice(bits.shape[:2], base64.b64encode(zlib.compress(bits.tobytes())).decode())


def select_median_example(rows: Sequence[PatientRow[ForecastRow]]) -> ExampleTriplet | None:
    """Return the triplet with OASA's median Dice at 0.2, or None if all supports are empty."""
    candidates = [
        (r.person, r.patient, r.row)
        for r in rows
        if isinstance(r.row, GatedForecastRow) and not r.row.both_empty_02
    ]
    if not candidates:
        return None
    candidates.sort(key=lambda c: (c[2].dice_02, c[0], c[1], c[2].day, c[2].seed))
    _, patient, row = candidates[len(candidates) // 2]
    return ExampleTriplet(patient, row.day, row.target_day, _unpack_slice(row.slice))


def _unpack_slice(packed_slice: PackedSlice) -> dict[str, np.ndarray]:
    packed = np.frombuffer(zlib.decompress(base64.b64decode(packed_slice.bits)), np.uint8)
    layers = np.unpackbits(packed.reshape(1, *packed_slice.shape), axis=0, bitorder="little")
    return dict(zip(("target", *EXAMPLE_METHODS), layers.astype(bool), strict=False))
