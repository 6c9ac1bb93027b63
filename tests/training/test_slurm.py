"""Training under the environment variables that sbatch and srun set, on the loopback interface."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from twin.core import InputError
from twin.training.slurm import select_cluster_environment

# What `sbatch --ntasks=4` gives its script.
ALLOCATION = {
    "SLURM_JOB_ID": "1234",
    "SLURM_JOB_NAME": "train",
    "SLURM_NODELIST": "127.0.0.1",
    "SLURM_NNODES": "1",
    "SLURM_NTASKS": "4",
    "SLURM_NODEID": "0",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
TRAINING_PROGRAM = """
import sys
from pathlib import Path

import torch

from twin.core.progress import ignore_progress
from twin.training.batches import Batch
from twin.training.lightning_module import TrainingModule
from twin.training.trainer import DeviceConfig, fit_module
from twin.training.config import TrainingConfig


class Task:
    def build_batch(self, patches, size, rng, device):
        return Batch((torch.ones(patches, size),), ("case",))

    def compute_loss(self, network, batch):
        is_distributed = torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if is_distributed else 0
        torch.save(torch.distributed.get_world_size() if is_distributed else 1, f"rank-{rank}.pt")
        return {"error": network(batch[0]).float().square().mean()}


recipe = TrainingConfig(
    steps=2, optimiser="muon", learning_rate=0.01, weight_decay=0, clip_norm=1, patches=2,
    patch_size=16,
)
module = TrainingModule(torch.nn.Linear(16, 16), Task(), None, recipe, ignore_progress)
assert fit_module(module, Path("run"), DeviceConfig(*map(int, sys.argv[1:]))) == 2
"""


def run_training(directory, devices, nodes, task_environments):
    """Start one process for each environment. Return the world size that each rank saw."""
    (directory / "train.py").write_text(TRAINING_PROGRAM)
    with socket.create_server(("127.0.0.1", 0)) as server:
        network = {"MASTER_PORT": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "train.py", str(devices), str(nodes)]
    processes = [
        subprocess.Popen(command, cwd=directory, env=os.environ | ALLOCATION | network | variables)
        for variables in task_environments
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [torch.load(path) for path in sorted(directory.glob("rank-*.pt"))]


def set_environment(monkeypatch, **variables):
    monkeypatch.setattr(os, "environ", os.environ | ALLOCATION | variables)


@pytest.mark.parametrize("devices", [1, 2])
def test_training_in_allocation_without_srun_starts_own_processes(tmp_path, devices):
    assert run_training(tmp_path, devices, 1, [{}]) == [devices] * devices


def test_srun_tasks_on_two_nodes_join_one_process_group(tmp_path):
    step = {"SLURM_NNODES": "2", "SLURM_NTASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    tasks = [step | {"SLURM_NODEID": rank, "SLURM_PROCID": rank} for rank in "01"]
    assert run_training(tmp_path, 1, 2, tasks) == [2, 2]


@pytest.mark.parametrize(
    ("devices", "nodes", "variables", "is_launched_by_srun"),
    [
        (4, 1, {"SLURM_STEP_TASKS_PER_NODE": "4"}, True),
        (2, 2, {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}, True),
        (4, 1, {"SLURM_STEP_TASKS_PER_NODE": "1"}, False),
        (1, 1, {"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_PTY_PORT": "1"}, False),
        (4, 2, {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "NODE_RANK": "1"}, False),
    ],
)
def test_launcher_follows_step_layout(monkeypatch, devices, nodes, variables, is_launched_by_srun):
    set_environment(monkeypatch, **variables)
    environment = select_cluster_environment(devices, nodes)
    assert environment.creates_processes_externally == is_launched_by_srun


@pytest.mark.parametrize(("nodes", "variables"), [(1, {"SLURM_STEP_TASKS_PER_NODE": "4"}), (2, {})])
def test_mismatched_step_layout_raises_with_srun_command(monkeypatch, nodes, variables):
    set_environment(monkeypatch, **variables)
    with pytest.raises(InputError, match=f"srun --nodes={nodes} --ntasks={nodes} "):
        select_cluster_environment(1, nodes)
