"""Distinguish a launch by `srun` from a command that only runs inside a SLURM allocation."""

import os

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from twin.core.errors import InputError


def select_cluster_environment(devices: int, nodes: int) -> ClusterEnvironment | None:
    """Return the environment for `devices` processes on each of `nodes`. None leaves the default.

    Lightning assumes that `srun` started every process whenever SLURM_NTASKS is set, but `sbatch`
    and `salloc` set it too. Only `srun` sets SLURM_STEP_TASKS_PER_NODE. Raises `InputError` if the
    tasks would overwrite one another's output, or wait for processes that nothing starts.
    """
    if not SLURMEnvironment.detect() or TorchElasticEnvironment.detect():
        return None
    step_layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1")
    expected_layout = f"{devices}(x{nodes})" if nodes > 1 else str(devices)
    if step_layout == expected_layout != "1":
        # Lightning requires this variable, which `srun --ntasks` leaves unset.
        os.environ["SLURM_NTASKS_PER_NODE"] = str(devices)
        return SLURMEnvironment()
    # `srun --pty` gives a terminal to one task, whatever the layout.
    is_single_task = step_layout == "1" or "SLURM_PTY_PORT" in os.environ
    if (is_single_task and nodes == 1) or "NODE_RANK" in os.environ:
        return LightningEnvironment()
    raise InputError(
        f"--devices {devices} --nodes {nodes} needs SLURM_STEP_TASKS_PER_NODE={expected_layout}; "
        f"got {step_layout}. Launch with: srun --nodes={nodes} --ntasks={devices * nodes} "
        f"--ntasks-per-node={devices} twin train ..."
    )
