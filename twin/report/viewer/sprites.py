"""Encode a volume's axial slices as one vertical sprite, in radiological orientation."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor

from twin.core.boxes import crop_with_padding, get_box_shape
from twin.core.grid import Box
from twin.report.pages.rendering import encode_data_url

JPEG_BLOCK_PIXELS = 8
JPEG_QUALITY = 72
SLICE_STEP_MM = 2


@dataclass(frozen=True)
class SpriteLayout:
    """The in-plane crop and the axial slice indices that all of a twin's sprites share."""

    box: Box
    slices: tuple[int, ...]

    @classmethod
    def from_box(cls, box: Box, extra_slices: Sequence[int]) -> SpriteLayout:
        """Pad `box` to whole JPEG blocks, so that compression does not mix adjacent slices."""
        x, y = (
            slice(
                axis_slice.start,
                axis_slice.stop + (axis_slice.start - axis_slice.stop) % JPEG_BLOCK_PIXELS,
            )
            for axis_slice in box[:2]
        )
        return cls(
            (x, y), tuple(sorted({*range(box[2].start, box[2].stop, SLICE_STEP_MM), *extra_slices}))
        )

    @property
    def size(self) -> tuple[int, ...]:
        return get_box_shape(self.box)

    def extract_slices(self, volume: np.ndarray) -> np.ndarray:
        """Return shape (slice, row, column), anterior up and the patient's right on the left."""
        selected = volume.take(self.slices, axis=2)
        return crop_with_padding(selected, (*self.box, slice(0, len(self.slices))))[::-1, ::-1].T

    def voxel_to_pixel(self, x: float, y: float) -> tuple[float, float]:
        """Return the (column, row) position of a voxel's centre within its slice."""
        return round(self.box[0].stop - 0.5 - x, 1), round(self.box[1].stop - 0.5 - y, 1)


def encode_greyscale_sprite(slices: np.ndarray) -> str:
    """Return a JPEG data URL, windowed to percentiles of the nonzero voxels."""
    sample = slices[::2, ::2, ::2]
    brain = sample[sample != 0]
    low, high = np.percentile(brain, (0.2, 99.9)) if brain.size else (0, 1)
    grey = (slices.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low or 1))
    pixels = grey.clip(0, 255).astype(np.uint8) * (slices != 0)
    return _encode_image(_stack_slices(pixels), "jpeg", quality=JPEG_QUALITY, optimize=True)


def encode_palette_sprite(slices: np.ndarray, colours: Sequence[str]) -> str:
    """Return a PNG data URL in which class 0 is transparent and class 1 is `colours[0]`."""
    image = _stack_slices(slices.astype(np.uint8))
    image.putpalette(
        [channel for colour in ("black", *colours) for channel in ImageColor.getrgb(colour)]
    )
    return _encode_image(image, "png", transparency=0, compress_level=3)


def _stack_slices(slices: np.ndarray) -> Image.Image:
    return Image.fromarray(np.concatenate(list(slices)))


def _encode_image(image: Image.Image, image_format: str, **options: object) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return encode_data_url(buffer.getvalue(), image_format)
