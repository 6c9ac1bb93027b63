"""Read the parameters of a TorchScript archive without TorchScript.

The archive is a zip file: `data.pkl` holds the module tree, and `data/<key>` each tensor's bytes.
No code in it is imported or executed.
"""

import io
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch


def read_parameters(archive_path: Path) -> dict[str, torch.Tensor]:
    """Return the archive's float32 tensors by dotted name, in `state_dict` order."""
    with zipfile.ZipFile(archive_path) as archive:
        (root_directory,) = zipfile.Path(archive).iterdir()
        return dict(_iterate_tensors(_RestrictedUnpickler(root_directory).load()))


class _ModuleStub:
    """Receives the attributes of a pickled script module."""


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, root_directory: zipfile.Path) -> None:
        super().__init__(io.BytesIO((root_directory / "data.pkl").read_bytes()))
        self._storage_directory = root_directory / "data"

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":
            return _ModuleStub
        match module, name:
            case "torch._utils", "_rebuild_tensor_v2":
                return _create_tensor_view
            case "torch", "FloatStorage":
                return np.dtype("<f4")
            case "collections", "OrderedDict":
                return dict
        raise pickle.UnpicklingError(f"global {module}.{name} is not allowed")

    def persistent_load(self, persistent_id: tuple[Any, ...]) -> torch.Tensor:
        _, dtype, key, *_ = persistent_id
        storage = np.frombuffer((self._storage_directory / key).read_bytes(), dtype)
        return torch.from_numpy(storage.astype(np.float32))


def _create_tensor_view(
    storage: torch.Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> torch.Tensor:
    return storage.as_strided(shape, strides, offset)


def _iterate_tensors(module: _ModuleStub, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor):
            yield prefix + name, value
        elif isinstance(value, _ModuleStub):
            yield from _iterate_tensors(value, f"{prefix}{name}.")
