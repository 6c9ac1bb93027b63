"""Fit the sequence classifier on training cases, and print its cross-validated error rates.

Usage: python benchmarks/fit_sequence_classifier.py DATA MODEL_LABELLED_CASES CACHE_DIRECTORY

It overwrites the shipped coefficients. Empty CACHE_DIRECTORY after any change to the features.
"""

import itertools
import json
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from measurement import print_header, print_row
from quality_images import (
    OTHER_IMAGES,
    list_cases,
    load_subsampled_case,
    remove_lesion,
    resect_core,
    simulate_protocol,
)
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from twin.core.scan import SEQUENCES
from twin.observers.quality.content.checks import assess_noise, assess_sequences
from twin.observers.quality.content.classifier import COEFFICIENTS_PATH, SequenceClassifier
from twin.observers.quality.content.features import measure_features

type Row = dict[str, Any]

FOLD_COUNT = 5
CREDIT = (
    "Fitted on BraTS 2018-2023, for research use with citation; BraTS 2023 is CC BY-NC. Menze et "
    "al., IEEE TMI 2015; Bakas et al., Sci Data 2017 and arXiv:1811.02629; Baid et al., "
    "arXiv:2107.02314."
)


def measure_case(directory: Path, scheme: str, cache_directory: Path) -> list[Row]:
    """Return one row per image of a case: original, simulated sound variants and other images."""
    path = cache_directory / f"{directory.name}.json"
    if not path.exists():
        case = load_subsampled_case(directory, scheme, cache_directory)
        rng = np.random.default_rng(zlib.crc32(directory.name.encode()))
        images = [("original", name, case.get_volume(data)) for name, data in case.images.items()]
        variants = {"no lesion": remove_lesion(case), "resected": resect_core(case, rng)}
        for variant, changed in variants.items():
            for name, data in changed.images.items():
                images.append((variant, name, simulate_protocol(case.get_volume(data), rng)))
        for name in rng.choice(list(OTHER_IMAGES), 2, replace=False):
            image = case.get_volume(OTHER_IMAGES[name](case, rng))
            images.append(("other", name, simulate_protocol(image, rng)))
        rows = [
            {"case": directory.name, "variant": variant, "class": name} | asdict(features)
            for variant, name, image in images
            if (features := measure_features(image))
        ]
        path.write_text(json.dumps(rows))
    return json.loads(path.read_text())


def fit_classifier(rows: list[Row]) -> SequenceClassifier:
    feature_names = list(rows[0]["values"])
    features = np.array([[row["values"][name] for name in feature_names] for row in rows])
    scaler = StandardScaler().fit(features)
    model = LogisticRegression(alpha=2, max_iter=1000)
    model.fit(scaler.transform(features), [row["class"] for row in rows])
    weights = (model.coef_ / scaler.scale_).round(4)
    intercepts = (model.intercept_ - weights @ scaler.mean_).round(4)
    return SequenceClassifier(
        credit=CREDIT,
        intercepts=dict(zip(model.classes_, intercepts, strict=True)),
        coefficients={
            name: dict(zip(feature_names, class_weights, strict=True))
            for name, class_weights in zip(model.classes_, weights, strict=True)
        },
    )


def iterate_visits(rows: list[Row]) -> Iterator[tuple[str, Mapping[str, Row]]]:
    """Yield named assignments of one case's images to sequences, sound ones first."""
    by_variant = defaultdict[str, dict[str, Row]](dict)
    for row in rows:
        by_variant[row["variant"]][row["class"]] = row
    images, other_images = by_variant["original"], by_variant.pop("other")
    for variant, variant_images in by_variant.items():
        yield f"Sound: {variant}", variant_images
    for sequence in SEQUENCES:
        yield f"Sound: {sequence} alone", {sequence: images[sequence]}
    yield "T1c and T1n swapped", images | {"t1c": images["t1n"], "t1n": images["t1c"]}
    yield "FLAIR and T2w swapped", images | {"flair": images["t2w"], "t2w": images["flair"]}
    for order in list(itertools.permutations(SEQUENCES))[1:]:
        yield "Any permutation", dict(zip(SEQUENCES, map(images.get, order), strict=True))
    yield "T1n as T1c, alone", {"t1c": images["t1n"]}
    if t1n_variant := by_variant["no lesion"].get("t1n"):
        yield "T1n as T1c, beside another T1n", images | {"t1c": images["t1n"], "t1n": t1n_variant}
    for sequence in SEQUENCES:
        for name, row in other_images.items():
            yield f"Simulated {name} image as any sequence", {sequence: row}


def assess_visit(images: Mapping[str, Row], classifier: SequenceClassifier) -> str:
    """Return the most severe outcome of the content checks."""
    logits = {name: classifier.compute_logits(row["values"]) for name, row in images.items()}
    findings = [assess_noise(name, row["noise_ratio"]) for name, row in images.items()]
    outcomes = {finding.outcome for finding in (*findings, *assess_sequences(logits))}
    return next(outcome for outcome in ("refused", "failed", "passed") if outcome in outcomes)


def print_cross_validation(cases: list[list[Row]]) -> None:
    counts = defaultdict[str, Counter[str]](Counter)
    for fold in range(FOLD_COUNT):
        classifier = fit_classifier(
            [row for index, rows in enumerate(cases) if index % FOLD_COUNT != fold for row in rows]
        )
        for rows in cases[fold::FOLD_COUNT]:
            for name, images in iterate_visits(rows):
                counts[name][assess_visit(images, classifier)] += 1
    print_header("Input", "Visits", "Not evaluable", "Refused", "Either")
    for name, count in counts.items():
        flagged_fraction = 1 - count["passed"] / count.total()
        print_row(name, count.total(), count["failed"], count["refused"], f"{flagged_fraction:.1%}")


def main(data_directory: Path, model_labelled_directory: Path, cache_directory: Path) -> None:
    cache_directory.mkdir(parents=True, exist_ok=True)
    sources = list_cases(data_directory, "train")
    sources += [(path, "decathlon") for path in sorted(model_labelled_directory.glob("*/"))]
    cases = [measure_case(directory, scheme, cache_directory) for directory, scheme in sources]
    print_cross_validation(cases)
    classifier = fit_classifier(list(itertools.chain(*cases)))
    COEFFICIENTS_PATH.write_text(classifier.model_dump_json(indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
