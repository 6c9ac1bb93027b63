"""Seeded corruptions of a real visit whose tumour is unchanged, each at several severities."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from quality_images import OTHER_IMAGES, Case, simulate_fat_image, simulate_thick_slices
from scipy import ndimage

from twin.core.grid import Grid, Volume
from twin.core.labels import Tissue
from twin.core.scan import SEQUENCES


@dataclass(frozen=True, eq=False)
class Visit:
    """The volumes to write, by role, and the label scheme to claim for "mask"."""

    volumes: dict[str, Volume]
    scheme: str = "brats2024"


type Corruption = Callable[[Case, np.random.Generator], Visit]


def repeat_scan(case: Case, rng: np.random.Generator) -> Case:
    """Return `case` with fresh noise of 1% of each image's mean."""
    images = {
        name: (image + 0.01 * image[image != 0].mean() * case.sample_noise(rng)) * (image != 0)
        for name, image in case.images.items()
    }
    return replace(case, images=images)


def build_visit(case: Case, **arrays: np.ndarray | None) -> Visit:
    """Return the images of `case`. Each of `arrays` replaces a role, and None omits it."""
    roles = {**case.images, **arrays}
    return Visit({role: case.get_volume(data) for role, data in roles.items() if data is not None})


def reassign_images(case: Case, rng: np.random.Generator, **sources: str | None) -> Visit:
    repeated = repeat_scan(case, rng).images
    return build_visit(
        case, **{name: repeated.get(source or "") for name, source in sources.items()}
    )


def replace_image(case: Case, rng: np.random.Generator, sequence: str, kind: str) -> Visit:
    simulate_image = (OTHER_IMAGES | {"fat": simulate_fat_image})[kind]
    return build_visit(case, **{sequence: simulate_image(case, rng)})


def give_thick_t1n_as_t1c(case: Case, rng: np.random.Generator) -> Visit:
    thick_t1n = simulate_thick_slices(case.get_volume(repeat_scan(case, rng).images["t1n"]), 5)
    return Visit(build_visit(case).volumes | {"t1c": thick_t1n})


def add_noise(
    case: Case, rng: np.random.Generator, sequences: tuple[str, ...], relative_sd: float
) -> Visit:
    """Add Rician noise of `relative_sd` times the standard deviation of the brain."""
    images = {}
    for name in sequences:
        image = case.images[name]
        real, imaginary = (
            relative_sd * image[image != 0].std() * case.sample_noise(rng) for _ in range(2)
        )
        images[name] = np.hypot(image + real, imaginary) * (image != 0)
    return build_visit(case, **images)


def replace_with_noise(case: Case, rng: np.random.Generator, *, in_brain: bool) -> Visit:
    support = case.brain if in_brain else 1
    return build_visit(
        case, **{name: support * rng.uniform(1, 1000, case.grid.shape) for name in SEQUENCES}
    )


def cut_tumour(
    case: Case, rng: np.random.Generator, sequences: tuple[str, ...], axis: int, fraction: float
) -> Visit:
    """Zero the images beyond a plane that removes `fraction` of the core and little brain."""
    core_indices = np.nonzero(np.isin(case.labels, (Tissue.ENHANCING, Tissue.NON_ENHANCING)))[axis]
    indices = np.indices(case.grid.shape, sparse=True)[axis]
    if core_indices.mean() > case.grid.shape[axis] / 2:
        is_imaged = indices < np.quantile(core_indices, 1 - fraction)
    else:
        is_imaged = indices > np.quantile(core_indices, fraction)
    return build_visit(case, **{name: case.images[name] * is_imaged for name in sequences})


def strip_tumour(case: Case, rng: np.random.Generator) -> Visit:
    """Remove the core, as a failed brain extraction does."""
    core = np.isin(case.labels, (Tissue.ENHANCING, Tissue.NON_ENHANCING))
    is_kept = ~ndimage.maximum_filter(core, 5)
    return build_visit(case, **{name: image * is_kept for name, image in case.images.items()})


def mirror_images(
    case: Case, rng: np.random.Generator, sequences: tuple[str, ...], axis: int
) -> Visit:
    return build_visit(case, **{name: np.flip(case.images[name], axis) for name in sequences})


