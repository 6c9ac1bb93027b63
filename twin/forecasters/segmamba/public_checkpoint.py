"""Load a checkpoint of the public SegMamba implementation into the `paper` preset."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from twin.core.errors import InputError
from twin.forecasters.segmamba.network import SEGMAMBA_PRESETS, STAGE_COUNT, SegMamba

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module", "network", "net")
# DataParallel, Lightning and torch.compile add these prefixes to every key.
WRAPPER_PREFIXES = ("module.", "model.", "_orig_mod.")


def load_public_checkpoint(path: str | Path) -> SegMamba:
    """Return the `paper` network on the CPU, in evaluation mode, with every weight from `path`.

    Raises:
        InputError: The file is missing or unreadable, or its tensors do not match the network.
    """
    path = Path(path)
    tensors = _extract_state_dict(path, _read_checkpoint_file(path))
    network = SegMamba(SEGMAMBA_PRESETS["paper"])
    state_dict = network.state_dict()
    keys_by_public_key = {to_public_key(key): key for key in state_dict}
    _validate_state_dict(
        path,
        tensors,
        {public_key: state_dict[key].shape for public_key, key in keys_by_public_key.items()},
    )
    network.load_state_dict(
        {key: tensors[public_key] for public_key, key in keys_by_public_key.items()}
    )
    return network.eval()


def to_public_key(key: str) -> str:
    """Return the public implementation's state dict key for `key` of the `paper` preset."""
    if key in _PUBLIC_NAMES:
        return _PUBLIC_NAMES[key]
    layer, _, tensor = key.rpartition(".")
    return f"{_PUBLIC_NAMES[layer]}.{tensor}"


def _build_public_name_map() -> dict[str, str]:
    """Return the map from this package's layer and parameter names to the public names."""
    names = {
        "head": "out.conv.conv",
        **_map_block_names("input_skip", "encoder1.layer"),
        **_map_block_names("refine", "decoder1.layer"),
    }
    for i in range(STAGE_COUNT):
        decoder = f"decoder{STAGE_COUNT + 1 - i}"
        # Every downsampling convolution but the first follows a norm.
        local_name, public_name = ("downsample.1", f"{i}.1") if i else ("downsample", "0.0")
        names |= {
            f"stages.{i}.{local_name}": f"vit.downsample_layers.{public_name}",
            f"stages.{i}.convolution.spatial.0.0": f"vit.gscs.{i}.proj",
            f"stages.{i}.convolution.spatial.1.0": f"vit.gscs.{i}.proj2",
            f"stages.{i}.convolution.pointwise.0": f"vit.gscs.{i}.proj3",
            f"stages.{i}.convolution.merge.0": f"vit.gscs.{i}.proj4",
            f"skips.{i}.expand": f"vit.mlps.{i}.fc1",
            f"skips.{i}.project": f"vit.mlps.{i}.fc2",
            **_map_block_names(f"skips.{i}.block", f"encoder{i + 2}.layer"),
            f"decoder.{i}.upsample": f"{decoder}.transp_conv.conv",
            **_map_block_names(f"decoder.{i}.merge", f"{decoder}.conv_block"),
        }
        for j in range(SEGMAMBA_PRESETS["paper"].layers_per_stage):
            names |= _map_mamba_names(f"stages.{i}.layers.{j}", f"vit.stages.{i}.{j}")
    return names


def _map_block_names(local_name: str, public_name: str) -> dict[str, str]:
    return {
        f"{local_name}.conv1": f"{public_name}.conv1.conv",
        f"{local_name}.conv2": f"{public_name}.conv2.conv",
        f"{local_name}.shortcut.0": f"{public_name}.conv3.conv",
    }


def _map_mamba_names(local_name: str, public_name: str) -> dict[str, str]:
    names = {
        f"{local_name}.norm": f"{public_name}.norm",
        f"{local_name}.expand": f"{public_name}.mamba.in_proj",
        f"{local_name}.project": f"{public_name}.mamba.out_proj",
    }
    for direction, suffix in {"forwards": "", "backwards": "_b", "across": "_s"}.items():
        names |= {
            f"{local_name}.{direction}.conv": f"{public_name}.mamba.conv1d{suffix}",
            f"{local_name}.{direction}.select": f"{public_name}.mamba.x_proj{suffix}",
            f"{local_name}.{direction}.step": f"{public_name}.mamba.dt_proj{suffix}",
            f"{local_name}.{direction}.step_bias": f"{public_name}.mamba.dt_proj{suffix}.bias",
            f"{local_name}.{direction}.A_log": f"{public_name}.mamba.A{suffix}_log",
            f"{local_name}.{direction}.D": f"{public_name}.mamba.D{suffix}",
        }
    return names


_PUBLIC_NAMES = _build_public_name_map()


def _read_checkpoint_file(path: Path) -> object:
    if path.suffix.lower() not in (*TORCH_SUFFIXES, ".safetensors"):
        raise InputError(
            f"{path} has the unsupported checkpoint suffix {path.suffix!r}. "
            f"Pass a {', '.join(TORCH_SUFFIXES)} or .safetensors file."
        )
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path of the checkpoint.")
    try:
        if path.suffix.lower() in TORCH_SUFFIXES:
            return torch.load(path, map_location="cpu", weights_only=True)
        return load_file(path)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is corrupt, or contains Python objects that are unsafe to load. "
            "Save only the weights, with torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # The parsers raise many exception types for a corrupt file.
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise InputError(f"{path} cannot be read ({cause}). Copy or download it again.") from error


def _extract_state_dict(path: Path, content: object) -> dict[str, Tensor]:
    """Return the state dict in `content`, without training wrappers or key prefixes."""
    if isinstance(content, Mapping):
        for key in WRAPPER_KEYS:
            if isinstance(content.get(key), Mapping):
                return _extract_state_dict(path, content[key])
        tensors = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
        if tensors:
            return _strip_prefixes(tensors)
    raise InputError(
        f"{path} contains no state dict. Save one at the top level, or under one of these keys: "
        f"{', '.join(WRAPPER_KEYS)}."
    )


def _strip_prefixes(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for prefix in WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in tensors):
            return _strip_prefixes({key.removeprefix(prefix): x for key, x in tensors.items()})
    return tensors


def _validate_state_dict(
    path: Path, tensors: dict[str, Tensor], shapes: dict[str, torch.Size]
) -> None:
    matched = {key: tensor for key, tensor in tensors.items() if key in shapes}
    keys_by_problem = {
        "missing": [key for key in shapes if key not in tensors],
        "unexpected": [key for key in tensors if key not in shapes],
        "with the wrong shape": [
            f"{key} has shape {tuple(tensor.shape)}; expected {tuple(shapes[key])}"
            for key, tensor in matched.items()
            if tensor.shape != shapes[key]
        ],
        "not finite": [key for key, tensor in matched.items() if not tensor.isfinite().all()],
    }
    problems = [
        f"{len(keys)} {problem} ({keys[0]}{', ...' if len(keys) > 1 else ''})"
        for problem, keys in keys_by_problem.items()
        if keys
    ]
    if problems:
        config = SEGMAMBA_PRESETS["paper"]
        raise InputError(
            f"The tensors in {path} do not match SegMamba: {'; '.join(problems)}. Pass a "
            f"checkpoint of the public network with in_channels={config.in_channels} and "
            f"out_channels={config.out_channels}."
        )
