"""PGSMT's loss: Dice + cross-entropy + 0.5 alignment + 0.3 temporal + 0.1 smoothness.

Targets are class sets (see `targets`). A network with a detector adds 0.5 of its loss.
"""

import torch
from torch import Tensor
from torch.nn import functional

from twin.core.labels import REGIONS
from twin.observers.pgsmt.alignment import warp_volume
from twin.observers.pgsmt.boundary_attention import to_tokens
from twin.observers.pgsmt.network import CLASS_COUNT, MemoryReadout, Pgsmt, TemporalContext
from twin.observers.pgsmt.targets import BACKGROUND, encode_class_set

TERM_WEIGHTS = {
    "dice": 1.0,
    "cross_entropy": 1.0,
    "alignment": 0.5,
    "temporal": 0.3,
    "smoothness": 0.1,
    "detection": 0.5,
}

# Scoring every voxel would cost as much as the compact network itself, for a redundant gradient.
VOXEL_SAMPLING_STRIDE = 5
# Keeps the Dice of an absent region from depending on a few voxels.
DICE_SMOOTHING_VOXELS = 10.0
# The detector only chooses where to decode, so false negatives are weighted more.
DETECTION_POSITIVE_WEIGHT = 4.0


def compute_series_loss(
    network: Pgsmt, images: Tensor, targets: Tensor, previous_labels: Tensor
) -> dict[str, Tensor]:
    """Return the weighted terms, summed over the visits of a series.

    Args:
        network: The network to run.
        images: Z-scores, (visit, patient, sequence, x, y, z).
        targets: uint8 class sets, (visit, patient, x, y, z).
        previous_labels: uint8 labels of the same shape. Visit t + 1 sees `previous_labels[t]`.
            They are corrupted copies of the truth, or the network would learn to copy them.
    """
    visit_count = len(images)
    *skips, features = network.encode_images(images.flatten(0, 1))
    context = None
    enriched, priors = [], []
    terms = dict.fromkeys(("alignment", "smoothness", "temporal"), images.new_zeros(()))
    for visit_index, current in enumerate(features.chunk(visit_count)):
        readout = network.read_memory(current, context)
        enriched.append(readout.enriched)
        priors.append(network.align_previous_labels(context, readout, skips[0][: len(current)]))
        if context is not None and readout.offsets is not None:
            alignment, smoothness = _compute_alignment_terms(current, context, readout)
            terms["alignment"] = terms["alignment"] + alignment
            terms["smoothness"] = terms["smoothness"] + smoothness
        context = TemporalContext(readout.slots, current, previous_labels[visit_index])
    coarse = network.decode_coarse(skips, features, torch.cat(enriched), torch.cat(priors))
    if network.detector is not None:
        terms["detection"] = visit_count * _compute_detection_loss(
            network.detector(coarse.features), targets.flatten(0, 1)
        )
    logits = network.decode_fine(coarse, images.flatten(0, 1))
    return _weight_terms(terms) | compute_label_loss(logits, targets)


def compute_label_loss(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return the weighted terms that apply to any segmentation network.

    `logits` is (visit * patient, class, x, y, z), and `targets` is (visit, patient, x, y, z).
    """
    visit_count = len(targets)
    sampled = to_tokens(logits)[:, ::VOXEL_SAMPLING_STRIDE].transpose(1, 2)
    log_probabilities = sampled.float().contiguous().log_softmax(dim=1)
    probabilities = log_probabilities.exp()
    class_sets = targets.flatten(0, 1).flatten(1)[:, None, ::VOXEL_SAMPLING_STRIDE]
    bits = torch.arange(CLASS_COUNT, dtype=torch.uint8, device=logits.device)[:, None]
    allowed = (class_sets >> bits & 1).bool()
    log_likelihood = log_probabilities.masked_fill(~allowed, -torch.inf).logsumexp(dim=1)
    terms = {
        "cross_entropy": -visit_count * log_likelihood.mean(),
        "dice": visit_count * _compute_region_dice_loss(probabilities, class_sets),
    }
    if visit_count > 1:
        # Predicted change minus true change is the change of the error.
        certain = allowed.sum(dim=1, keepdim=True) == 1
        error = ((probabilities - allowed.float()) * certain).unflatten(0, (visit_count, -1))
        terms["temporal"] = (visit_count - 1) * error.diff(dim=0).abs().mean()
    return _weight_terms(terms)


def _weight_terms(terms: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: TERM_WEIGHTS[name] * term for name, term in terms.items()}


def _compute_region_dice_loss(probabilities: Tensor, class_sets: Tensor) -> Tensor:
    """Return the soft Dice loss of the reported regions: half over the batch, half by patch.

    A voxel whose class set lies partly in a region does not count for that region.
    """
    overlaps, totals = [], []
    for tissues in REGIONS.values():
        region = encode_class_set(tissues)
        inside, outside = class_sets[:, 0] | region == region, class_sets[:, 0] & region == 0
        predicted = torch.stack([probabilities[:, t.value] for t in sorted(tissues)]).sum(dim=0)
        overlaps.append((predicted * inside).sum(dim=1))
        totals.append(overlaps[-1] + (predicted * outside).sum(dim=1) + inside.sum(dim=1))
    overlap, total = torch.stack(overlaps, dim=1), torch.stack(totals, dim=1)

    def compute_loss(overlap: Tensor, total: Tensor) -> Tensor:
        return 1 - (2 * overlap + DICE_SMOOTHING_VOXELS) / (total + DICE_SMOOTHING_VOXELS)

    # Dice is undefined on an empty patch: the pooled half penalises its false positives.
    present = overlap.detach() > 0
    by_patch = (compute_loss(overlap, total) * present).sum() / present.sum().clamp(min=1)
    return (compute_loss(overlap.sum(dim=0), total.sum(dim=0)).mean() + by_patch) / 2


def _compute_detection_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of "this cell holds a voxel that is certainly not background"."""
    lesion = (targets & BACKGROUND == 0)[:, None].float()
    cells = functional.max_pool3d(lesion, targets.shape[-1] // logits.shape[-1])
    weight = 1 + (DETECTION_POSITIVE_WEIGHT - 1) * cells
    return functional.binary_cross_entropy_with_logits(logits.float(), cells, weight)


def _compute_alignment_terms(
    features: Tensor, context: TemporalContext, readout: MemoryReadout
) -> tuple[Tensor, Tensor]:
    """Return the residual, discounted where the tissue really changed, and the offsets' roughness.

    Only the offsets get the residual's gradient. The encoder would remove it by making F constant.
    """
    assert readout.offsets is not None
    current, previous = features.detach(), context.features.detach()
    stability = torch.exp(-(current - previous).abs())
    residual = (stability * (current - warp_volume(previous, readout.offsets)).square()).mean()
    roughness = [readout.offsets.diff(dim=axis).square().mean() for axis in (2, 3, 4)]
    return residual, torch.stack(roughness).sum()
