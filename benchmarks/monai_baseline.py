"""Segment one session with a MONAI network, as a timing baseline.

    python benchmarks/monai_baseline.py segresnet|dynunet OUT.nii.gz T1C T1N FLAIR T2W

The weights are random, so only the timing is meaningful, and not the labels.
"""

import sys

import nibabel
import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import DynUNet, SegResNet
from monai.transforms import DivisiblePad, NormalizeIntensity


def build_segresnet() -> SegResNet:
    return SegResNet(init_filters=16, in_channels=4, out_channels=5, blocks_down=(1, 2, 2, 4))


def run_segresnet(inputs: torch.Tensor) -> torch.Tensor:
    return build_segresnet().eval()(inputs)


def run_dynunet(inputs: torch.Tensor) -> torch.Tensor:
    """Run nnU-Net's BraTS architecture, without test-time mirroring."""
    network = DynUNet(3, 4, 5, [3] * 6, [1, 2, 2, 2, 2, 2], [2] * 5, (32, 64, 128, 256, 320, 320))
    return sliding_window_inference(inputs, (128,) * 3, 1, network.eval(), 0.5, "gaussian")


def main(network_name: str, output_path: str, *image_paths: str) -> None:
    images = [nibabel.load(path) for path in image_paths]
    channels = np.stack([image.get_fdata(dtype=np.float32) for image in images])
    pad = DivisiblePad(8, method="end")
    inputs = pad(NormalizeIntensity(nonzero=True, channel_wise=True)(channels)).as_tensor()
    with torch.inference_mode():
        logits = {"segresnet": run_segresnet, "dynunet": run_dynunet}[network_name](inputs[None])
        labels = logits[0].max(dim=0).indices.numpy().astype(np.uint8)
    labels = labels[tuple(slice(size) for size in images[0].shape)]
    nibabel.save(nibabel.Nifti1Image(labels, images[0].affine), output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
