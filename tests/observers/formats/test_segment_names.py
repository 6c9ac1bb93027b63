import json

import numpy as np
import pytest
import SimpleITK as sitk

from twin.core.errors import InputError
from twin.core.hashing import compute_file_digest
from twin.core.labels import UNDIVIDED_CORE
from twin.engine.ingest.pipeline import read_session
from twin.observers.formats.segment_names import parse_segment_name
from twin.observers.session.discovery import find_session
from twin.report.plots.slices import TISSUE_TITLES


def write_export(directory, values):
    """Write exported labels that contain `values`, and return their session.json content."""
    path = directory / "labels.nii.gz"
    sitk.WriteImage(sitk.GetImageFromArray(np.resize(np.uint8([0, *values]), (10, 10, 50))), path)
    export = {"visit": "v", "space": "source", "sha256": compute_file_digest(path)}
    return {"labels": "brats2024", "export": export}


def read_volumes_ml(directory, segment_names, sidecar=None, labels=None):
    """Write and read a segmentation in which the segment with label value n measures n mL."""
    voxels = np.zeros((10, 10, 50), np.uint8)
    for value in segment_names:
        voxels[:, :, 10 * value : 11 * value] = value
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((10, 1, 1))
    for index, (value, name) in enumerate(segment_names.items()):
        image.SetMetaData(f"Segment{index}_LabelValue", str(value))
        image.SetMetaData(f"Segment{index}_Name", name)
    sitk.WriteImage(image, directory / "Segmentation.seg.nrrd")
    (directory / "session.json").write_text(json.dumps(sidecar or {}))
    return dict(read_session(find_session(directory), labels=labels).mask.volumes_ml)


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        *((title, tissue.scheme_name) for tissue, title in TISSUE_TITLES.items()),
        ("Enhancing tumour", "enhancing"),
        ("Resection cavity", "cavity"),
        ("Tumour core, undivided", UNDIVIDED_CORE),
        ("undivided-core", UNDIVIDED_CORE),
        ("Contrast-enhancing tumor_1", "enhancing"),
        ("NCR/NET", "non-enhancing"),
        ("Surrounding non-enhancing FLAIR hyperintensity", "flair"),
        ("Ödem", "flair"),
        ("enhancing vessel", None),
        ("radiation necrosis", None),
        ("enhancing cavity", None),
        ("Tumour core", None),
    ],
)
def test_segment_name_is_parsed(name, class_name):
    assert parse_segment_name(name) == class_name


@pytest.mark.parametrize("labels", [None, "brats2024", "brats2021", "decathlon", "lumiere"])
def test_named_segments_are_independent_of_scheme(tmp_path, labels):
    names = {1: "FLAIR abnormality", 2: "Non-enhancing core", 4: "Enhancing tumour"}
    assert read_volumes_ml(tmp_path, names, labels=labels) == pytest.approx(
        {"enhancing": 4, "core": 6, "whole": 7, "cavity": 0 if labels == "brats2024" else None}
    )


def test_class_without_segment_is_unknown(tmp_path):
    assert read_volumes_ml(tmp_path, {2: "enhancing"}) == pytest.approx(
        {"enhancing": 2, "core": None, "whole": None, "cavity": None}
    )


@pytest.mark.parametrize("name", ["ventricle", "Segment_5", "Segment_4", "connective tissue"])
def test_unrecognised_segment_in_export_requires_labels(tmp_path, name):
    sidecar = write_export(tmp_path, (2, 3))
    names = {2: "Segment_2", 3: "skin", 4: name}
    with pytest.raises(InputError, match=f"'{name}', with label value 4, names no tissue"):
        read_volumes_ml(tmp_path, names, sidecar)
    volumes_ml = read_volumes_ml(tmp_path, names, sidecar, "brats2024")
    assert volumes_ml == pytest.approx({"enhancing": 3, "core": 3, "whole": 5, "cavity": 4})


@pytest.mark.parametrize("name", ["Resection cavity", "Tumour core, undivided"])
def test_class_outside_scheme_raises(tmp_path, name):
    with pytest.raises(InputError, match="brats2021 has no such class"):
        read_volumes_ml(tmp_path, {4: name}, labels="brats2021")


def test_default_name_keeps_an_exported_value(tmp_path):
    sidecar = write_export(tmp_path, (3, 4))
    volumes_ml = read_volumes_ml(tmp_path, {3: "Segment_3", 4: "Segment_4"}, sidecar)
    assert volumes_ml == pytest.approx({"enhancing": 3, "core": 3, "whole": 3, "cavity": 4})
