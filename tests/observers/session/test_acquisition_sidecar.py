import json

import pytest

from twin.core.errors import InputError
from twin.observers.session.discovery import find_session

T1 = {"ScanningSequence": "GR\\IR", "RepetitionTime": 1.9, "EchoTime": 0.0025}
T2 = {"ScanningSequence": "SE", "RepetitionTime": 5, "EchoTime": 0.1}
FLAIR = T2 | {"InversionTime": 2.5}
AGENT = {"ContrastBolusAgent": "Gadovist"}


def find_stems(directory, sidecars):
    for stem, sidecar in sidecars.items():
        (directory / f"{stem}.nii").touch()
        if sidecar is not None:
            (directory / f"{stem}.json").write_text(json.dumps(sidecar))
    return {role: path.stem for role, path in find_session(directory).images.items()}


@pytest.mark.parametrize(
    ("sidecars", "expected"),
    [
        (
            {"2": T2, "3": FLAIR, "4": T1, "5": T1 | AGENT, "6": T2 | {"ScanningSequence": "EP"}},
            {"t2w": "2", "flair": "3", "t1n": "4", "t1c": "5"},
        ),
        ({"t2": FLAIR}, {"flair": "t2"}),
        ({"t1_flair": T1}, {"t1n": "t1_flair"}),
        ({"T1w": T1 | {"SeriesDescription": "T1 mit KM"}}, {"t1c": "T1w"}),
        ({"t1": T1 | AGENT, "t1_post": T1 | AGENT}, {"t1n": "t1", "t1c": "t1_post"}),
        ({"t1_pre": T1 | AGENT}, {"t1n": "t1_pre"}),
        ({"t1c": T1 | {"SeriesDescription": "dynamic"}}, {"t1c": "t1c"}),
        ({"t1c": T1, "t1c_b": T1 | {"ImageType": ["DERIVED", "FAT"]}}, {"t1c": "t1c"}),
        ({"pd_t2_a": T2, "pd_t2_b": T2 | {"EchoTime": 0.012}}, {"t2w": "pd_t2_a"}),
        ({"t1c": {"RepetitionTime": 1900, "EchoTime": 2.5}}, {"t1c": "t1c"}),
        ({"t1c": ["another tool's output"], "t2": {}}, {"t1c": "t1c", "t2w": "t2"}),
        (dict.fromkeys(["t2_e1", "t2_e2", "t1_e1", "t1_e2"]), {"t2w": "t2_e2", "t1n": "t1_e1"}),
        (dict.fromkeys(["t1_dixon_in_7", "t1_dixon_F_8", "t1_dixon_W_9"]), {"t1n": "t1_dixon_W_9"}),
        (dict.fromkeys(["mp2rage_UNI_Images", "mp2rage_UNI-DEN"]), {"t1n": "mp2rage_UNI-DEN"}),
        (dict.fromkeys(["t1_KM", "t1_KM_ND", "t1_KM_real", "t1_KM_ph"]), {"t1c": "t1_KM"}),
    ],
)
def test_sidecars_and_suffixes_select_images(tmp_path, sidecars, expected):
    assert find_stems(tmp_path, sidecars) == expected


@pytest.mark.parametrize(
    ("sidecars", "message"),
    [
        ({"t1_4": T1, "t1_9": T1}, "2 candidates for t1n"),
        ({"4": T1 | AGENT, "9": T1 | AGENT}, "2 candidates for t1c"),
        ({"post_t1": T1}, "cannot tell"),
        ({"t1c": T1, "scan7": {"Manufacturer": "GE"}}, "cannot tell"),
    ],
)
def test_uninformative_sidecars_leave_ambiguity(tmp_path, sidecars, message):
    with pytest.raises(InputError, match=message):
        find_stems(tmp_path, sidecars)
