"""Fault injection at each file operation of a writer: SIGKILL, KeyboardInterrupt and ENOSPC.

Python's audit events report the file operations, so the store needs no test hooks.
"""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys

import numpy as np
import pytest
from phantoms import make_lesion_labels, write_session

from twin import Twin
from twin.core.errors import InputError, StoreError
from twin.stores.catalog import list_patients
from twin.stores.zarr.timeline import Timeline

WRITE_EVENTS = {"open", "os.mkdir", "os.rename", "os.fsync"}
DELETE_EVENTS = {"os.remove", "os.rmdir"}
EXIT_NO_FAULT, EXIT_FAULT_RAISED, EXIT_FAULT_SUPPRESSED = 0, 10, 11
NEW_VALUES = np.arange(5)


def add_visit(timeline):
    with timeline.begin_transaction() as transaction:
        if "visits/new" not in transaction:
            transaction.write_group("visits/new", {"values": NEW_VALUES}, {})
        transaction.commit_index({"day": 270}, ["visits/new"])


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_interrupt():
    raise KeyboardInterrupt


def raise_disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def run_with_fault(operation, timeline, inject_fault, events, fault_step):
    """Run `operation` in a child, with a fault before `fault_step`, and exit with the outcome."""
    step_count = 0

    def audit_hook(event, arguments):
        nonlocal step_count
        is_reading = event == "open" and not arguments[2] & os.O_CREAT
        if event in events and not is_reading:
            step_count += 1
            if step_count == fault_step:
                inject_fault()

    os.fsync = lambda descriptor: sys.audit("os.fsync")  # Python has no such event of its own
    sys.addaudithook(audit_hook)
    try:
        operation(timeline)
    except KeyboardInterrupt:
        os._exit(EXIT_FAULT_RAISED)
    except StoreError as error:
        assert "No space left on device. Free some space" in str(error)
        os._exit(EXIT_FAULT_RAISED)
    os._exit(EXIT_NO_FAULT if step_count < fault_step else EXIT_FAULT_SUPPRESSED)


@pytest.fixture
def inject_fault_at_each_step(timeline, tmp_path, start_process):
    """A generator function of the exit codes for a fault at each step, from the same store."""
    add_visit(Timeline(tmp_path / "warm.zarr"))  # so that no child has to import zarr

    def iterate_exit_codes(operation, inject_fault, events=WRITE_EVENTS | DELETE_EVENTS):
        store = timeline.path.parent
        initial_store = shutil.copytree(store, tmp_path / "start")
        for fault_step in itertools.count(1):
            process = start_process(
                run_with_fault, operation, timeline, inject_fault, events, fault_step
            )
            process.join(30)
            if process.exitcode == EXIT_NO_FAULT:
                assert fault_step > 10
                return
            yield process.exitcode
            shutil.rmtree(store)
            shutil.copytree(initial_store, store)

    return iterate_exit_codes


@pytest.fixture(params=["timeline", "committed_timeline"], ids=["first commit", "later commit"])
def old_index(request):
    return request.getfixturevalue(request.param).load_snapshot().index


def test_killed_writer_leaves_old_or_new_commit(
    timeline, old_index, inject_fault_at_each_step, read_store_files, tmp_path
):
    reference_path = tmp_path / "warm.zarr"
    expected_paths = {
        f"patient042.zarr/{path.relative_to(reference_path)}" for path in reference_path.rglob("*")
    }
    indexes = []
    for exit_code in inject_fault_at_each_step(add_visit, kill_process):
        assert exit_code == -signal.SIGKILL
        indexes.append(timeline.load_snapshot().index)
        assert timeline.verify_integrity() == []
        assert bool(list_patients(timeline.path.parent)) == (indexes[-1] is not None)

        add_visit(timeline)
        assert (
            timeline.load_snapshot().read_array("visits/new", "values").tolist()
            == NEW_VALUES.tolist()
        )
        assert set(read_store_files()) == {"patient042.zarr", *expected_paths}
    assert [index for index, _ in itertools.groupby(indexes)] == [old_index, {"day": 270}]


