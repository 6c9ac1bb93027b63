"""Corruption must raise. It must never read as zeros, which would mean no tumour."""

import shutil

import pytest

from twin.core.errors import DamageError, StoreError

SHARD_PATH = "visits/old/labels/c/0/0/0"


def iterate_bit_flips(path, bits):
    """Flip each of `bits` in each byte of `path`, yielding after each, then restore the file."""
    original_bytes = path.read_bytes()
    with path.open("r+b", buffering=0) as stream:
        for position, byte in enumerate(original_bytes):
            for bit in bits:
                stream.seek(position)
                stream.write(bytes([byte ^ 1 << bit]))
                yield
            stream.seek(position)
            stream.write(bytes([byte]))


def test_every_bit_flip_in_shard_raises(committed_timeline):
    snapshot = committed_timeline.load_snapshot()
    for _ in iterate_bit_flips(committed_timeline.path / SHARD_PATH, range(8)):
        with pytest.raises(DamageError, match="visits/old/labels differs"):
            snapshot.read_array("visits/old", "labels")
    assert committed_timeline.verify_integrity() == []


def test_every_bit_flip_in_root_raises(committed_timeline):
    other_errors = []
    for _ in iterate_bit_flips(committed_timeline.path / "zarr.json", range(8)):
        with pytest.raises(StoreError) as exception_info:
            committed_timeline.load_snapshot()
        if exception_info.type is not DamageError:
            other_errors.append(str(exception_info.value))
    # The version's digit can become 3 or 6, and a newer format may have another checksum.
    assert ["store format" in message for message in other_errors] == [True] * 2


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda shard: shard.unlink(),
        lambda shard: shard.write_bytes(b""),
        lambda shard: shard.write_bytes(shard.read_bytes()[:-1]),
        lambda shard: shutil.rmtree(shard.parents[2]),
    ],
)
def test_missing_or_truncated_shard_raises(committed_timeline, corrupt):
    corrupt(committed_timeline.path / SHARD_PATH)
    with pytest.raises(DamageError, match="visits/old/labels") as exception_info:
        committed_timeline.read_with_retry(lambda snapshot: snapshot.read_arrays("visits/old"))
    assert committed_timeline.verify_integrity() == [str(exception_info.value)]
    with pytest.raises(DamageError), committed_timeline.begin_transaction() as transaction:
        transaction.read_array("visits/old", "labels")


def test_shard_of_another_array_fails_verification(committed_timeline, labels):
    with committed_timeline.begin_transaction() as transaction:
        transaction.write_group("visits/new", {"labels": labels * 2}, {})
        transaction.commit_index({}, ["visits/old", "visits/new"])
    shutil.copy(
        committed_timeline.path / SHARD_PATH.replace("old", "new"),
        committed_timeline.path / SHARD_PATH,
    )
    (error_message,) = committed_timeline.verify_integrity()
    assert "visits/old/labels" in error_message


@pytest.mark.parametrize("node", ["visits", "visits/old", "visits/old/labels"])
def test_verify_checks_unconsolidated_metadata(committed_timeline, node):
    path = committed_timeline.path / node / "zarr.json"
    for corrupt in (lambda: path.write_text(path.read_text().replace("3", "2")), path.unlink):
        corrupt()
        (error_message,) = committed_timeline.verify_integrity()
        assert f"metadata of {node} is" in error_message


@pytest.mark.parametrize("content", [None, b"", b"{}", b"[]", b'{"zarr_format":3,"attr'])
def test_invalid_root_rejects_writes_and_allows_deletion(
    committed_timeline, read_store_files, content
):
    root = committed_timeline.path / "zarr.json"
    root.unlink() if content is None else root.write_bytes(content)
    initial_files = read_store_files()
    with (
        pytest.raises(DamageError, match="root"),
        committed_timeline.begin_transaction() as transaction,
    ):
        transaction.commit_index({}, [])
    assert read_store_files() == initial_files
    (error_message,) = committed_timeline.verify_integrity()
    assert "root" in error_message
    committed_timeline.delete_twin()
    assert read_store_files() == {}
