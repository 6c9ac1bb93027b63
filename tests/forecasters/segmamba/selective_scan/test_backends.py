import math
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from twin.forecasters.segmamba import selective_scan as scan_package
from twin.forecasters.segmamba.selective_scan import cpu, select_backend, selective_scan
from twin.forecasters.segmamba.selective_scan.chunked import run_chunked_scan
from twin.forecasters.segmamba.selective_scan.cpu import run_numba_scan
from twin.forecasters.segmamba.selective_scan.cuda import is_mamba_ssm_usable, run_mamba_ssm_scan
from twin.forecasters.segmamba.selective_scan.reference import ScanOperands, run_reference_scan

CPU = torch.device("cpu")
parametrize_backends = pytest.mark.parametrize(
    "backend",
    [run_numba_scan, partial(run_chunked_scan, chunk_length=24)],
    ids=["numba", "chunked"],
)


def sample_operands(batch=2, length=70, channels=20, states=16, seed=0):
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    return ScanOperands(
        u=normal(batch, length, channels),
        delta=normal(batch, length, channels),
        A=-normal(channels, states).exp(),
        B=normal(batch, length, states),
        C=normal(batch, length, states),
        D=normal(channels),
        delta_bias=normal(channels) - 2,
    )


def compute_output_and_gradients(backend, operands, dtype_or_device=torch.float32):
    leaves = ScanOperands(*(x.detach().to(dtype_or_device).requires_grad_() for x in operands))
    y = backend(leaves)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [x.detach().cpu().double() for x in (y, *torch.autograd.grad(y, leaves, weights))]


def assert_matches_reference(backend, operands, dtype_or_device=torch.float32):
    actual = compute_output_and_gradients(backend, operands, dtype_or_device)
    expected = compute_output_and_gradients(run_reference_scan, operands, torch.float64)
    for name, actual_tensor, expected_tensor in zip(
        ("y", *operands._fields), actual, expected, strict=True
    ):
        assert actual_tensor.shape == expected_tensor.shape, name
        assert (
            actual_tensor - expected_tensor
        ).abs().max() <= 1e-4 * expected_tensor.abs().max() + 1e-12, name


def test_reference_scan_matches_hand_computed_example():
    def make_sequence(*values):
        return torch.tensor(values).view(1, -1, 1)

    # The step is 2, so the state halves: h = 6, 3 + 4 = 7, 3.5 + 0.
    operands = ScanOperands(
        u=make_sequence(3.0, 1.0, 0.0),
        delta=make_sequence(1.0, 1.0, 1.0),
        A=torch.tensor([[-math.log(2) / 2]]),
        B=make_sequence(1.0, 2.0, 5.0),
        C=make_sequence(1.0, -1.0, 2.0),
        D=torch.tensor([10.0]),
        delta_bias=torch.tensor([math.log(math.expm1(2)) - 1]),
    )
    torch.testing.assert_close(run_reference_scan(operands), make_sequence(36.0, 3.0, 7.0))


@parametrize_backends
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    batch=st.integers(1, 3),
    length=st.sampled_from([1, 2, 7, 24, 25, 63, 64, 65, 128, 131]),
    channels=st.sampled_from([1, 5, 16, 17, 48]),
    states=st.sampled_from([1, 3, 16]),
    seed=st.integers(0, 1000),
)
def test_values_and_gradients_match_reference(backend, batch, length, channels, states, seed):
    assert_matches_reference(backend, sample_operands(batch, length, channels, states, seed))


@parametrize_backends
@pytest.mark.parametrize(("scale", "shift"), [(1, -15), (1, -200), (1, 30), (50, 0), (1e4, 0)])
def test_extreme_steps_match_reference(backend, scale, shift):
    operands = sample_operands()
    # D is zero so that the direct term cannot mask errors in small steps.
    delta, D = operands.delta * scale + shift, torch.zeros_like(operands.D)
    assert_matches_reference(backend, operands._replace(delta=delta, D=D))


