import datetime
import json
import subprocess
import sys

import pytest

from twin.core.errors import InputError
from twin.core.scan import SEQUENCES
from twin.observers.session.discovery import contains_session, find_session

MARCH_1 = datetime.date(2024, 3, 1)
SEQUENCE_FILENAMES = [f"{sequence}.nii.gz" for sequence in SEQUENCES]


def create_files(directory, *names, sidecar=None):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    if sidecar is not None:
        (directory / "session.json").write_text(json.dumps(sidecar))
    return directory


@pytest.mark.parametrize(
    ("directory", "pattern", "roles", "scheme"),
    [
        (
            "PatientID_0003/Timepoint_1",
            "PatientID_0003_Timepoint_1_{}.nii.gz",
            "brain_t1c brain_t1n brain_t2f brain_t2w tumorMask",
            "brats2024",
        ),
        (
            "BraTS20_Training_002",
            "BraTS20_Training_002_{}.nii",
            "t1ce t1 flair t2 seg",
            "brats2021",
        ),
        ("a", "BraTS-GLI-00005-001-{}.nii.gz", "t1c t1n t2f t2w seg", "brats2023"),
        ("a", "BraTS-GLI-00005-101-{}.nii.gz", "t1c t1n t2f t2w seg", "brats2024"),
        ("sub-01/ses-02", "anat/sub-01_ses-02_{}.nii.gz", "ce-gad_T1w T1w FLAIR T2w dseg", None),
        ("Zoë Müller/visit 2", "Zoë Müller {}.NII.GZ", "T1GD T1 Fla T2 Mask", None),
    ],
)
def test_public_layouts_resolve_roles_and_scheme(tmp_path, directory, pattern, roles, scheme):
    paths = [tmp_path / directory / pattern.format(role) for role in roles.split()]
    files = find_session(create_files(tmp_path / directory, *paths))
    assert files.images == dict(zip(SEQUENCES, paths, strict=False))
    assert (files.mask, files.scheme) == (paths[-1], scheme)
    assert contains_session(files.directory)


def test_lumiere_mask_is_paired_with_atlas_images(tmp_path):
    directory = create_files(tmp_path / "week-044", "CT1.nii.gz", "T1.nii.gz", "FLAIR.nii.gz")
    assert find_session(directory).images["t1c"] == directory / "CT1.nii.gz"

    atlas = directory / "DeepBraTumIA-segmentation/atlas"
    stripped = [atlas / f"skull_strip/{name}_skull_strip.nii.gz" for name in ("ct1", "t1", "flair")]
    create_files(atlas, *stripped, "skull_strip/brain_mask.nii.gz", "segmentation/seg_mask.nii.gz")
    create_files(directory, "HD-GLIO-AUTO-segmentation/registered/segmentation.nii.gz")
    files = find_session(directory)
    assert list(files.images.values()) == stripped
    assert (files.mask, files.scheme) == (atlas / "segmentation/seg_mask.nii.gz", "lumiere")


def test_labels_file_implies_scheme_only_in_export_directory(tmp_path):
    assert find_session(create_files(tmp_path, "labels.nii.gz")).scheme is None
    assert find_session(create_files(tmp_path, "proxy.nii.gz")).scheme == "brats2024"


