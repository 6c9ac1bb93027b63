import pickle
import zipfile

import nibabel
import numpy as np
import pytest
import torch

from twin.core.errors import TwinError
from twin.observers.preprocessing.deepbet.archive import read_parameters
from twin.observers.preprocessing.deepbet.inference import predict_brain_mask
from twin.observers.preprocessing.deepbet.network import load_network

requires_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "load"), reason="deepbet, the oracle, calls torch.jit.load"
)


@pytest.fixture(scope="module")
def reference_extractor():
    from deepbet import BrainExtraction

    return BrainExtraction(no_gpu=True)


@requires_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["model", "bbox_model"])
def test_network_equals_torchscript_model(reference_extractor, name):
    image = torch.rand((1, 1, 64, 32, 96), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = getattr(reference_extractor, name)(image)[:, 1]
        torch.testing.assert_close(load_network(f"{name}.pt")(image), expected)


@requires_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_mask_of_real_head_equals_deepbet_mask(reference_extractor, real_data, monkeypatch):
    image = nibabel.as_closest_canonical(nibabel.load(next(real_data.glob("head/*"))))
    head = image.get_fdata(dtype=np.float32).copy()
    expected = reference_extractor.postprocess(reference_extractor.run_model(head) > 0.5)
    monkeypatch.delattr(torch.jit, "load")
    load_network.cache_clear()
    assert expected.any()
    assert np.array_equal(predict_brain_mask(head), expected)


def test_constant_image_gives_empty_mask():
    mask = predict_brain_mask(np.ones((20, 30, 40)))
    assert (mask.shape, mask.any()) == ((20, 30, 40), False)


def test_read_parameters_rejects_other_globals(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(print))
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.print is not allowed"):
        read_parameters(tmp_path / "model.pt")


def test_missing_weights_raise_with_reinstall_command():
    with pytest.raises(TwinError, match=r"absent\.pt.*--force-reinstall"):
        load_network("absent.pt")
