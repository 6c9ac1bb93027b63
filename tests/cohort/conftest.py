import pytest


@pytest.fixture
def make_tree(tmp_path):
    """Return a factory of cohort directories. Images are empty files: discovery reads no voxels."""

    def write_files(*paths, texts=None):
        root = tmp_path / "download"
        for path, text in {**dict.fromkeys(paths, ""), **(texts or {})}.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text, encoding="utf-8")
        return root

    return write_files