@pytest.mark.parametrize("inject_fault", [raise_disk_full, raise_interrupt])
def test_failed_writer_rolls_back(
    timeline, old_index, inject_fault_at_each_step, read_store_files, inject_fault
):
    initial_files = read_store_files()
    post_commit_error_count = 0
    for exit_code in inject_fault_at_each_step(add_visit, inject_fault, WRITE_EVENTS):
        assert exit_code in (EXIT_FAULT_RAISED, EXIT_FAULT_SUPPRESSED)
        if timeline.load_snapshot().index == old_index:
            assert exit_code == EXIT_FAULT_RAISED
            assert read_store_files() == initial_files
        else:
            assert timeline.verify_integrity() == []
            post_commit_error_count += exit_code == EXIT_FAULT_RAISED
    assert post_commit_error_count in (1, 2)  # only the syncs after the commit


@pytest.mark.parametrize("limit_bytes", [100, 1000], ids=["in a group", "in the root"])
def test_file_size_limit_rolls_back(
    timeline, old_index, read_store_files, start_process, limit_bytes
):
    def write_with_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, limit_bytes))
        with pytest.raises(StoreError, match="File too large"):
            add_visit(timeline)

    initial_files = read_store_files()
    process = start_process(write_with_size_limit)
    process.join(30)
    assert process.exitcode == 0
    assert read_store_files() == initial_files


def test_killed_delete_is_atomic(committed_timeline, inject_fault_at_each_step, read_store_files):
    indexes = []
    for exit_code in inject_fault_at_each_step(Timeline.delete_twin, kill_process):
        assert exit_code == -signal.SIGKILL
        indexes.append(committed_timeline.load_snapshot().index)
        assert committed_timeline.verify_integrity() == []
        if indexes[-1] is None:  # any patient's next writer finishes the job
            Timeline(committed_timeline.path.with_name("other.zarr")).delete_twin()
        else:
            committed_timeline.delete_twin()
        assert read_store_files() == {}
    assert [index for index, _ in itertools.groupby(indexes)] == [{"day": 180}, None]


def test_retry_completes_killed_removal(tmp_path, start_process):
    """The retry finds no such visit or patient, but must still delete the residual files."""

    def remove_and_kill_before_rmtree(visit):
        sys.addaudithook(lambda event, _: event == "shutil.rmtree" and kill_process())
        patient.remove(visit)

    patient = Twin.open("p", tmp_path / "twins")
    session = write_session(tmp_path / "session", make_lesion_labels(12))
    visit = patient.ingest(session, day=0, model="persistence").id
    for target, residue_pattern in ((visit, "p.zarr/*/*/"), (None, "*")):
        start_process(remove_and_kill_before_rmtree, target).join(30)
        assert list(patient.path.parent.glob(residue_pattern))
        with pytest.raises(InputError, match=r"no (visit|patient)"):
            patient.remove(target)
        assert not list(patient.path.parent.glob(residue_pattern))


def test_new_files_are_synced_before_root_replacement(timeline, old_index, monkeypatch):
    def list_inodes():
        return {path.stat().st_ino for path in [timeline.path, *timeline.path.rglob("*")]}

    def record_fsync(descriptor):
        is_committed = timeline.load_snapshot().index != old_index
        synced_inodes[is_committed].add(os.fstat(descriptor).st_ino)

    initial_inodes = list_inodes() if old_index else set()
    synced_inodes = {False: set(), True: set()}
    monkeypatch.setattr(os, "fsync", record_fsync)
    add_visit(timeline)
    assert list_inodes() - initial_inodes <= synced_inodes[False]
    assert (timeline.path / "visits").stat().st_ino in synced_inodes[False]
    assert (timeline.path if old_index else timeline.path.parent).stat().st_ino in synced_inodes[
        True
    ]


def test_commit_succeeds_if_garbage_collection_fails(committed_timeline, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda directory: raise_disk_full())
        add_visit(committed_timeline)
    assert committed_timeline.load_snapshot().index == {"day": 270}
    assert "Cannot delete" in caplog.text