@parametrize_backends
def test_slow_decay_over_long_sequence_matches_reference(backend):
    operands = sample_operands(batch=1, length=1500, channels=4, states=4)
    assert_matches_reference(backend, operands._replace(A=operands.A * 1e-3))


@parametrize_backends
def test_strided_operands_match_reference(backend):
    operands = ScanOperands(
        *(x.mT.contiguous().mT if x.ndim > 1 else x for x in sample_operands(channels=16))
    )
    assert_matches_reference(backend, operands)


@parametrize_backends
@pytest.mark.parametrize("name", ["u", "delta"])
def test_nan_propagates_only_to_later_outputs_of_its_channel(backend, name):
    operands = sample_operands()
    getattr(operands, name)[1, 30, 2] = math.nan
    expected = torch.zeros_like(operands.u, dtype=torch.bool)
    expected[1, 30:, 2] = True
    assert torch.equal(backend(operands).isnan(), expected)


@parametrize_backends
def test_half_precision_is_scanned_in_float32(backend, monkeypatch):
    monkeypatch.setattr(scan_package, "select_backend", lambda device: backend)
    operands = ScanOperands(*(x.bfloat16() for x in sample_operands()))
    with torch.autocast("cpu", torch.bfloat16):
        y = selective_scan(operands)
    assert torch.equal(y, backend(ScanOperands(*(x.float() for x in operands))))


@pytest.mark.parametrize("name", ScanOperands._fields[1:])
def test_operand_with_wrong_shape_raises_value_error(name):
    operands = sample_operands()
    with pytest.raises(ValueError, match=f"^{name} must be"):
        selective_scan(operands._replace(**{name: getattr(operands, name)[:-1]}))


@parametrize_backends
def test_backward_does_not_save_every_state(backend):
    operands = ScanOperands(*(x.requires_grad_() for x in sample_operands(length=480, channels=32)))
    saved = {}

    def record_storage(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda x: x):
        backend(operands)
    all_states_bytes = operands.u.nbytes * operands.A.shape[1]
    assert sum(storage.nbytes() for storage in saved.values()) < all_states_bytes / 3


