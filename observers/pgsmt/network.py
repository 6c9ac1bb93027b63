"""The PGSMT network: encoder, alignment, memory, boundary attention and decoder.

The attribute names of the modules are the keys of saved checkpoints.
"""

from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from twin.core.labels import Tissue
from twin.core.scan import SEQUENCES
from twin.core.schema import Record
from twin.networks.blocks import (
    Conv3d,
    NormKind,
    ResidualBlock,
    UpBlock,
    make_norm,
    to_channels_last,
)
from twin.observers.pgsmt.alignment import TemporalAlignment, warp_volume
from twin.observers.pgsmt.boundary_attention import BoundaryEncoder, to_tokens, to_volume
from twin.observers.pgsmt.memory import ProgressionMemory

CLASS_COUNT = len(Tissue) + 1
_BACKGROUND_LOGIT = 3.0

Component = Literal["memory", "alignment", "boundary"]


class PgsmtConfig(Record):
    """The architecture. The model card stores it under these names.

    `without` switches components off, for an ablation. With no memory, every visit is a first one.
    A `refinement_width` above 0 adds a full-resolution refinement of the logits, and a detector of
    candidate lesions, so that inference runs the finest levels only around them. With a
    `window_size` in voxels, inference takes overlapping windows and not the whole brain.
    """

    widths: tuple[int, ...]
    stem_stride: int
    norm: NormKind
    heads: int
    depth: int
    expansion: int
    scales: int = 2
    slots: int = 16
    without: tuple[Component, ...] = ()
    refinement_width: int = 0
    window_size: int | None = None

    @property
    def stride(self) -> int:
        """The voxels per token along each axis. Input sizes are multiples of it."""
        return self.stem_stride * 2 ** (len(self.widths) - 1)


PGSMT_PRESETS = {
    "compact": PgsmtConfig(
        widths=(16, 32, 64, 128), stem_stride=2, norm="batch", heads=4, depth=1, expansion=2
    ),
    "wide": PgsmtConfig(
        widths=(32, 48, 96, 192),
        stem_stride=2,
        norm="batch",
        heads=6,
        depth=1,
        expansion=2,
        refinement_width=16,
    ),
    "paper": PgsmtConfig(
        widths=(32, 64, 128, 256, 512),
        stem_stride=1,
        norm="instance",
        heads=8,
        depth=4,
        expansion=3,
        window_size=128,
    ),
}


class TemporalContext(NamedTuple):
    """The memory slots, and the previous visit's features and integer labels."""

    slots: Tensor
    features: Tensor
    labels: Tensor


class MemoryReadout(NamedTuple):
    """A visit's coarse features after the memory. Without a context, `offsets` is None."""

    enriched: Tensor
    slots: Tensor
    gate: Tensor
    offsets: Tensor | None


class CoarseDecoding(NamedTuple):
    """The decoder's features before its last block, and that block's skip at twice the size."""

    features: Tensor
    skip: Tensor


class Refinement(nn.Module):
    """Corrects the logits from the decoder's features and the full-resolution images."""

    def __init__(self, feature_width: int, width: int, stride: int) -> None:
        super().__init__()
        self.upsample = nn.ConvTranspose3d(feature_width, width, stride, stride)
        self.detail = Conv3d(len(SEQUENCES), width, 3, padding=1, bias=False)
        self.classify = nn.Linear(width, CLASS_COUNT, bias=False)

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        hidden = self.upsample(features).add_(self.detail(to_channels_last(images))).relu_()
        return self.classify(hidden.movedim(1, -1)).movedim(-1, 1)


