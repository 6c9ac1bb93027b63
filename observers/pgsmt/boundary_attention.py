"""The boundary-enhanced transformer encoder (BETE)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def to_tokens(volume: Tensor) -> Tensor:
    return volume.flatten(2).transpose(1, 2)


def to_volume(tokens: Tensor, size: torch.Size) -> Tensor:
    return tokens.transpose(1, 2).unflatten(2, size)


def compute_gradient_magnitude(volume: Tensor) -> Tensor:
    squares = sum(
        torch.diff(volume, dim=axis, append=volume.narrow(axis, -1, 1)).square()
        for axis in (2, 3, 4)
    )
    return torch.sqrt(squares + volume.new_tensor(1e-6))


class BoundaryAttention(nn.Module):
    """softmax(Q K^T / sqrt(d) + beta E E^T) V, where E embeds the features' edges.

    Appending E to Q and K gives those logits in one fused call, with no N x N matrix.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width)
        self.embed_edges = nn.Linear(width, width)
        self.beta = nn.Parameter(torch.tensor(0.1))
        self.merge = nn.Linear(width, width)

    def forward(self, tokens: Tensor, edges: Tensor) -> Tensor:
        parts = (*self.project(tokens).chunk(3, dim=-1), self.embed_edges(edges))
        q, k, v, e = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        depth = q.shape[-1]
        attended = functional.scaled_dot_product_attention(
            torch.cat([q * depth**-0.5, self.beta * e], dim=-1),
            torch.cat([k, e], dim=-1),
            functional.pad(v, (0, depth)),  # the fused kernels require one depth for all three
            scale=1.0,
        )
        return self.merge(attended[..., :depth].transpose(1, 2).flatten(2))


class BoundaryBlock(nn.Module):
    def __init__(self, width: int, heads: int, expansion: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = BoundaryAttention(width, heads)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, expansion * width),
            nn.GELU(),
            nn.Linear(expansion * width, width),
        )

    def forward(self, tokens: Tensor, edges: Tensor) -> Tensor:
        tokens = tokens + self.attention(self.norm(tokens), edges)
        return tokens + self.feed_forward(tokens)


class BoundaryEncoder(nn.Module):
    """A stack of blocks at each scale, each half as fine as the last, mixed by softmax weights."""

    def __init__(self, width: int, heads: int, *, scales: int, depth: int, expansion: int) -> None:
        super().__init__()
        self.stacks = nn.ModuleList(
            nn.ModuleList(BoundaryBlock(width, heads, expansion) for _ in range(depth))
            for _ in range(scales)
        )
        self.mixture = nn.Parameter(torch.zeros(scales))

    def forward(self, volume: Tensor, features: Tensor) -> Tensor:
        """Edges are those of `features`, the encoder's own, before memory added to them."""
        mixed = torch.zeros_like(volume)
        for scale, (stack, weight) in enumerate(
            zip(self.stacks, self.mixture.softmax(0), strict=True)
        ):
            size = torch.Size(-(-n // 2**scale) for n in volume.shape[2:])
            pooled = [
                functional.interpolate(x.float(), size, mode="area") for x in (volume, features)
            ]
            tokens, edges = to_tokens(pooled[0]), to_tokens(compute_gradient_magnitude(pooled[1]))
            for block in stack.children():
                tokens = block(tokens, edges)
            mixed = mixed + weight * functional.interpolate(
                to_volume(tokens, size), volume.shape[2:], mode="trilinear"
            )
        return mixed
