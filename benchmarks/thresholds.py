"""Print the distributions behind the preprocessing thresholds. No validation case is read.

Usage: python benchmarks/thresholds.py DATA [identity] [skull] [bias]
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
from measurement import print_header, print_row

from twin.core.grid import Grid, Volume
from twin.core.tables import read_table
from twin.observers.formats.nifti import read_nifti
from twin.observers.preprocessing.bias_field import estimate_bias_field
from twin.observers.preprocessing.brain_extraction import (
    apply_brain_mask,
    extract_brain_mask,
    measure_darkest_layer_ratio,
    measure_largest_section_cm2,
)
from twin.observers.preprocessing.sanitization import sanitize_image
from twin.observers.registration.pyramid import build_pyramid
from twin.observers.registration.rigid import register_by_anatomy
from twin.observers.session.discovery import find_session
from twin.observers.session.enhancement import compute_tail_ratio
from twin.observers.session.loader import load_session

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import raw_sessions

Measurements = Iterator[tuple[str, float]]


def load_session_images(session_directory: Path) -> dict[str, Volume]:
    return dict(load_session(find_session(session_directory)).images)


def iterate_training_cases(data_directory: Path) -> Iterator[dict[str, Volume]]:
    for case in read_table(data_directory / "brats_split.csv"):
        if case["split"] == "train":
            yield load_session_images(data_directory / "brats" / case["case"])


def simulate_resected_volume(image: Volume, rng: np.random.Generator) -> Volume:
    """Simulated: a cavity 80 mm wide, 8 mm of sag, 5 mm slices and a moved head."""
    after = raw_sessions.simulate_resection(nibabel.Nifti1Image(image.data, image.grid.affine), rng)
    misalignment = raw_sessions.sample_rigid_transform(
        rng, 10, 12, raw_sessions.compute_centroid(after)
    )
    after = raw_sessions.simulate_scan(after, misalignment, (1, 1, 5))
    return Volume(np.asarray(after.dataobj), Grid(after.shape, after.affine))


def measure_identity_scores(data_directory: Path) -> Measurements:
    def compute_score(moving: Volume, fixed: Volume) -> float:
        return register_by_anatomy(build_pyramid(moving), build_pyramid(fixed)).score or 0

    rng = np.random.default_rng(0)
    before, after = map(load_session_images, sorted(data_directory.glob("followup/*/")))
    for name in before:
        operated = simulate_resected_volume(after[name], rng)
        yield "Follow-up, same sequence", compute_score(after[name], before[name])
        yield (
            "Follow-up and simulated resection, same sequence",
            compute_score(operated, before[name]),
        )
        if name != "t1c":
            yield "Follow-up, another sequence", compute_score(after[name], before["t1c"])
            yield (
                "Follow-up and simulated resection, another",
                compute_score(operated, before["t1c"]),
            )
    weeks = [
        load_session_images(week)["t1c"]
        for week in sorted(data_directory.glob("lumiere/unaligned/*/*"))
    ]
    for earlier, later in itertools.combinations(weeks, 2):
        yield "Follow-up, same sequence", compute_score(later, earlier)
    pairs = itertools.pairwise(iterate_training_cases(data_directory))
    names = zip(itertools.cycle(before), itertools.cycle(("flair", "t2w", "t1n")))
    for (first_case, second_case), (name, other_name) in zip(pairs, names, strict=False):
        yield "Two people, same sequence", compute_score(second_case[name], first_case[name])
        yield (
            "Two people, another sequence",
            compute_score(second_case[other_name], first_case["t1c"]),
        )
        yield "One visit, two sequences", compute_score(first_case[other_name], first_case["t1c"])
        if name == "t1c":
            yield (
                "T1n with a simulated resection, to T1c",
                compute_score(simulate_resected_volume(first_case["t1n"], rng), first_case[name]),
            )


def measure_skull_features(data_directory: Path) -> Measurements:
    others = [
        *data_directory.glob("followup/*/"),
        *data_directory.glob("native/*"),
        *data_directory.glob("lumiere/unal*/*/*"),
    ]
    for images in itertools.chain(
        iterate_training_cases(data_directory), map(load_session_images, others)
    ):
        yield "Widest section of a brain, cm²", measure_largest_section_cm2(images["t1c"])
        for image in images.values():
            yield "Darkest layer of a brain", measure_darkest_layer_ratio(image)
        for name in {"t1c", "t1n"} & images.keys():
            yield f"Bright tail of {name}", compute_tail_ratio(images[name])
    path = next(data_directory.glob("head/*"))
    head = sanitize_image(read_nifti(path), path)
    tissue = Volume(head.data * (head.data > head.data.max() / 10), head.grid)
    yield "Darkest layer of the MNI head, air removed", measure_darkest_layer_ratio(tissue)
    yield "Widest section of the MNI head, air removed", measure_largest_section_cm2(tissue)
    yield (
        "... of its brain",
        measure_largest_section_cm2(apply_brain_mask(head, extract_brain_mask(head, path), path)),
    )


def measure_bias_strengths(data_directory: Path) -> Measurements:
    for images, name in zip(
        iterate_training_cases(data_directory), itertools.cycle(("t1c", "t1n", "flair", "t2w"))
    ):
        yield "Bias of a training image", estimate_bias_field(images[name])[1]
    for image in load_session_images(next(data_directory.glob("native/*"))).values():
        yield "Bias of a native image", estimate_bias_field(image)[1]


def main(data_directory: Path, *selected_names: str) -> None:
    measures = {
        "identity": measure_identity_scores,
        "skull": measure_skull_features,
        "bias": measure_bias_strengths,
    }
    for name, measure in measures.items():
        if name in selected_names or not selected_names:
            values = defaultdict(list)
            for label, value in measure(data_directory):
                values[label].append(value)
            print_header("", "n", "Minimum", "10%", "Median", "90%", "Maximum")
            for label, samples in values.items():
                quantiles = np.percentile(samples, (0, 10, 50, 90, 100))
                print_row(label, len(samples), *(f"{q:.3g}" for q in quantiles))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