class Pgsmt(nn.Module):
    """Volumes are (batch, channel, x, y, z), with sizes that are multiples of `config.stride`."""

    def __init__(self, config: PgsmtConfig) -> None:
        super().__init__()
        self.config = config
        widths, stride, norm = config.widths, config.stem_stride, config.norm
        entries = [Conv3d(len(SEQUENCES), widths[0], stride + 2, stride, 1, bias=False)]
        entries += [Conv3d(fine, coarse, 2, 2, bias=False) for fine, coarse in pairwise(widths)]
        self.encoder = nn.ModuleList(
            nn.Sequential(entry, make_norm(norm, width), ResidualBlock(width, width, norm))
            for entry, width in zip(entries, widths, strict=True)
        )
        self.alignment = TemporalAlignment(widths[-1])
        self.memory = ProgressionMemory(widths[-1], config.slots, config.heads)
        self.boundary = BoundaryEncoder(
            widths[-1],
            config.heads,
            scales=config.scales,
            depth=config.depth,
            expansion=config.expansion,
        )
        self.embed_labels = nn.ModuleList(
            Conv3d(CLASS_COUNT, width, 1, bias=False) for width in widths[:-1]
        )
        self.decoder = nn.ModuleList(
            UpBlock(coarse, fine, norm) for fine, coarse in pairwise(widths)
        )
        self.head = nn.ConvTranspose3d(widths[0], CLASS_COUNT, stride, stride)
        assert self.head.bias is not None
        nn.init.constant_(self.head.bias[:1], _BACKGROUND_LOGIT)  # nearly every voxel is background
        self.refinement = self.detector = None
        if config.refinement_width:
            self.refinement = Refinement(widths[0], config.refinement_width, stride)
            self.detector = Conv3d(widths[1], 1, 1)

    def forward(
        self, images: Tensor, context: TemporalContext | None = None
    ) -> tuple[Tensor, TemporalContext]:
        """Return one visit's class logits, and the context for the next visit."""
        coarse, features, readout = self.run_coarse_levels(images, context)
        logits = self.decode_fine(coarse, images)
        labels = logits.max(dim=1).indices.to(torch.uint8)
        return logits, TemporalContext(readout.slots, features, labels)

    def run_coarse_levels(
        self, images: Tensor, context: TemporalContext | None
    ) -> tuple[CoarseDecoding, Tensor, MemoryReadout]:
        """Run all that precedes `decode_fine`. Return its input, the features F and the readout."""
        *skips, features = self.encode_images(images)
        readout = self.read_memory(features, context)
        prior = self.align_previous_labels(context, readout, skips[0])
        return self.decode_coarse(skips, features, readout.enriched, prior), features, readout

    def encode_images(self, images: Tensor) -> list[Tensor]:
        """Return the skips, fine to coarse, and then F, normalised across its channels."""
        levels = [to_channels_last(images)]
        for stage in self.encoder:
            levels.append(stage(levels[-1]))
        tokens = to_tokens(levels[-1]).float()
        features = to_volume(functional.layer_norm(tokens, tokens.shape[-1:]), levels[-1].shape[2:])
        return [*levels[1:-1], features]

    def read_memory(self, features: Tensor, context: TemporalContext | None) -> MemoryReadout:
        """Align the previous visit's features with F, and update F and the slots by the change."""
        offsets = change = slots = None
        if "memory" in self.config.without:
            slots = self.memory.first_slots.expand(len(features), -1, -1)
            return MemoryReadout(features, slots, torch.zeros_like(features[:, :1]), None)
        if context is not None:
            if "alignment" in self.config.without:
                offsets = torch.zeros_like(features[:, :3])
            else:
                offsets = self.alignment(features, context.features)
            change = to_tokens(features - warp_volume(context.features, offsets))
            slots = context.slots
        step = self.memory(to_tokens(features), change, slots)
        size = features.shape[2:]
        return MemoryReadout(
            to_volume(step.tokens, size), step.slots, to_volume(step.gate, size), offsets
        )

    def align_previous_labels(
        self, context: TemporalContext | None, readout: MemoryReadout, finest_skip: Tensor
    ) -> Tensor:
        """Return the previous labels, one-hot and aligned, at the size of `finest_skip`.

        They are zeros without a context, and where a label is `CLASS_COUNT`, which means unknown.
        """
        if context is None or readout.offsets is None:
            shape = (len(finest_skip), CLASS_COUNT, *finest_skip.shape[2:])
            return finest_skip.new_zeros(shape, dtype=torch.float32)
        stride = self.config.stem_stride
        labels = context.labels[:, None, ::stride, ::stride, ::stride]
        classes = torch.arange(CLASS_COUNT, device=labels.device).view(1, -1, 1, 1, 1)
        return warp_volume(labels == classes, readout.offsets)

    def decode_coarse(
        self, skips: list[Tensor], features: Tensor, enriched: Tensor, prior: Tensor
    ) -> CoarseDecoding:
        """Run boundary attention and every decoder block but the last."""
        conditioned: list[Tensor] = []
        for skip, embed in zip(skips, self.embed_labels, strict=True):
            if conditioned:
                prior = functional.avg_pool3d(prior, 2)
            conditioned.append(skip + embed(to_channels_last(prior)))
        skips_attention = "boundary" in self.config.without
        volume = enriched if skips_attention else self.boundary(enriched, features)
        for level in reversed(range(1, len(conditioned))):
            volume = self.decoder[level](volume, conditioned[level])
        return CoarseDecoding(volume, conditioned[0])

    def decode_fine(self, coarse: CoarseDecoding, images: Tensor) -> Tensor:
        """Return the class logits. `coarse` and `images` may be matching crops."""
        volume = self.decoder[0](coarse.features, coarse.skip)
        logits = self.head(volume)
        return logits if self.refinement is None else logits + self.refinement(volume, images)
