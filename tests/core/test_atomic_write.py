import pytest

from twin.core.atomic_write import write_atomically


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_overlapping_writers_each_replace_the_whole_file(tmp_path):
    path = tmp_path / "page"
    path.write_text("old")
    with write_atomically(path) as outer_path:
        outer_path.write_text("outer")
        assert path.read_text() == "old"
        with write_atomically(path) as inner_path:
            inner_path.write_text("inner")
        assert path.read_text() == "inner"
    assert read_directory(tmp_path) == {"page": "outer"}


def test_interrupted_write_keeps_old_content_and_deletes_temporary_file(tmp_path):
    (tmp_path / "page").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "page") as temporary_path:
        temporary_path.write_text("incomplete")
        raise KeyboardInterrupt
    assert read_directory(tmp_path) == {"page": "old"}


def test_fixed_temporary_name_reuses_file_left_by_killed_writer(tmp_path):
    (tmp_path / "cache.partial").write_text("incomplete")
    with write_atomically(tmp_path / "cache", temporary_name="cache.partial") as temporary_path:
        temporary_path.write_text("new")
    assert read_directory(tmp_path) == {"cache": "new"}
