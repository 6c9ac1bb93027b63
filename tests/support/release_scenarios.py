"""Scenarios that list the names which a user of `twin` can observe.

Each scenario runs in an empty working directory and returns {artifact: names}. It uses released
names only, so it runs unchanged on a release. To record a release, run this file with that
release's interpreter:

    python tests/support/release_scenarios.py tests/compatibility/released [SCENARIO ...]

The recorded content keys depend on the inputs, so this file shares no fixture with other tests.
"""

import contextlib
import csv
import io
import json
import os
import re
import sys
import tarfile
import tempfile
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import patch

import nibabel
import numpy as np
import xarray
from safetensors import safe_open
from safetensors.numpy import save_file

from twin import Twin

TESTS_DIRECTORY = Path(__file__).resolve().parent.parent
RELEASED_DIRECTORY = TESTS_DIRECTORY / "compatibility/released"
SEQUENCE_INTENSITIES = {"t1c": 400, "t1n": 300, "flair": 200, "t2w": 100}
BASELINE_MODELS = "--observer masks-only --model persistence"
# Under these JSON keys and CSV columns, a slug is a value that programs match on.
ENUMERATED_FIELDS = {"reason", "method", "outcome", "status", "region", "observer", "kind"}
SLUG_PATTERN = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
DIGEST_PATTERN = re.compile(
    r"\b(v[0-9a-f]{7}|[0-9a-f]{20}|[0-9a-f]{8})\b|(?<=memory_)[0-9a-f]{6}(?=_)"
)


