"""From class logits to labels."""

import numpy as np
from scipy import ndimage
from torch import Tensor

from twin.core.boxes import bounding_box, paste_into_zeros
from twin.core.labels import REGIONS, TUMOUR_TISSUES, Tissue

# A connected component is kept only if its probability reaches this value somewhere.
MIN_PEAK_PROBABILITY = 0.9


def convert_logits_to_labels(logits: Tensor) -> np.ndarray:
    """Return uint8 labels (x, y, z) for logits (class, x, y, z).

    Regions are decided from the outside in. An argmax over the classes would drop a voxel that is
    very probably tumour, but whose probability is divided between the tumour classes.
    """
    contested = logits[1:].amax(dim=0) > logits[0] - np.log(len(Tissue))
    box = bounding_box(contested.cpu().numpy())
    if box is None:
        return np.zeros(logits.shape[1:], np.uint8)
    probabilities = logits[:, *box].float().softmax(dim=0).cpu().numpy()
    tumour, core = (
        sum(probabilities[t] for t in region) for region in (TUMOUR_TISSUES, REGIONS["core"])
    )
    lesion = _select_confident_components(probabilities[0] < 0.5, 1 - probabilities[0])
    in_tumour = lesion & (tumour > probabilities[Tissue.CAVITY])
    in_core = in_tumour & (core > probabilities[Tissue.FLAIR])
    enhancing = probabilities[Tissue.ENHANCING]
    labels = lesion * np.uint8(Tissue.CAVITY)
    labels[in_tumour] = Tissue.FLAIR
    labels[in_core] = Tissue.NON_ENHANCING
    in_enhancing = _select_confident_components(in_core & (2 * enhancing > core), enhancing)
    labels[in_enhancing] = Tissue.ENHANCING
    return paste_into_zeros(labels, box, logits.shape[1:])


def _select_confident_components(mask: np.ndarray, probability: np.ndarray) -> np.ndarray:
    components, count = ndimage.label(mask, np.ones((3, 3, 3)))
    is_kept = np.zeros(count + 1, dtype=bool)
    is_kept[components[mask & (probability >= MIN_PEAK_PROBABILITY)]] = True
    return is_kept[components]
