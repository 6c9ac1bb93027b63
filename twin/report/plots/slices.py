"""Axial slices with overlays, in radiological orientation: the patient's left is on the right."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch

from twin.core.boxes import bounding_box
from twin.core.labels import Tissue
from twin.core.scan import Observation

# The Okabe-Ito palette, which is distinguishable under all common forms of colour blindness.
TISSUE_COLOURS = {
    Tissue.NON_ENHANCING: "#CC79A7",
    Tissue.FLAIR: "#009E73",
    Tissue.ENHANCING: "#F0E442",
    Tissue.CAVITY: "#56B4E9",
}
TISSUE_TITLES = {
    Tissue.NON_ENHANCING: "non-enhancing core",
    Tissue.FLAIR: "FLAIR abnormality",
    Tissue.ENHANCING: "enhancing",
    Tissue.CAVITY: "cavity",
}
SEQUENCE_TITLES = {"t1c": "T1c", "flair": "FLAIR", "t2w": "T2w", "t1n": "T1n"}
PANEL_INCHES = (2.5, 2.9)
MIN_DISPLAYED_PROXY = 0.05


class AxialSlice:
    """The axial slice with the most disease, cropped to the brain."""

    def __init__(self, observation: Observation, forecast_proxy: np.ndarray) -> None:
        self._observation = observation
        burden = (np.square(forecast_proxy) + np.square(observation.proxy)).sum(axis=(0, 1))
        burden += 0.3 * observation.cavity.sum(axis=(0, 1))
        self._slice_index = int(burden.argmax()) if burden.any() else forecast_proxy.shape[2] // 2
        images = observation.scan.images.values()
        box = bounding_box(*images, forecast_proxy, margin=4) if images else None
        self._box = box[:2] if box else (slice(None), slice(None))

    def extract_pixels(self, volume: np.ndarray) -> np.ndarray:
        """Return the slice of a RAS `volume`, anterior up and the patient's right on the left."""
        return volume[(*self._box, self._slice_index)][::-1, ::-1].T

    def draw_anatomy(self, panel: Axes) -> None:
        """Draw the side markers and the first available sequence of `SEQUENCE_TITLES`."""
        for side, x in (("R", 0.03), ("L", 0.93)):
            panel.text(x, 0.5, side, color="white", transform=panel.transAxes)
        images = self._observation.scan.images
        if name := next((name for name in SEQUENCE_TITLES if name in images), None):
            sample = images[name][::2, ::2, ::2]
            low, high = np.percentile(sample[sample != 0], (0.5, 99.8))
            pixels = np.ma.masked_equal(self.extract_pixels(images[name]), 0)
            panel.imshow(pixels, cmap="gray", vmin=low, vmax=high)

    def draw_labels(self, panel: Axes) -> None:
        pixels = np.ma.masked_equal(self.extract_pixels(self._observation.segmentation.labels), 0)
        colours = ListedColormap(list(TISSUE_COLOURS.values()))
        panel.imshow(pixels, cmap=colours, vmin=0.5, vmax=4.5, alpha=0.6, interpolation="nearest")

    def draw_proxy(self, panel: Axes, proxy: np.ndarray) -> AxesImage:
        pixels = np.ma.masked_less(self.extract_pixels(proxy), MIN_DISPLAYED_PROXY)
        return panel.imshow(pixels, cmap="plasma", vmin=0, vmax=1, alpha=0.8)


def create_dark_figure(row_count: int, column_count: int) -> tuple[Figure, np.ndarray]:
    size = (PANEL_INCHES[0] * column_count, PANEL_INCHES[1] * row_count + 1.4)
    figure = Figure(size, dpi=110, facecolor="black", layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False)
    for panel in panels.flat:
        panel.set_axis_off()
        panel.set_anchor("N")
    return figure, panels


def set_title(panel: Axes, title: str) -> None:
    panel.set_title(title, color="white", fontsize=10)


def add_colour_bar(figure: Figure, image: AxesImage, panels: list[Axes]) -> None:
    bar = figure.colorbar(image, ax=panels, location="bottom", shrink=0.7, aspect=20 * len(panels))
    bar.set_ticks(np.linspace(*image.get_clim(), 3).tolist())
    bar.ax.tick_params(colors="white", labelsize=8)


def add_heading_and_legend(figure: Figure, heading: str) -> None:
    figure.suptitle(heading, color="white", fontsize=9, wrap=True, parse_math=False)
    patches = [
        Patch(color=TISSUE_COLOURS[tissue], label=TISSUE_TITLES[tissue]) for tissue in Tissue
    ]
    figure.legend(
        handles=patches, loc="outside lower center", ncols=4, frameon=False, labelcolor="white"
    )