def scale_mask_voxels(case: Case, rng: np.random.Generator, factor: float) -> Visit:
    """Scale the voxels of the mask's header about the tumour's centre."""
    scaling = np.diag([factor, factor, factor, 1])
    scaling[:3, 3] = (1 - factor) * np.argwhere(case.labels).mean(axis=0)
    mask = Volume(case.labels, Grid(case.grid.shape, case.grid.affine @ scaling))
    return Visit(build_visit(case).volumes | {"mask": mask})


def misdeclare_scheme(case: Case, rng: np.random.Generator, values: tuple[int, ...]) -> Visit:
    """Write `values` for background, core, FLAIR and enhancing tumour, and claim BraTS 2024."""
    return build_visit(case, mask=np.array(values, np.uint8)[case.labels])


CORRUPTIONS: dict[tuple[str, str], Corruption] = {
    **{
        (
            "Coverage",
            f"{fraction:.0%} of the core cut, axis {axis}, {'+'.join(sequences)}",
        ): partial(cut_tumour, sequences=sequences, axis=axis, fraction=fraction)
        for sequences, axis, fraction in (
            (SEQUENCES, 2, 0.3),
            (SEQUENCES, 2, 0.75),
            (SEQUENCES, 2, 1),
            (SEQUENCES, 0, 0.9),
            (("t1c",), 1, 0.9),
            (("flair",), 2, 1),
        )
    },
    ("Coverage", "core removed by brain extraction"): strip_tumour,
    **{
        ("Sequence", name): partial(reassign_images, **sources)
        for name, sources in {
            "T1c and T1n swapped": {"t1c": "t1n", "t1n": "t1c"},
            "FLAIR and T2w swapped": {"flair": "t2w", "t2w": "flair"},
            "T1c and FLAIR swapped": {"t1c": "flair", "flair": "t1c"},
            "all rotated": {"t1c": "t1n", "t1n": "flair", "flair": "t2w", "t2w": "t1c"},
            "FLAIR as T2w, without FLAIR": {"t2w": "flair", "flair": None},
            "T2w as FLAIR, without T2w": {"flair": "t2w", "t2w": None},
            "no contrast": {"t1c": "t1n"},
            "no contrast, T1c alone": dict.fromkeys(SEQUENCES) | {"t1c": "t1n"},
        }.items()
    },
    ("Sequence", "no contrast, 5 mm slices"): give_thick_t1n_as_t1c,
    **{
        ("Other image", f"{kind} as {sequence}"): partial(
            replace_image, sequence=sequence, kind=kind
        )
        for kind, sequence in (
            ("fat", "t1c"),
            ("subtraction", "t1c"),
            ("diffusion", "flair"),
            ("diffusion", "t1c"),
            ("constant", "t1c"),
            ("noise", "t1c"),
        )
    },
    ("Noise", "the whole field of view"): partial(replace_with_noise, in_brain=False),
    ("Noise", "inside the brain"): partial(replace_with_noise, in_brain=True),
    **{
        ("Noise", f"{relative_sd} SD added to {'+'.join(sequences)}"): partial(
            add_noise, sequences=sequences, relative_sd=relative_sd
        )
        for sequences, relative_sd in (
            (SEQUENCES, 0.5),
            (SEQUENCES, 1),
            (SEQUENCES, 3),
            (("t1c",), 1),
            (("t1c",), 5),
            (("flair",), 5),
        )
    },
    ("Orientation", "left-right mirror"): partial(mirror_images, sequences=SEQUENCES, axis=0),
    ("Orientation", "front-back mirror"): partial(mirror_images, sequences=SEQUENCES, axis=1),
    ("Orientation", "T1c mirrored"): partial(mirror_images, sequences=("t1c",), axis=0),
    **{
        ("Mask", f"voxel size times {factor}"): partial(scale_mask_voxels, factor=factor)
        for factor in (0.65, 0.95, 1.2)
    },
    ("Mask", "BraTS 2021 values"): partial(misdeclare_scheme, values=(0, 1, 2, 4)),
    ("Mask", "Decathlon's values"): partial(misdeclare_scheme, values=(0, 2, 1, 3)),
    ("Mask", "LUMIERE's values"): partial(misdeclare_scheme, values=(0, 2, 3, 1)),
}
