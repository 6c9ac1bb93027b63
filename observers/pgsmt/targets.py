"""Training targets as class sets: bit c of a voxel is set if class c is a correct answer there.

A set with several classes represents classes that a mask does not distinguish, so the loss does not
treat an unknown class as background.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from twin.core.labels import Tissue


def encode_class_set(classes: Iterable[int]) -> int:
    """Return the bit mask of `classes`, where 0 is the background class."""
    return sum(1 << value for value in set(classes))


BACKGROUND = encode_class_set([0])
NON_ENHANCING = encode_class_set([Tissue.NON_ENHANCING])
OEDEMA = encode_class_set([Tissue.FLAIR])
ENHANCING = encode_class_set([Tissue.ENHANCING])
CAVITY = encode_class_set([Tissue.CAVITY])


def encode_labels(labels: Tensor) -> Tensor:
    """Convert uint8 class labels to uint8 class sets of one class each."""
    return torch.ones_like(labels) << labels


def decode_class_sets(targets: Tensor) -> Tensor:
    """Return the lowest class of each uint8 class set, as uint8 labels."""
    return (targets & -targets).float().log2().round().to(torch.uint8)


def allow_classes(targets: Tensor, where: int, also: int) -> Tensor:
    """Add the classes `also` to every class set that has any of the classes `where`."""
    return torch.where(targets & where != 0, targets | also, targets)
