import pytest
import torch
from torch.nn import functional

from twin.observers.pgsmt.loss import VOXEL_SAMPLING_STRIDE, compute_label_loss
from twin.observers.pgsmt.targets import BACKGROUND, CAVITY, decode_class_sets, encode_labels


def test_cross_entropy_of_single_classes_equals_torch():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 5, 8, 8, 8), torch.randint(0, 5, (2, 8, 8, 8))
    targets = encode_labels(labels.to(torch.uint8))
    assert torch.equal(decode_class_sets(targets).long(), labels)
    expected = functional.cross_entropy(
        logits.flatten(2)[..., ::VOXEL_SAMPLING_STRIDE],
        labels.flatten(1)[..., ::VOXEL_SAMPLING_STRIDE],
    )
    assert compute_label_loss(logits, targets[None])["cross_entropy"] == pytest.approx(expected)


def test_loss_is_zero_for_any_class_of_the_set_and_positive_outside_it():
    targets = torch.full((1, 1, 8, 8, 8), BACKGROUND | CAVITY, dtype=torch.uint8)
    logits = 30 * torch.eye(5).view(5, 1, 5, 1, 1, 1).expand(-1, -1, -1, 8, 8, 8)
    losses = [float(sum(compute_label_loss(x, targets).values())) for x in logits]
    assert [losses[0], losses[4]] == pytest.approx([0, 0], abs=1e-6)
    assert min(losses[1:4]) > 1
