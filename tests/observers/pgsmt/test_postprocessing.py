import numpy as np
import torch

from twin.observers.pgsmt.postprocessing import convert_logits_to_labels


def make_logits(*blocks):
    """Background, but for cubes that are 10 voxels apart and have these probabilities."""
    probabilities = torch.zeros(5, 10 * len(blocks), 8, 8)
    probabilities[0] = 1
    for index, block in enumerate(blocks):
        probabilities[:, 10 * index + 2 : 10 * index + 6, 2:6, 2:6] = torch.tensor(block).view(
            5, 1, 1, 1
        )
    return (probabilities + 1e-6).log()


def test_ambiguous_class_is_kept_and_low_probability_component_is_dropped():
    labels = convert_logits_to_labels(
        make_logits(
            (0.02, 0.30, 0.38, 0.30, 0),  # FLAIR is the likeliest class, core the likelier region
            (0.30, 0.00, 0.70, 0.00, 0),
            (0.00, 0.35, 0.00, 0.65, 0),
            (0.00, 0.05, 0.00, 0.95, 0),
            (0.05, 0.00, 0.05, 0.00, 0.9),
        )
    )
    assert labels[4::10, 4, 4].tolist() == [1, 0, 1, 3, 4]
    assert np.count_nonzero(labels) == 4 * 4**3


def test_background_logits_give_no_labels():
    assert not convert_logits_to_labels(make_logits((1.0, 0, 0, 0, 0))).any()