def test_unrelated_files_are_ignored_and_skipped_volumes_listed(tmp_path):
    clean = find_session(create_files(tmp_path, *SEQUENCE_FILENAMES))
    volumes = ["brain_mask.nii.gz", "scan7.nii", "t1c_sub.nii.gz"]
    files = find_session(create_files(tmp_path, ".DS_Store", "._t1c.nii.gz", "t1c.json", *volumes))
    assert (files.images, files.mask) == (clean.images, None)
    assert [path.name for path in files.skipped] == volumes


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["t1c.nii.gz", "T1GD.nii"], "2 candidates for t1c: T1GD.nii, t1c.nii.gz"),
        (["seg.nii.gz", "mask.nii.gz"], "2 candidates for mask"),
        (["t1.nii.gz", "scan7.nii.gz"], "cannot tell .* scan7.nii.gz"),
        (["t1c.nii.gz", "mask.nrrd"], "mask.nrrd is not NIfTI"),
        (["day-0/t1c.nii.gz", "day-90/t1c.nii.gz", "x.nii"], "one visit at a time, .*day-0"),
        (["ses-1/anat/sub-1_T1w.nii"], r"such as .*ses-1\."),
        (["adc.nii.gz"], "no tumour mask, only adc.nii.gz"),
        ([], "holds no T1"),
    ],
)
def test_invalid_directory_raises_with_cause(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        find_session(create_files(tmp_path, *names))


def test_dicom_is_detected_without_extension(tmp_path):
    (tmp_path / "IM0001").write_bytes(bytes(128) + b"DICM")
    assert contains_session(tmp_path)
    with pytest.raises(InputError, match="no T1, T2 or FLAIR series"):
        find_session(tmp_path)


def test_non_directory_path_raises(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        find_session(tmp_path / "t1c.nii")
    with pytest.raises(InputError, match="is a file"):
        find_session(create_files(tmp_path, "t1c.nii") / "t1c.nii")


def test_contains_session_is_false_for_cohort_and_patient_directories(tmp_path):
    create_files(
        tmp_path, "stray.nii.gz", "p1/v1/t1c.nii.gz", "p1/v2/scan7.nii.gz", "p1/notes/a.txt"
    )
    visits = {path.name for path in [tmp_path, *tmp_path.rglob("*")] if contains_session(path)}
    assert visits == {"v1", "v2"}


@pytest.mark.parametrize(
    ("name", "day", "date", "rank"),
    [
        ("day-90", 90, None, 90),
        ("day--5", -5, None, 5),
        ("Day_007", 7, None, 7),
        ("week-012", 84, None, 12),
        ("week-000-2", 0, None, 2),
        ("BraTSReg_002_01_0262", 262, None, 1),
        ("2024-03-01", None, MARCH_1, 1),
        ("ses-20240301", None, MARCH_1, 0),
        ("Timepoint_3", None, None, 3),
        ("BraTS-GLI-00005-101", None, None, 101),
        ("03-01-2024", None, None, 1),
        ("2024-13-45", None, None, 45),
        ("MRN20240301", None, None, 0),
        ("Monday-3", None, None, 3),
        ("week-1.5", None, None, 5),
        ("week-2_day-3", None, None, 3),
    ],
)
def test_day_date_and_rank_are_parsed_from_directory_name(tmp_path, name, day, date, rank):
    files = find_session(create_files(tmp_path / name, "t1c.nii"))
    assert (files.day, files.date, files.rank) == (day, date, rank)


def test_day_is_parsed_from_working_directory_name(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path / "day-90", "t1c.nii"))
    assert find_session(tmp_path.relative_to(tmp_path)).day == 90


def test_bids_sessions_table_takes_precedence_over_scans_table(tmp_path):
    visit = create_files(tmp_path / "sub-01/ses-02", "anat/sub-01_ses-02_T1w.nii")
    sessions = visit.parent / "sub-01_sessions.tsv"
    sessions.write_text("session_id\tacq_time\nses-01\t2023-01-01\nses-02\tn/a\n")
    assert find_session(visit).date is None

    scans = "filename\tacq_time\nanat/sub-01_ses-02_T1w.nii\t2024-03-02T08:00:00\n"
    (visit / "sub-01_ses-02_scans.tsv").write_text(scans)
    assert find_session(visit).date == datetime.date(2024, 3, 2)

    sessions.write_text("session_id\tacq_time\nses-02\t2024-03-01T23:30:00Z\n")
    assert find_session(visit).date == find_session(visit / "anat").date == MARCH_1

    sessions.write_text("session_id\tacq_time\nses-02\t01/03/2024\n")
    with pytest.raises(InputError, match=r"sessions\.tsv has an acq_time that is not a date"):
        find_session(visit)


def test_sidecar_overrides_file_and_directory_names(tmp_path):
    sidecar = {
        "date": "2024-03-01",
        "labels": {"2": "oedema", "1": "Enhancing"},
        "files": {"t1c": "t1.nii", "t1n": "scan7.nii", "flair": None, "t2w": None},
        "scanner": "the user's own note",
    }
    names = "t1.nii", "t1c.nii", "scan7.nii", "scan8.nii", "flair.nii", "enhancing_mask.nii"
    directory = create_files(tmp_path / "day-5", *names, sidecar=sidecar)
    files = find_session(directory)
    assert files.images == {"t1c": directory / "t1.nii", "t1n": directory / "scan7.nii"}
    assert (files.day, files.date, files.scheme) == (None, MARCH_1, "1=enhancing,2=flair")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{day: 3}", "cannot be read as JSON"),
        ("[90]", "one object"),
        ('{"day": "soon"}', "whole number"),
        ('{"day": 1.5}', "whole number"),
        ('{"day": true}', "whole number"),
        ('{"days": 90}', 'Write "day"'),
        ('{"date": "01/03/2024"}', "YYYY-MM-DD"),
        ('{"date": 20240301}', "YYYY-MM-DD"),
        ('{"labels": "brats"}', "not a label scheme"),
        ('{"files": {"dwi": "t1c.nii"}}', "must map"),
        ('{"files": {"t1c": "gone.nii"}}', "does not exist"),
    ],
)
def test_malformed_sidecar_raises_with_cause(tmp_path, text, message):
    (create_files(tmp_path, "t1c.nii") / "session.json").write_text(text)
    with pytest.raises(InputError, match=rf"session\.json.*{message}"):
        find_session(tmp_path)


def test_mask_naming_digest_depends_only_on_name_pattern(tmp_path):
    def get_naming_digest(directory, mask):
        return find_session(create_files(tmp_path / directory, mask)).mask_naming_digest

    first = get_naming_digest("baseline", "smith_baseline_seg1.nii")
    assert first == get_naming_digest("followup2", "smith_followup2_seg12.nii.gz")
    assert first != get_naming_digest("followup3", "smith_followup3_tumor_mask.nii.gz")


def test_discovery_imports_no_slow_library():
    script = (
        "import sys, twin.observers.session.discovery\n"
        "assert not {'nibabel', 'scipy', 'SimpleITK', 'torch', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