def set_thread_count(monkeypatch, count):
    monkeypatch.setattr(cpu, "MIN_VALUES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)


@pytest.mark.parametrize(("batch", "threads"), [(1, 2), (2, 2), (3, 2), (2, 3), (1, 8)])
def test_multithreaded_scan_matches_reference(monkeypatch, batch, threads):
    set_thread_count(monkeypatch, threads)
    assert_matches_reference(run_numba_scan, sample_operands(batch, channels=70))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_scan_uses_torch_thread_count(monkeypatch, threads):
    set_thread_count(monkeypatch, threads)
    barrier, thread_ids = threading.Barrier(threads, timeout=10), set()

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        barrier.wait()

    monkeypatch.setattr(cpu, "scan_forward", record_thread)
    run_numba_scan(sample_operands(batch=5, channels=96))
    assert len(thread_ids) == threads


def test_concurrent_calls_match_sequential_results(monkeypatch):
    set_thread_count(monkeypatch, 2)
    operand_sets = [sample_operands(length=2000, channels=32, seed=seed) for seed in range(6)]
    run_scan = partial(compute_output_and_gradients, run_numba_scan)
    with ThreadPoolExecutor(3) as pool:
        concurrent_results = list(pool.map(run_scan, operand_sets))
    torch.testing.assert_close(
        concurrent_results, [run_scan(x) for x in operand_sets], atol=0, rtol=0
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_scan_works_in_process_forked_after_threaded_scan(monkeypatch):
    set_thread_count(monkeypatch, 2)
    operands = sample_operands()
    expected = run_numba_scan(operands)

    def assert_scan_matches():
        torch.set_num_threads(1)  # As a DataLoader's workers do: torch's own pool cannot fork.
        assert torch.equal(run_numba_scan(operands), expected)

    worker = multiprocessing.get_context("fork").Process(target=assert_scan_matches, daemon=True)
    worker.start()
    worker.join(timeout=30)
    assert worker.exitcode == 0


SUBPROCESS_SCRIPT = """
import torch
from twin.forecasters.segmamba.selective_scan import ScanOperands, selective_scan
from twin.forecasters.segmamba.selective_scan.kernels import scan_forward

x, zero = torch.ones(1, 1, 1), torch.zeros(1)
y = selective_scan(ScanOperands(x, 30 * x, -x[0], x, x, zero, zero))
print(round(y.item()), len(scan_forward.stats.cache_hits))
"""


def count_cache_hits_in_subprocess(**environment):
    command = [sys.executable, "-c", SUBPROCESS_SCRIPT]
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    y, cache_hits = map(int, output.split())
    assert y == 30
    return cache_hits


def test_new_process_loads_kernel_from_cache():
    run_numba_scan(sample_operands())
    assert count_cache_hits_in_subprocess() == 1


def test_scan_runs_without_writable_cache_directory(tmp_path):
    # Root ignores permissions, but no user can create a directory under a regular file.
    (tmp_path / "file").touch()
    hits = count_cache_hits_in_subprocess(
        NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator",
        NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"),
    )
    assert hits == 0


@pytest.fixture
def install_mamba_ssm(monkeypatch):
    def install_module(function):
        package = SimpleNamespace(__spec__=ModuleSpec("mamba_ssm", None))
        interface = SimpleNamespace(selective_scan_fn=function)
        monkeypatch.setitem(sys.modules, "mamba_ssm", package)
        monkeypatch.setitem(sys.modules, "mamba_ssm.ops.selective_scan_interface", interface)

    is_mamba_ssm_usable.cache_clear()
    yield install_module
    is_mamba_ssm_usable.cache_clear()


def fake_selective_scan(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
    """Mimic mamba-ssm's signature and its (batch, channels or states, length) layout."""
    assert delta_softplus and z is None
    assert u.shape[1] == len(A) and B.shape[1] == A.shape[1]
    return run_reference_scan(ScanOperands(u.mT, delta.mT, A, B.mT, C.mT, D, delta_bias)).mT


def test_mamba_ssm_receives_channels_first_operands(install_mamba_ssm):
    install_mamba_ssm(fake_selective_scan)
    assert is_mamba_ssm_usable(CPU)
    assert_matches_reference(run_mamba_ssm_scan, sample_operands())


def raise_kernel_error(*arguments, **options):
    raise RuntimeError("no kernel image is available")


def return_zeros(u, *arguments, **options):
    return torch.zeros_like(u)


@pytest.mark.parametrize("scan_function", [raise_kernel_error, return_zeros])
def test_broken_mamba_ssm_warns_and_is_not_used(install_mamba_ssm, scan_function):
    install_mamba_ssm(scan_function)
    with pytest.warns(UserWarning, match="reinstall mamba-ssm"):
        assert not is_mamba_ssm_usable(CPU)


@pytest.mark.filterwarnings("error")
def test_missing_mamba_ssm_does_not_warn(install_mamba_ssm, monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm", None)
    assert not is_mamba_ssm_usable(CPU)


@pytest.mark.parametrize(
    ("device", "is_usable", "expected"),
    [
        ("cpu", True, run_numba_scan),
        ("cuda", True, run_mamba_ssm_scan),
        ("cuda", False, run_chunked_scan),
        ("mps", True, run_chunked_scan),
    ],
)
def test_backend_is_selected_by_device(monkeypatch, device, is_usable, expected):
    monkeypatch.setattr(scan_package, "is_mamba_ssm_usable", lambda device: is_usable)
    assert select_backend(torch.device(device)) is expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("backend", [run_mamba_ssm_scan, run_chunked_scan, selective_scan])
def test_backend_matches_reference_on_cuda(backend):
    if backend is run_mamba_ssm_scan:
        pytest.importorskip("mamba_ssm")
    assert_matches_reference(
        backend, sample_operands(length=2051), dtype_or_device=torch.device("cuda")
    )
