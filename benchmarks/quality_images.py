"""Real cases, their sound variants and their simulated corruptions, for the content checks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from twin.core.boxes import bounding_box
from twin.core.grid import Grid, Volume
from twin.core.labels import Tissue
from twin.core.scan import SEQUENCES
from twin.core.tables import read_table
from twin.observers.formats.label_schemes import LABEL_SCHEMES
from twin.observers.session.discovery import find_session


@dataclass(frozen=True, eq=False)
class Case:
    """Float32 images by sequence that are zero outside the brain, and `Tissue` labels."""

    images: Mapping[str, np.ndarray]
    labels: np.ndarray
    grid: Grid

    @property
    def brain(self) -> np.ndarray:
        return self.images["t1n"] != 0

    def get_volume(self, data: np.ndarray) -> Volume:
        return Volume(data, self.grid)

    def blur_image(self, data: np.ndarray, sigma_mm: float) -> np.ndarray:
        return ndimage.gaussian_filter(data, sigma_mm / self.grid.spacing_mm)

    def sample_noise(self, rng: np.random.Generator, sigma_mm: float = 0) -> np.ndarray:
        """Return Gaussian noise of unit variance, with a correlation length of `sigma_mm`."""
        noise = rng.standard_normal(self.grid.shape, np.float32)
        noise = self.blur_image(noise, sigma_mm) if sigma_mm else noise
        return noise / noise.std()

    def normalize_image(self, sequence: str) -> np.ndarray:
        """Return the image in units of its median."""
        image = self.images[sequence]
        return image / np.median(image[image != 0][::20])


def list_cases(data_directory: Path, split: str) -> list[tuple[Path, str]]:
    """Return the directory and the label scheme of each case of `split` in brats_split.csv."""
    rows = read_table(data_directory / "brats_split.csv")
    return [
        (data_directory / "brats" / row["case"], row["labels"])
        for row in rows
        if row["split"] == split
    ]


def load_subsampled_case(directory: Path, scheme: str, cache_directory: Path) -> Case:
    """Return a 1 mm case at 2 x 2 x 1 mm, which is all that the features and thick slices need."""
    path = cache_directory / f"{directory.name}.npz"
    if not path.exists():
        paths = find_session(directory).paths_by_role
        arrays = {role: np.asarray(nibabel.load(paths[role]).dataobj)[::2, ::2] for role in paths}
        box = bounding_box(arrays["t1c"], margin=2)
        np.savez(path, **{role: array[box] for role, array in arrays.items()})
    with np.load(path) as cached:
        images = {sequence: cached[sequence].astype(np.float32) for sequence in SEQUENCES}
        tissues = np.array([LABEL_SCHEMES[scheme].get(value, 0) for value in range(5)], np.uint8)
        labels = tissues[cached["mask"].astype(int)]
    return Case(images, labels, Grid(labels.shape, np.diag([2.0, 2, 1, 1])))


def remove_lesion(case: Case) -> Case:
    """Simulated: replace the lesion with the other hemisphere, which leaves no enhancing tumour."""
    lesion = ndimage.maximum_filter(case.labels != 0, 3)
    midline = np.nonzero(case.brain.any(axis=(1, 2)))[0].mean()
    width = len(lesion)
    mirrored = np.clip(round(2 * midline) - np.arange(width), 0, width - 1)
    is_available = case.brain[mirrored] & ~lesion[mirrored]
    images = {}
    for sequence, image in case.images.items():
        tissue = np.where(is_available, image[mirrored], np.median(image[case.brain][::20]))
        images[sequence] = np.where(lesion & case.brain, tissue, image)
    return replace(case, images=images, labels=np.zeros_like(case.labels))


def resect_core(case: Case, rng: np.random.Generator) -> Case:
    """Simulated: replace the core with fluid, or with blood that is bright on T1 and FLAIR."""
    core = np.isin(case.labels, (Tissue.ENHANCING.value, Tissue.NON_ENHANCING.value))
    weight = np.minimum(1.5 * case.blur_image(core.astype(np.float32), 1.2), 1) * case.brain
    blood = rng.uniform(-1, 1.3) * np.clip(0.8 + 0.5 * case.sample_noise(rng, 3), 0, 1.3)
    images = {}
    for sequence, image in case.images.items():
        low, median, high = np.percentile(image[case.brain][::20], (2, 50, 98))
        fluid = high if sequence == "t2w" else low + np.maximum(blood, 0) * median * 1.2
        images[sequence] = (image + weight * (fluid - image)).astype(np.float32)
    return replace(case, images=images, labels=np.where(core, Tissue.CAVITY.value, case.labels))


def simulate_thick_slices(image: Volume, thickness_mm: float, axis: int = 2) -> Volume:
    """Average `image` along `axis`, and keep one slice per `thickness_mm`."""
    step = max(round(thickness_mm / image.grid.spacing_mm[axis]), 1)
    selection = tuple(slice(None, None, step if index == axis else 1) for index in range(3))
    data = (ndimage.uniform_filter1d(image.data, step, axis) * (image.data != 0))[selection]
    affine = image.grid.affine * [step if index == axis else 1 for index in range(4)]
    return Volume(data, Grid(data.shape, affine))


def simulate_protocol(image: Volume, rng: np.random.Generator) -> Volume:
    """Return a sound variant: another outline, bias field, resolution, noise level or window."""
    data, brain = image.data, image.data != 0
    spacing_mm = image.grid.spacing_mm
    low, high = np.percentile(data[brain][::20], (10, 90))
    if rng.random() < 0.3:
        data = ndimage.gaussian_filter(data, rng.uniform(0.5, 1.2) / spacing_mm)
    if rng.random() < 0.3:
        brain = ndimage.minimum_filter(brain, np.rint(2 / spacing_mm).astype(int) * 2 + 1)
    axes = np.meshgrid(
        *(np.linspace(-1, 1, n, dtype="f4") for n in data.shape), sparse=True, indexing="ij"
    )
    gain = sum(float(rng.normal(0, 0.05)) * axis**power for axis in axes for power in (1, 2))
    volume = Volume(data * (1 + gain) * brain, image.grid)
    if rng.random() < 0.35:
        volume = simulate_thick_slices(volume, rng.uniform(3, 7), rng.choice((0, 1, 2, 2, 2, 2)))
    data = volume.data.copy()
    if rng.random() < 0.15:  # A slab.
        start = rng.integers(data.shape[2] // 2)
        data[..., :start] = data[..., start + data.shape[2] // 2 :] = 0
    brain = data != 0
    values = data[brain]
    if rng.random() < 0.5:
        values += rng.uniform(0, 0.13) * (high - low) * rng.standard_normal(len(values), "f4")
    if rng.random() < 0.25:
        values = np.minimum(values, np.percentile(values[::20], rng.uniform(98, 99.9)))
    if rng.random() < 0.15:
        values = np.maximum(values - np.percentile(values[::20], rng.uniform(0.5, 3)), 0)
    data[brain] = values
    return Volume(data, volume.grid)


def simulate_subtraction(case: Case, rng: np.random.Generator) -> np.ndarray:
    """Return T1c minus T1n: signed, absolute, or clipped as a scanner stores it."""
    difference = case.normalize_image("t1c") - case.normalize_image("t1n")
    variants = (difference, np.abs(difference), np.maximum(difference, 0))
    return (variants[rng.integers(3)] + 0.01) * case.brain


def simulate_fat_image(case: Case, rng: np.random.Generator) -> np.ndarray:
    """Return a Dixon fat image: the brain has no fat, so noise and up to 6% of the water remain."""
    water = rng.uniform(0.01, 0.06) * case.normalize_image("t1n")
    real, imaginary = (0.02 * case.sample_noise(rng) for _ in range(2))
    return np.hypot(water + real, imaginary) * case.brain


def simulate_diffusion(case: Case, rng: np.random.Generator) -> np.ndarray:
    """Return a trace image at b = 1000 s/mm², with echo-planar resolution and noise."""
    t2w = case.normalize_image("t2w")
    diffusivity = 0.75 + 2.25 * np.clip(
        (t2w - 1.25) / (np.percentile(t2w[case.brain], 99) - 1.25), 0, 1
    )
    signal = case.blur_image(t2w * np.exp(-diffusivity), rng.uniform(1, 1.8))
    return np.abs(signal + rng.uniform(0.01, 0.03) * case.sample_noise(rng, 0.8)) * case.brain


def simulate_smooth_noise(case: Case, rng: np.random.Generator) -> np.ndarray:
    noise = case.sample_noise(rng, np.exp(rng.uniform(np.log(0.8), np.log(10))))
    return np.exp(rng.uniform(0.02, 0.4) * noise) * case.brain


def simulate_constant_image(case: Case, rng: np.random.Generator) -> np.ndarray:
    """Return an interpolated brain mask, which has many values and no anatomy."""
    mask = case.blur_image(case.brain.astype(np.float32), rng.uniform(0.7, 3))
    return (mask + rng.uniform(0, 0.01) * case.sample_noise(rng)) * case.brain


# Images that are none of the four sequences, by the class that the classifier gives them.
OTHER_IMAGES: dict[str, Callable[[Case, np.random.Generator], np.ndarray]] = {
    "subtraction": simulate_subtraction,
    "diffusion": simulate_diffusion,
    "noise": simulate_smooth_noise,
    "constant": simulate_constant_image,
}
