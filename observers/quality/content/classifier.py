"""A multinomial logistic regression from an image's features to its sequence.

benchmarks/fit_sequence_classifier.py fits the coefficients, and docs/quality.md gives their source.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from twin.core.schema import Record

COEFFICIENTS_PATH = Path(__file__).parent / "weights" / "sequence_classifier.json"


class SequenceClassifier(Record):
    """The fitted model. Its classes are the four sequences, and images that are none of them.

    Attributes:
        credit: The data that it was fitted on, and the terms of that data.
        intercepts: The intercept of each class.
        coefficients: The coefficient of each feature, by class.
    """

    credit: str
    intercepts: dict[str, float]
    coefficients: dict[str, dict[str, float]]

    def compute_logits(self, features: Mapping[str, float]) -> dict[str, float]:
        """Return each class's logit. The difference of two is their natural log odds."""
        return {
            name: intercept
            + sum(weight * features[feature] for feature, weight in self.coefficients[name].items())
            for name, intercept in self.intercepts.items()
        }


@cache
def load_classifier() -> SequenceClassifier:
    """Return the shipped classifier."""
    return SequenceClassifier.model_validate_json(COEFFICIENTS_PATH.read_bytes())
