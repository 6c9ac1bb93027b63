import argparse
import ast
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from twin.core.errors import InputError
from twin.forecasters.segmamba.network import SEGMAMBA_PRESETS, SegMamba, SegMambaConfig
from twin.forecasters.segmamba.public_checkpoint import load_public_checkpoint, to_public_key


@pytest.fixture
def reference_directory():
    if "TWIN_TEST_REFERENCE" not in os.environ:
        pytest.skip("set TWIN_TEST_REFERENCE to the directory of the public network's outputs")
    return Path(os.environ["TWIN_TEST_REFERENCE"])


def sample_seeded_tensor(name, shape):
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.from_numpy(generator.standard_normal(shape).astype("float32"))


def test_paper_preset_matches_public_network_outputs(reference_directory, tmp_path):
    tensors = {}
    for line in (reference_directory / "segmamba_keys.tsv").read_text().splitlines():
        key, shape = line.split("\t")
        z = sample_seeded_tensor(key, ast.literal_eval(shape))
        tensors[key] = 0.5 * z if z.ndim == 1 else z / z[0].numel() ** 0.5
    path = tmp_path / "public.pt"
    torch.save(tensors, path)
    network = load_public_checkpoint(path)
    path.unlink()  # 270 MB

    probes = {
        "vit.gscs.0": (network.stages[0].convolution, 8),
        "vit.stages.0.0": (network.stages[0].layers[0], 8),
        "vit.stages.3": (network.stages[3], 2),
        "output": (network, 4),
    }
    outputs = {}
    for layer, _ in probes.values():
        layer.register_forward_hook(lambda layer, _, y: outputs.update({layer: y[0]}))
    with torch.inference_mode():
        network(sample_seeded_tensor("input", (1, 7, 64, 64, 64)))
    with np.load(reference_directory / "segmamba_outputs.npz") as expected:
        for name, (layer, stride) in probes.items():
            actual = outputs[layer][:, ::stride, ::stride, ::stride]
            np.testing.assert_allclose(actual, expected[name], atol=1e-3, rtol=0, err_msg=name)


@pytest.fixture
def original_network(monkeypatch):
    """A narrow replacement for the `paper` preset, with the same keys and smaller tensors."""
    monkeypatch.setitem(
        SEGMAMBA_PRESETS, "paper", SegMambaConfig(widths=(2, 3, 4, 5), bottleneck_width=6)
    )
    network = SegMamba(SEGMAMBA_PRESETS["paper"])
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    return network


@pytest.fixture
def tensors(original_network):
    return {to_public_key(key): tensor for key, tensor in original_network.state_dict().items()}


def save_checkpoint(content, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return path


@pytest.mark.parametrize(
    ("name", "wrapper", "prefix"),
    [
        ("bare.pt", None, ""),
        ("parallel.pth", None, "module."),
        ("wrapped.pt", "module", ""),
        ("training.pth", "model_state_dict", "module."),
        ("lightning.ckpt", "state_dict", "model._orig_mod."),
        ("bare.safetensors", None, ""),
        ("parallel.safetensors", None, "module."),
    ],
)
def test_common_checkpoint_layouts_load(original_network, tensors, tmp_path, name, wrapper, prefix):
    content = {prefix + key: tensor for key, tensor in tensors.items()}
    if wrapper:
        content = {wrapper: content, "epoch": 3, "best_loss": torch.tensor(0.1)}
    network = load_public_checkpoint(save_checkpoint(content, tmp_path / name))
    torch.testing.assert_close(network.state_dict(), original_network.state_dict(), atol=0, rtol=0)
    assert not network.training


def test_half_precision_weights_load_as_float32(original_network, tensors, tmp_path):
    path = save_checkpoint(
        {key: tensor.half() for key, tensor in tensors.items()}, tmp_path / "half.pt"
    )
    loaded = load_public_checkpoint(path).state_dict()
    torch.testing.assert_close(loaded, original_network.state_dict(), atol=1e-3, rtol=1e-3)


def get_load_error_message(path):
    with pytest.raises(InputError) as caught:
        load_public_checkpoint(path)
    message = str(caught.value)
    assert str(path) in message and "\n" not in message
    return message


def test_one_error_reports_every_kind_of_invalid_tensor(tensors, tmp_path):
    del tensors["vit.stages.2.1.mamba.A_s_log"]
    tensors["extra.weight"] = torch.zeros(1)
    tensors["out.conv.conv.bias"] = torch.zeros(4)
    tensors["vit.gscs.0.proj.bias"][0] = torch.nan
    message = get_load_error_message(save_checkpoint(tensors, tmp_path / "wrong.pt"))
    assert "1 missing (vit.stages.2.1.mamba.A_s_log)" in message
    assert "1 unexpected (extra.weight)" in message
    assert "1 with the wrong shape (out.conv.conv.bias has shape (4,); expected (2,))" in message
    assert "1 not finite (vit.gscs.0.proj.bias)" in message


def test_checkpoint_of_other_network_raises_short_error(original_network, tmp_path):
    message = get_load_error_message(
        save_checkpoint(torch.nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    )
    assert "291 missing" in message and message.count("conv") < 5


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("retained_fraction", [0, 0.5])
def test_truncated_file_raises_input_error(tensors, tmp_path, suffix, retained_fraction):
    path = save_checkpoint(tensors, tmp_path / f"cut{suffix}")
    os.truncate(path, int(retained_fraction * path.stat().st_size))
    assert "cannot be read" in get_load_error_message(path)


def test_pickled_objects_are_not_loaded(tensors, tmp_path):
    path = save_checkpoint(
        {"state_dict": tensors, "args": argparse.Namespace()}, tmp_path / "objects.pt"
    )
    assert "unsafe" in get_load_error_message(path)


@pytest.mark.parametrize("content", [[torch.zeros(1)], {"epoch": 3}])
def test_file_without_state_dict_raises_input_error(tmp_path, content):
    assert "no state dict" in get_load_error_message(
        save_checkpoint(content, tmp_path / "empty.pt")
    )


def test_missing_file_or_unsupported_suffix_raises_input_error(tmp_path):
    assert "not a file" in get_load_error_message(tmp_path / "absent.pt")
    assert ".safetensors" in get_load_error_message(tmp_path / "scan.nii.gz")
