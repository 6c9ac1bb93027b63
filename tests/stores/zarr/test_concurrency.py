from pathlib import Path

import numpy as np
import pytest

from twin.core.errors import DamageError, StoreError
from twin.stores.zarr.timeline import Timeline

COMMITS_PER_WRITER = 25


def append_commits(timeline, writer):
    """Commit repeatedly, appending `writer` to the log and replacing the only group."""
    for _ in range(COMMITS_PER_WRITER):
        with timeline.begin_transaction() as transaction:
            log = [*(transaction.index or {"log": []})["log"], writer]
            transaction.write_group(f"states/{len(log)}", {"count": np.array([len(log)])}, {})
            transaction.commit_index({"log": log}, [f"states/{len(log)}"])


def read_count(snapshot):
    if snapshot.index is None:
        return 0
    count = len(snapshot.index["log"])
    assert snapshot.read_array(f"states/{count}", "count") == count
    return count


def test_concurrent_writers_are_serialized_and_reads_are_consistent(timeline, start_process):
    writers = [start_process(append_commits, timeline, writer) for writer in "abc"]
    counts = []
    while any(writer.is_alive() for writer in writers):
        counts.append(timeline.read_with_retry(read_count))
        assert timeline.verify_integrity() == []
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert sorted(timeline.load_snapshot().index["log"]) == sorted("abc" * COMMITS_PER_WRITER)
    assert counts == sorted(counts)
    assert list(timeline.path.parent.iterdir()) == [timeline.path]


def replace_visit(timeline, labels):
    """Replace the visit's data while keeping its group name and the index."""
    with timeline.begin_transaction() as transaction:
        transaction.commit_index({}, [])
        transaction.write_group("visits/old", {"labels": labels}, {})
        transaction.commit_index({"day": 180}, ["visits/old"])


def test_read_retries_after_concurrent_commit(committed_timeline, labels):
    attempts = []

    def read_labels(snapshot):
        attempts.append(snapshot)
        if len(attempts) == 1:
            replace_visit(committed_timeline, labels * 2)
        return snapshot.read_arrays("visits/old")["labels"]

    assert (committed_timeline.read_with_retry(read_labels) == labels * 2).all()
    assert len(attempts) == 2


def test_stale_snapshot_does_not_raise_damage_error(committed_timeline):
    snapshot = committed_timeline.load_snapshot()
    committed_timeline.delete_twin()
    with pytest.raises(StoreError, match="changed while") as exception_info:
        snapshot.read_array("visits/old", "labels")
    assert not isinstance(exception_info.value, DamageError)


def test_snapshot_is_readable_after_chdir(committed_timeline, labels, monkeypatch):
    monkeypatch.chdir(committed_timeline.path.parent)
    snapshot = Timeline(Path(committed_timeline.path.name)).load_snapshot()
    monkeypatch.chdir("..")
    assert (snapshot.read_array("visits/old", "labels") == labels).all()


def test_writer_neither_blocks_nor_disturbs_another_patient(timeline, labels):
    with timeline.begin_transaction() as transaction:
        transaction.write_group("visits/new", {"labels": labels}, {})
        replace_visit(Timeline(timeline.path.with_name("other.zarr")), labels)
        transaction.commit_index({}, ["visits/new"])
    assert (timeline.load_snapshot().read_array("visits/new", "labels") == labels).all()