def run_command(command_line, expected_status=0):
    """Call the `twin` console script in this process, and return its stdout."""
    main = entry_points(group="console_scripts")["twin"].load()
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with (
        patch("sys.argv", ["twin", *command_line.split()]),
        # The script configures its process, which here is the test runner's.
        patch.dict(os.environ),
        patch("signal.signal"),
        patch("gc.set_threshold"),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as exit_request:
            status = exit_request.code
    assert status == expected_status, (
        f"twin {command_line} exited with {status}; expected {expected_status}.\n"
        f"{stderr.getvalue()}{stdout.getvalue()}"
    )
    return stdout.getvalue()


def run_json(command_line, expected_status=0):
    return json.loads(run_command(f"{command_line} --json", expected_status))


def read_json(path):
    return json.loads(Path(path).read_text())


def is_enumerated(field, value):
    return field in ENUMERATED_FIELDS and isinstance(value, str) and SLUG_PATTERN.fullmatch(value)


def list_key_paths(document, prefix=""):
    """Return every key as `parent.list[].key`, and every enumerated value as `path=value`."""
    if isinstance(document, list):
        return {path for item in document for path in list_key_paths(item, f"{prefix}[]")}
    paths = set()
    for key, value in document.items() if isinstance(document, dict) else ():
        path = f"{prefix}.{DIGEST_PATTERN.sub('*', key)}".removeprefix(".")
        paths |= {path, *list_key_paths(value, path)}
        if is_enumerated(key, value):
            paths.add(f"{path}={value}")
    return paths


def list_columns(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        values = {f"{k}={v}" for row in reader for k, v in row.items() if is_enumerated(k, v)}
        return {*reader.fieldnames, *values}


def describe_directory(directory):
    """Return the file names in `directory`, with the keys of JSON and the columns of CSV files."""
    artifacts = {f"{directory} files": set()}
    for path in Path(directory).rglob("*"):
        is_private = any(part.startswith(".") or part == "cache" for part in path.parts)
        if is_private or not path.is_file():
            continue
        name = DIGEST_PATTERN.sub("*", path.as_posix())
        artifacts[f"{directory} files"].add(name)
        if path.suffix == ".json":
            artifacts.setdefault(name, set()).update(list_key_paths(read_json(path)))
        elif path.suffix == ".csv":
            artifacts[name] = list_columns(path)
    return artifacts


def read_store_root(patient):
    return read_json(f"twins/{patient}.zarr/zarr.json")


def list_stored_fields(patient):
    root = read_store_root(patient)
    fields = list_key_paths(root["attributes"])
    for name, node in root["consolidated_metadata"]["metadata"].items():
        node_name = DIGEST_PATTERN.sub("*", name)
        fields |= {node_name, *list_key_paths(node["attributes"], node_name)}
    return fields


def list_content_keys(patient):
    """Return the values that decide whether a stored result is reused or recomputed."""
    root = read_store_root(patient)
    index = root["attributes"]["index"]
    keys = {f"{role}={m['name']}:{m['fingerprint']}" for role, m in index["models"].items()}
    for visit in index["visits"]:
        source = visit["source"]
        values = {field: visit[field] for field in ("id", "scan", "observation", "state")}
        values |= {"naming": source["naming"]} | source["digests"]
        keys |= {f"day {visit['day']} {field}={value}" for field, value in values.items()}
    return keys | {name for name in root["consolidated_metadata"]["metadata"] if "memory_" in name}


def write_session(directory, side_voxels, *, with_mri=False, with_mask=True, **sidecar):
    """Write an enhancing cube inside FLAIR abnormality, on a grid of 2 mm voxels."""
    directory = Path(directory)
    directory.mkdir(parents=True)
    labels = np.zeros((24, 24, 24) if with_mri else (80, 98, 80), np.uint8)
    labels[(slice(7, 9 + side_voxels),) * 3] = 2
    labels[(slice(8, 8 + side_voxels),) * 3] = 3
    volumes = {"mask": labels} if with_mask else {}
    for sequence, intensity in SEQUENCE_INTENSITIES.items() if with_mri else ():
        volumes[sequence] = np.pad(np.full((20, 20, 20), intensity, np.int16), 2) + 20 * labels
    for name, data in volumes.items():
        image = nibabel.Nifti1Image(data, np.diag([2.0, 2.0, 2.0, 1.0]))
        nibabel.save(image, directory / f"{name}.nii")
    sidecar = ({"labels": "brats2024"} if with_mask else {}) | sidecar
    (directory / "session.json").write_text(json.dumps(sidecar))


def write_cohort(sides_by_patient, **options):
    for patient, sides in sides_by_patient.items():
        for visit_index, side_voxels in enumerate(sides):
            write_session(f"cohort/{patient}/day-{90 * visit_index}", side_voxels, **options)


def write_released_checkpoint(architecture):
    """Write constant weights under the released model card, tensor names and shapes."""
    released = read_json(RELEASED_DIRECTORY / f"{architecture}_checkpoint.json")
    tensors = {
        name: np.full(json.loads(shape), name.endswith("running_var"), np.float16)
        for name, shape in released["tensor_shapes"].items()
    }
    path = f"{architecture}.safetensors"
    save_file(tensors, path, {"twin.card": json.dumps(released["card"])})
    return path


def collect_command_line():
    commands = re.findall(r"^  ([a-z]+)  ", run_command("--help"), re.MULTILINE)
    artifacts = {"commands": commands}
    for command in commands:
        options_help = run_command(f"{command} --help").partition("Options:")[2]
        # An option's declaration ends at the gap before its description.
        declarations = re.findall(r"^  (-\S+(?: \S+)*)", options_help, re.MULTILINE)
        names = artifacts[f"twin {command}"] = set()
        for declaration in declarations:
            flags = re.findall(r"--[a-z-]+", declaration)
            choices = re.findall(r"[a-z]+(?=\|)|(?<=\|)[a-z]+", declaration)
            names |= {*flags, *(f"{flags[0]}={choice}" for choice in choices)}
    return artifacts


def collect_plugins():
    groups = ("twin.observers", "twin.process_models", "twin.assimilators")
    return {
        group: {entry.name for entry in entry_points(group=group) if callable(entry.load())}
        for group in groups
    }


def collect_patient_commands():
    write_session("first", 6, date="2024-01-01")
    write_session("second", 8, day=90)
    write_session("third", 11, day=180)
    run_json("ingest p first --observer masks-only --model dilation")
    run_json("ingest p second")
    outputs = {"treat": run_json("treat p radiotherapy --day 100 --end-day 142 --note 60Gy")}
    outputs["forecast"] = run_json("forecast p --days 90 --out forecast")
    outputs["ingest"] = run_json("ingest p third")
    outputs["forecast, two horizons"] = run_json("forecast p --days 30,60 --out trajectory")
    outputs["show"] = run_json("show p")
    outputs["list"] = run_json("list")
    outputs["verify"] = run_json("verify")
    outputs["export"] = run_json("export p --out export --netcdf")
    outputs["report"] = run_json("report p --out patient.html")
    outputs["report, all patients"] = run_json("report --out cohort.html --workers 1")
    # `twin demo --json` prints these keys and `report`, which tests/test_packaging.py reads.
    outputs["summary"] = Twin.open("p").summary().model_dump(mode="json")
    artifacts = {"stored fields": list_stored_fields("p"), "content keys": list_content_keys("p")}
    with xarray.open_dataset("export/timeline.nc") as exported:
        artifacts["timeline.nc"] = {*exported.variables, *exported.attrs}
    outputs["rebuild"] = run_json("rebuild p --model persistence")
    outputs["remove"] = run_json("remove p --yes")
    for directory in ("forecast", "trajectory", "export"):
        artifacts |= describe_directory(directory)
    return artifacts | {name: list_key_paths(output) for name, output in outputs.items()}


def collect_model_keys():
    write_session("first", 4, day=0)
    artifacts = {}
    for patient, models in {
        "direct": "--model persistence --assimilation direct",
        "open-loop": "--model dilation:2 --assimilation open-loop",
        "ensemble": "--model reaction-diffusion --assimilation ensemble",
        "rule": f"--model persistence --rule {RELEASED_DIRECTORY / 'rule_file.json'}",
    }.items():
        run_json(f"ingest {patient} first --observer masks-only {models}")
        artifacts[f"{patient} content keys"] = list_content_keys(patient)
    return artifacts | {"ensemble stored fields": list_stored_fields("ensemble")}


def collect_checkpoints():
    observer, model = map(write_released_checkpoint, ("pgsmt", "segmamba"))
    write_session("first", 6, with_mri=True, day=0)
    write_session("second", 7, with_mri=True, with_mask=False, day=90)
    run_json(f"ingest p first --observer {observer} --model {model}")
    run_json("ingest p second")
    timeline = Twin.open("p").timeline()
    return {
        "content keys": list_content_keys("p"),
        "stored fields": list_stored_fields("p"),
        "timeline": {*timeline.variables, *timeline.dims},
    }


def collect_frozen_store():
    with tarfile.open(TESTS_DIRECTORY / "stores/format1.tar.gz") as archive:
        archive.extractall(filter="data")
    artifacts = {}
    for patient in ("imaged", "outlined"):
        shards = [
            path for path in Path(f"twins/{patient}.zarr").glob("*/**/c/**/*") if path.is_file()
        ]
        modified_ns = [path.stat().st_mtime_ns for path in shards]
        run_json(f"forecast {patient} --days 30")
        # A treatment after the last visit commits the index again, and changes no state's key.
        run_json(f"treat {patient} steroids --day 500")
        assert shards
        assert [path.stat().st_mtime_ns for path in shards] == modified_ns
        artifacts[f"{patient} content keys"] = list_content_keys(patient)
        artifacts[f"{patient} stored fields"] = list_stored_fields(patient)
    return artifacts


def collect_cohort_commands():
    write_cohort({"a": (5, 6, 8), "b": (7,)}, with_mri=True)
    Path("cohort/splits.csv").write_text("patient,split,origin\na,validation,x\nb,train,y\n")
    Path("cohort/treatments.csv").write_text("patient,kind,day,end_day,note\na,other,-9,-2,n\n")
    Path("cohort/cohort.json").write_text('{"simulated": true}')
    observers = f"--observer mask --observer {write_released_checkpoint('pgsmt')}"
    outputs = {
        "dry run": run_json("replay cohort --dry-run --manifest manifest.csv"),
        "import": run_json(f"import manifest.csv {BASELINE_MODELS} --workers 1"),
        "replay": run_json(f"replay cohort {BASELINE_MODELS} --workers 1"),
        "tune": run_json(f"tune cohort {BASELINE_MODELS} --workers 1"),
        "evaluate": run_json(f"evaluate cohort {observers} --split train --workers 1"),
    }
    artifacts = {name: list_key_paths(output) for name, output in outputs.items()}
    for directory in ("twin-replay", "twin-tuning", "twin-evaluation"):
        artifacts |= describe_directory(directory)
    # These files hold what the command prints.
    for command, path in {
        "replay": "twin-replay/summary.json",
        "evaluate": "twin-evaluation/observers.json",
    }.items():
        assert artifacts.pop(path) == artifacts[command]
    return artifacts | {"manifest.csv": list_columns("manifest.csv")}


def collect_calibration():
    rng = np.random.default_rng(0)
    volumes_ml = np.exp(3 + rng.normal(0.1, 0.3, (30, 4)).cumsum(axis=1))
    rows = [
        f"p{patient_index},{90 * visit_index},{volume_ml / 4:.3f},{volume_ml:.3f}"
        for (patient_index, visit_index), volume_ml in np.ndenumerate(volumes_ml)
    ]
    Path("volumes.csv").write_text("\n".join(["patient,day,enhancing_ml,whole_ml", *rows]))
    printed = list_key_paths(run_json("calibrate volumes.csv --workers 1"))
    artifacts = describe_directory("twin-calibration")
    assert artifacts["twin-calibration/validation.json"] == printed
    released_file = RELEASED_DIRECTORY / "calibration_file.json"
    replayed = run_json(f"replay volumes.csv --calibration {released_file} --workers 1")
    return artifacts | {"replay": list_key_paths(replayed)}


def collect_problem_reasons():
    write_session("visit", 4, with_mri=True)
    tables = {
        "manifest.csv": """patient,day,date,folder,mask,treatment,split,origin,day_zero
a,0,,visit,,,train,x,
a,soon,,visit,,,,,
a,,never,visit,,,,,
a,10,,absent,,,,,
a,20,,,absent.nii,,,,
a,30,,,,magic,,,
a,,,,,surgery,,,
,40,,visit,,,,,
b,0,,visit,,,holdout,,
c,0,,visit,,,,,never
d,0,,visit,,,test,x,
e,0,,visit,,,,y,
e,9,,visit,,,,z,
f,0,,visit,,,,,
f,,2024-01-01,visit,,,,,
""",
        "volumes.csv": """patient,day,enhancing_ml,whole_ml,rating
a,0,1,2,Pre-Op
a,10,-1,2,
a,20,1,large,
a,30,1,2,
Total,,3,8,
""",
    }
    artifacts = {}
    for name, text in tables.items():
        Path(name).write_text(text)
        artifacts[name] = list_key_paths(run_json(f"replay {name} --dry-run")["problems"])
    return artifacts


def collect_training():
    simulated = run_json("simulate simulated --series 1 --visits 1")
    write_cohort({"a": (5, 7)}, with_mri=True)
    Path("cohort/splits.csv").write_text("patient,split\na,train\n")
    trained = run_json("train forecaster cohort --steps 1")
    with safe_open(trained["checkpoint"], "numpy") as checkpoint:
        card = json.loads(checkpoint.metadata()["twin.card"])
    return describe_directory("simulated") | {
        "simulate": list_key_paths(simulated),
        "train": list_key_paths(trained),
        "checkpoint path": {trained["checkpoint"]},
        "model card": list_key_paths(card),
    }


SCENARIOS = {
    name.removeprefix("collect_"): function
    for name, function in dict(globals()).items()
    if name.startswith("collect_")
}


def record_scenarios(output_directory, names):
    for name in names:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            artifacts = {key: sorted(values) for key, values in SCENARIOS[name]().items()}
        text = json.dumps(artifacts, indent=1, sort_keys=True)
        (output_directory / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    record_scenarios(Path(sys.argv[1]), sys.argv[2:] or SCENARIOS)
