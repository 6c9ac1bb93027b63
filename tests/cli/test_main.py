import subprocess
import sys

import nibabel
import pytest
from phantoms import make_lesion_labels, write_session
from raw_sessions import TAGS_BY_SEQUENCE, write_dicom_series

WITHOUT_POSIX_NAMES = """
import os, signal
for name in ("SIGHUP", "SIGKILL", "SIGPIPE", "SIGUSR1", "SIGALRM"):
    delattr(signal, name)
del os.O_DIRECTORY
"""
WITHOUT_HIGHDICOM = "import sys; sys.modules['highdicom'] = None"
MASKS_ONLY = ("--observer", "masks-only", "--model", "persistence")


def run_main(setup_code, *arguments, cwd):
    program = f"{setup_code}\nfrom twin.cli.main import main\nmain()"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_ingest_runs_without_posix_only_names(tmp_path):
    session = write_session(tmp_path / "day-0", make_lesion_labels(8))
    result = run_main(WITHOUT_POSIX_NAMES, "ingest", "p", session, *MASKS_ONLY, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_only_dicom_seg_export_needs_highdicom(tmp_path):
    session = write_session(tmp_path / "day-0", make_lesion_labels(8), sequences=("t1c",))
    image_path = session / "t1c.nii.gz"
    write_dicom_series(session / "dicom", nibabel.load(image_path), **TAGS_BY_SEQUENCE["t1c"])
    image_path.unlink()
    ingest = run_main(WITHOUT_HIGHDICOM, "ingest", "p", session, *MASKS_ONLY, cwd=tmp_path)
    assert "converted from DICOM" in ingest.stdout, ingest.stderr
    arguments = ("export", "p", "--out", "out", "--dicom", session)
    export = run_main(WITHOUT_HIGHDICOM, *arguments, cwd=tmp_path)
    assert export.returncode == 2
    assert "pip install '.[dicom-seg]'" in export.stderr


def test_exit_prints_no_leak_report_after_triton_import(tmp_path):
    pytest.importorskip("triton")
    result = run_main("import triton", "--help", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
