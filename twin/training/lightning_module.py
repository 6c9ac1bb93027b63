"""The Lightning module that trains one network on one task by one recipe."""

import time
from collections.abc import Iterator
from typing import Any

import lightning
import numpy as np
import torch
from torch import Tensor, nn

from twin.core.errors import TwinError
from twin.core.progress import ProgressCallback
from twin.training.batches import Batch, Task, prefetch_batches
from twin.training.config import TrainingConfig
from twin.training.optimizer import create_optimizer

VALIDATION_BATCH_COUNT = 12


class TrainingModule(lightning.LightningModule):
    """Trains `network` in place. `validation` is the same task on the validation patients."""

    def __init__(
        self,
        network: nn.Module,
        task: Task,
        validation: Task | None,
        config: TrainingConfig,
        progress: ProgressCallback,
    ) -> None:
        super().__init__()
        self.network = network
        self.task, self.validation, self.config, self.progress = task, validation, config, progress
        self.elapsed_seconds = 0.0

    @property
    def completed_fraction(self) -> float:
        return self.config.compute_progress(self.global_step, self.elapsed_seconds)

    def train_dataloader(self) -> Iterator[Batch]:
        def build_batch(step: int) -> Batch:
            # A batch depends on its step alone, so a resumed run equals an uninterrupted one.
            rng = np.random.default_rng([self.config.seed, step, self.global_rank])
            progress = self.config.compute_progress(step, self.elapsed_seconds)
            return self.task.build_batch(*self.config.get_batch_shape(progress), rng, self.device)

        yield from prefetch_batches(
            build_batch, range(self.global_step, self.config.steps), self.device
        )

    def val_dataloader(self) -> list[list[int]]:
        return [list(range(VALIDATION_BATCH_COUNT if self.validation else 0))]

    def on_train_start(self) -> None:
        self._start_time = time.monotonic() - self.elapsed_seconds

    def training_step(self, batch: Batch) -> Tensor:
        step, fraction = self.global_step, self.completed_fraction
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm3d):
                module.train(fraction < self.config.settle_from)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.config.compute_learning_rate(step, fraction)
        terms = self.task.compute_loss(self.network, batch.tensors)
        stacked = torch.stack(list(terms.values()))
        values = dict(zip(terms, stacked.tolist(), strict=True))  # one device synchronisation
        if not np.isfinite(loss := sum(values.values())):
            raise TwinError(
                f"The loss is not finite at step {step + 1}, on {', '.join(batch.cases)}. "
                "Check those cases, or lower --rate."
            )
        self._metrics = {"loss": loss, **values}
        self.progress(f"Step {step + 1}, {fraction:.0%} done, loss {loss:.3f}")
        return stacked.sum()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), self.config.clip_norm)
        if skipped := not norm.isfinite():  # it would make every weight NaN
            optimizer.zero_grad()
        if self.logger is not None:
            self.logger.log_metrics(self._metrics | {"skipped": float(skipped)}, self.global_step)

    def on_train_batch_end(self, *_: Any) -> None:
        # All processes use the first one's clock, or they would stop at different steps.
        self.elapsed_seconds = self.trainer.strategy.broadcast(time.monotonic() - self._start_time)
        self.trainer.should_stop |= self.completed_fraction >= 1

    def validation_step(self, batch_index: int) -> None:
        """Score the same patches at every validation."""
        assert self.validation is not None
        shape, rng = self.config.get_batch_shape(0), np.random.default_rng(batch_index)
        with torch.autocast(self.device.type, enabled=False):
            batch = self.validation.build_batch(*shape, rng, self.device)
        terms = self.validation.compute_loss(self.network, batch.tensors)
        self.log("validation_loss", sum(terms.values()), batch_size=1, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["seconds"] = self.elapsed_seconds

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.elapsed_seconds = checkpoint["seconds"]

    def configure_optimizers(self) -> Any:
        return create_optimizer(self.network, self.config)
