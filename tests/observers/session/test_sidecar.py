import datetime
import json

import pytest

from twin.core.errors import InputError
from twin.observers.session.sidecar import ExportMetadata, Sidecar, read_sidecar

EXPORT = {"visit": "v", "space": "twin", "sha256": "0"}


def write_and_read(directory, document):
    (directory / "session.json").write_text(json.dumps(document))
    return read_sidecar(directory)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("day", -90.0, -90),
        ("date", "2024-03-01T09:30", datetime.date(2024, 3, 1)),
        ("series", {"T1c": "9", "t2w": None}, {"t1c": 9, "t2w": None}),
        ("files", {"t2w": None}, {"t2w": None}),
        ("same_patient", True, True),
        ("same_patient", "yes", False),
        ("export", EXPORT, ExportMetadata(**EXPORT)),
        ("export", EXPORT | {"by": "scanner"}, None),
        ("scheme", "a key of the user's", None),
    ],
)
def test_sidecar_value_is_converted(tmp_path, key, value, expected):
    assert getattr(write_and_read(tmp_path, {key: value}), key) == expected


def test_null_values_equal_absent_keys(tmp_path):
    keys = ("day", "date", "labels", "files", "series", "same_patient", "export")
    assert write_and_read(tmp_path, dict.fromkeys(keys)).model_dump() == Sidecar().model_dump()


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"day": "90"}, '"day" is "90". Write a whole number'),
        ({"day": float("inf")}, '"day" is Infinity'),
        ({"files": ["t1c.nii"]}, r'"files" is \["t1c.nii"\]. It must map'),
        ({"files": {"t1c": False}}, '"files" is {"t1c": false}. It must map'),
        ({"series": 9}, "The series must be given as a number"),
    ],
)
def test_invalid_value_raises_with_remedy(tmp_path, document, message):
    with pytest.raises(InputError, match=rf"session\.json: {message}"):
        write_and_read(tmp_path, document)
