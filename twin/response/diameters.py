"""Measure a lesion's longest in-plane diameter and the longest one perpendicular to it.

A diameter lies entirely in the lesion. A rim around a cavity or necrosis therefore measures as
thin, whatever its width. Lengths are in voxels.
"""

from dataclasses import dataclass

import numpy as np

from twin.core.thresholds import MIN_MEASURABLE_DIAMETER_MM

DIRECTION_COUNT = 36
# Lesions up to this radius are sampled every half voxel, and larger ones every voxel.
FINE_SAMPLING_MAX_RADIUS = 32

_ANGLES = np.arange(DIRECTION_COUNT) * np.pi / DIRECTION_COUNT
_PARALLEL_UNIT_VECTORS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_NORMAL_UNIT_VECTORS = _PARALLEL_UNIT_VECTORS[:, ::-1] * (-1, 1)


@dataclass(frozen=True, eq=False)
class Chord:
    length: float
    ends: np.ndarray  # The (x, y) indices of both ends, shape (2, 2).


@dataclass(frozen=True)
class DiameterPair:
    slice_index: int
    longest: Chord
    perpendicular: Chord

    @property
    def product(self) -> float:
        return self.longest.length * self.perpendicular.length


def find_largest_diameter_pair(lesion: np.ndarray) -> tuple[DiameterPair, int]:
    """Return the axial diameters with the largest product, and the lesion's height on the longer.

    The height is the longest through-plane run across the central half of that diameter. Slices
    where it reaches 10 take precedence, because a slice tangent to a thin rim shows a solid disc.

    Args:
        lesion: A non-empty boolean mask with shape (x, y, z).
    """
    sampler = _ChordSampler(lesion)
    lengths = sampler.compute_longest_chord_lengths()
    perpendicular_lengths = np.roll(lengths, DIRECTION_COUNT // 2, axis=0)
    directions = np.lexsort((perpendicular_lengths, lengths), axis=0)[-1]
    # The product of two chords that need not intersect is an upper bound, which prunes most slices.
    upper_bounds = np.take_along_axis(lengths * perpendicular_lengths, directions[None], axis=0)[0]
    can_be_tall = lesion.shape[2] >= MIN_MEASURABLE_DIAMETER_MM
    best_key, best = (False, -1.0), None
    for z in np.lexsort((-lesion.sum(axis=(0, 1)), -upper_bounds)).tolist():
        if (can_be_tall, upper_bounds[z]) <= best_key:
            break
        pair = sampler.measure_slice(z, directions[z])
        height = _measure_height(lesion, pair)
        if (key := (height >= MIN_MEASURABLE_DIAMETER_MM, pair.product)) > best_key:
            best_key, best = key, (pair, height)
    assert best is not None
    return best


def _measure_height(lesion: np.ndarray, pair: DiameterPair) -> int:
    start, stop = pair.longest.ends
    points = start + np.linspace(0.25, 0.75, int(pair.longest.length) + 2)[:, None] * (stop - start)
    x, y = np.rint(points).astype(int).clip(0, np.array(lesion.shape[:2]) - 1).T
    columns, z = lesion[x, y], pair.slice_index
    above, below = (
        part.cumprod(axis=1).sum(axis=1) for part in (columns[:, z:], columns[:, z::-1])
    )
    return max(int((above + below).max()) - 1, 1)


class _ChordSampler:
    """Samples a lesion along parallel lines, one voxel apart, in each direction."""

    def __init__(self, lesion: np.ndarray) -> None:
        self.centre = np.array(lesion.shape[:2]) // 2
        projection = np.argwhere(lesion.any(axis=2)) - self.centre
        radius = int(np.linalg.norm(projection, axis=1).max()) + 2
        self.step = 0.5 if radius <= FINE_SAMPLING_MAX_RADIUS else 1.0
        self.line_offsets = np.arange(-radius, radius + 1)
        self.samples = np.arange(-radius - 0.5 + self.step / 2, radius + 0.5, self.step)
        # One row per pixel, so that a single lookup reads that pixel in every slice.
        self.shape = (lesion.shape[0] + 2, lesion.shape[1] + 2)
        self.rows = np.pad(lesion, ((1, 1), (1, 1), (0, 0))).reshape(-1, lesion.shape[2])

    def compute_longest_chord_lengths(self) -> np.ndarray:
        """Return the longest chord lengths, shape (direction, slice), vectorised over lines."""
        shape = (len(self.line_offsets), DIRECTION_COUNT, self.rows.shape[1])
        run_lengths, max_lengths = np.zeros(
            (2, *shape), dtype=np.min_scalar_type(len(self.samples))
        )
        for row_indices in self._compute_row_indices(
            self.samples[:, None, None], self.line_offsets[:, None], slice(None)
        ):
            run_lengths += 1
            run_lengths *= self.rows.take(row_indices, axis=0).view(np.uint8)
            np.maximum(max_lengths, run_lengths, out=max_lengths)
        return max_lengths.max(axis=0) * self.step

    def measure_slice(self, z: int, direction: int) -> DiameterPair:
        """Return the longest chord in `direction` on slice `z`, and its longest perpendicular."""
        plane = self.rows[:, z]
        line_indices, starts, stops = self._find_runs(
            plane[self._compute_row_indices(self.samples, self.line_offsets[:, None], direction)]
        )
        run_index = _find_longest_index(stops - starts)
        line, start, stop = (
            self.line_offsets[line_indices[run_index]],
            starts[run_index],
            stops[run_index],
        )
        longest = self._make_chord(direction, (start, line), (stop, line))

        intersections = self.samples[(start < self.samples) & (self.samples < stop)]
        offsets = (
            np.arange(-len(self.line_offsets), len(self.line_offsets), self.step)
            + self.samples[0] % 1
        )
        offsets = offsets[np.abs(line + offsets) <= self.line_offsets[-1]]
        inside = plane[self._compute_row_indices(intersections[:, None], line + offsets, direction)]
        line_indices, starts, stops = self._find_runs(inside, first_position=offsets[0])
        # A run that only touches the longest diameter counts: a rim may be thinner than a sample.
        lengths = np.where((starts <= 0) & (stops >= 0), stops - starts, 0)
        if not lengths.any():
            return DiameterPair(
                z,
                longest,
                self._make_chord(direction, (intersections[0], line), (intersections[0], line)),
            )
        run_index = _find_longest_index(lengths)
        intersection = intersections[line_indices[run_index]]
        perpendicular = self._make_chord(
            direction,
            (intersection, line + starts[run_index]),
            (intersection, line + stops[run_index]),
        )
        return DiameterPair(z, *sorted((longest, perpendicular), key=lambda chord: -chord.length))

    def _compute_row_indices(
        self, along: np.ndarray, across: np.ndarray, direction: int | slice
    ) -> np.ndarray:
        """Return the index in `rows` nearest to each point, clipped to the empty border."""
        x, y = (
            (
                along * _PARALLEL_UNIT_VECTORS[direction, axis]
                + (across * _NORMAL_UNIT_VECTORS[direction, axis] + centre + 1.5)
            )
            .astype(np.int32)
            .clip(0, self.shape[axis] - 1)
            for axis, centre in enumerate(self.centre)
        )
        return x * self.shape[1] + y

    def _find_runs(
        self, inside: np.ndarray, first_position: float | None = None
    ) -> tuple[np.ndarray, ...]:
        """Return each chord's line index, start and stop. Sample 0 is at `first_position`."""
        line_indices, edges = np.nonzero(np.diff(inside, axis=1, prepend=False, append=False))
        positions = (self.samples[0] if first_position is None else first_position) + (
            edges - 0.5
        ) * self.step
        return line_indices[::2], positions[::2], positions[1::2]

    def _make_chord(self, direction: int, *ends: tuple[float, float]) -> Chord:
        rotated_ends = np.array(ends)
        axes = np.array([_PARALLEL_UNIT_VECTORS[direction], _NORMAL_UNIT_VECTORS[direction]])
        return Chord(
            float(np.abs(rotated_ends[1] - rotated_ends[0]).sum()),
            self.centre + rotated_ends @ axes,
        )


def _find_longest_index(lengths: np.ndarray) -> int:
    """Return the index of the maximum. The middle of a tie is where a radiologist would measure."""
    tied_indices = np.flatnonzero(lengths == lengths.max())
    return int(tied_indices[len(tied_indices) // 2])
