"""Run the Lightning trainer, with checkpoints and early stopping, and plot its losses."""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning
import pandas as pd
import torch
from lightning.pytorch.callbacks import Callback, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure

from twin.networks.runtime import has_fast_bfloat16, select_device
from twin.training.lightning_module import TrainingModule
from twin.training.slurm import select_cluster_environment

CHECKPOINT_INTERVAL_STEPS = 200


@dataclass(frozen=True)
class DeviceConfig:
    """The process count per node, and the node count. Each process takes its own full batch."""

    devices: int = 1
    nodes: int = 1


def fit_module(
    module: TrainingModule, run_directory: Path, machines: DeviceConfig = DeviceConfig()
) -> int:
    """Train in place, and return the step count. A run saved in `run_directory` is resumed.

    With several devices, Lightning starts this program again for each. Those processes exit here.
    """
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    device, recipe = select_device(), module.config
    last, best = run_directory / "last.ckpt", run_directory / "best.ckpt"
    callbacks: list[Callback] = [
        ModelCheckpoint(
            run_directory,
            last.stem,
            every_n_train_steps=CHECKPOINT_INTERVAL_STEPS,
            enable_version_counter=False,
        )
    ]
    if module.validation and recipe.patience:
        callbacks += [
            EarlyStopping("validation_loss", patience=recipe.patience, strict=False),
            ModelCheckpoint(
                run_directory, best.stem, "validation_loss", enable_version_counter=False
            ),
        ]
    is_single_process = machines == DeviceConfig()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=[device.index]
            if is_single_process and device.index is not None
            else machines.devices,
            num_nodes=machines.nodes,
            plugins=select_cluster_environment(machines.devices, machines.nodes),
            # Under SLURM, Lightning resumes from any requeue checkpoint in this directory.
            default_root_dir=run_directory,
            # A batch of first visits leaves PGSMT's alignment unused.
            strategy="auto" if is_single_process else "ddp_find_unused_parameters_true",
            precision="bf16-mixed" if has_fast_bfloat16(device) else "32-true",
            max_steps=recipe.steps,
            val_check_interval=recipe.validate_every,
            check_val_every_n_epoch=None,
            limit_val_batches=None if module.validation else 0,
            num_sanity_val_steps=0,
            logger=CSVLogger(run_directory, name="curves"),
            log_every_n_steps=1,
            callbacks=callbacks,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, ckpt_path=last if last.exists() else None, weights_only=True)
    if not trainer.is_global_zero:
        raise SystemExit(0)
    if best.exists():
        module.load_state_dict(torch.load(best, "cpu", weights_only=True)["state_dict"])
    return trainer.global_step


def plot_loss_curves(run_directory: Path) -> None:
    """Write curves.png from the run's logs. Where a resumed run repeats steps, its log wins."""
    logs = sorted(run_directory.glob("curves/*/metrics.csv"), key=lambda path: path.stat().st_mtime)
    table = pd.concat(map(pd.read_csv, logs)).groupby("step").last()
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Step", "ylabel": "Loss", "yscale": "log"})
    axes.plot(table["loss"].rolling(len(table) // 40 + 1, min_periods=1).mean(), label="training")
    if "validation_loss" in table:
        axes.plot(table["validation_loss"].dropna(), marker="o", label="validation")
    axes.legend()
    figure.savefig(run_directory / "curves.png", dpi=120)
