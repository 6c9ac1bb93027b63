import multiprocessing
import tarfile
from pathlib import Path

import numpy as np
import pytest

from twin.stores.zarr.timeline import Timeline


@pytest.fixture
def timeline(tmp_path):
    """A twin with no commit, in an empty store."""
    (tmp_path / "store").mkdir()
    return Timeline(tmp_path / "store" / "patient042.zarr")


@pytest.fixture
def labels():
    """A label map whose tumour spans two chunks."""
    labels = np.zeros((70, 9, 8), dtype=np.uint8)
    labels[60:68, 2:5, 3:6] = np.random.default_rng(0).integers(1, 5, (8, 3, 3))
    return labels


@pytest.fixture
def committed_timeline(timeline, labels):
    """A twin with one visit."""
    with timeline.begin_transaction() as transaction:
        transaction.write_group("visits/old", {"labels": labels}, {"volume_ml": 12.5})
        transaction.commit_index({"day": 180}, ["visits/old"])
    return timeline


@pytest.fixture
def read_store_files(timeline):
    """A function that maps each path in the store to its bytes, or to None for a directory."""
    store = timeline.path.parent
    return lambda: {
        path.relative_to(store).as_posix(): path.read_bytes() if path.is_file() else None
        for path in store.rglob("*")
    }


@pytest.fixture
def start_process():
    """A function that runs `target(*arguments)` in a forked process, killed at teardown."""
    processes = []

    def fork_process(target, *arguments):
        processes.append(multiprocessing.get_context("fork").Process(target=target, args=arguments))
        processes[-1].start()
        return processes[-1]

    yield fork_process
    for process in processes:
        process.kill()
        process.join()


@pytest.fixture
def extract_store(tmp_path):
    """Return a function that extracts a released store's archive, and returns its directory."""

    def extract_archive(archive_name):
        with tarfile.open(Path(__file__).with_name(archive_name)) as archive:
            archive.extractall(tmp_path, filter="data")
        return tmp_path / "twins"

    return extract_archive
