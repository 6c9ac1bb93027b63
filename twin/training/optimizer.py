"""Muon for the hidden weight matrices, and AdamW for every other parameter."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from twin.networks.runtime import has_fast_bfloat16
from twin.training.config import TrainingConfig

MUON_MOMENTUM = 0.95
MIN_MATRIX_WIDTH = 16
NEWTON_SCHULZ_ITERATIONS = 5


def create_optimizer(network: nn.Module, recipe: TrainingConfig) -> torch.optim.AdamW:
    """Return the recipe's optimizer. Only hidden weight matrices have weight decay."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for parameter in network.parameters():
        is_hidden = parameter.ndim > 1 and min(parameter.shape[:2]) >= MIN_MATRIX_WIDTH
        (matrices if is_hidden else others).append(parameter)
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    optimizer_class = Muon if recipe.optimiser == "muon" else torch.optim.AdamW
    return optimizer_class(groups, lr=recipe.learning_rate, weight_decay=recipe.weight_decay)


class Muon(torch.optim.AdamW):
    """Steps the first group along its orthogonalised momentum, scaled to AdamW's step size.

    `torch.optim.Muon` takes neither convolution kernels nor the other parameters.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        group = self.param_groups[0]
        # Matrices of one shape share a batched iteration, which saves kernel launches.
        updates_by_shape = defaultdict(list)
        with torch.no_grad():
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                if not (state := self.state[matrix]):  # AdamW loads no state that lacks a step
                    state.update(momentum=torch.zeros_like(matrix), step=torch.zeros(()))
                state["momentum"].lerp_(matrix.grad, 1 - MUON_MOMENTUM)
                update = matrix.grad.lerp(state["momentum"], MUON_MOMENTUM).flatten(1)
                updates_by_shape[update.shape].append((matrix, update))
                matrix.grad = None
            for shape, pairs in updates_by_shape.items():
                matrices, updates = zip(*pairs, strict=True)
                directions = _orthogonalise_matrices(torch.stack(updates))
                for matrix, direction in zip(matrices, directions, strict=True):
                    matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    step_size = group["lr"] * 0.2 * max(shape) ** 0.5
                    matrix.add_(direction.reshape(matrix.shape), alpha=-step_size)
        super().step()
        return loss


def _orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Push the singular values of each (row, column) matrix towards 1, by Newton-Schulz."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise_matrices(matrices.mT).mT
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    x = x.to(torch.bfloat16 if has_fast_bfloat16(x.device) else torch.float32)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.float()
