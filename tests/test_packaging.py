import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from twin.simulation.demo import DEMO_COURSE

ROOT = Path(__file__).parent.parent
IMPORT_ALL_SCRIPT = """
import importlib, json, pkgutil, twin
modules = [module.name for module in pkgutil.walk_packages(twin.__path__, "twin.")]
print(json.dumps([importlib.import_module(name).__file__ for name in modules]))
"""


@pytest.fixture(scope="module")
def wheel_environment(tmp_path_factory):
    """A virtual environment with the built wheel and this one's dependencies, but no checkout."""
    work_directory = tmp_path_factory.mktemp("wheel")
    source = work_directory / "source"
    for name in ("twin", "observers", "stores", "cli"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    venv.create(work_directory / "env")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", work_directory, source], check=True)
    target = ["--python", work_directory / "env/bin/python"]
    subprocess.run(
        [*pip, *target, "install", "--no-deps", *work_directory.glob("*.whl")], check=True
    )
    shutil.rmtree(source)
    (site_packages,) = (work_directory / "env/lib").glob("*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return work_directory / "env"


@pytest.fixture(scope="module")
def demo_output(wheel_environment):
    return run_json_command(
        wheel_environment / "bin/twin", "demo", "--json", cwd=wheel_environment.parent
    )


def run_json_command(program, *arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run([program, *arguments], cwd=cwd, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


def test_every_module_imports_from_the_wheel(wheel_environment, tmp_path):
    files = [
        Path(file)
        for file in run_json_command(
            wheel_environment / "bin/python", "-c", IMPORT_ALL_SCRIPT, cwd=tmp_path
        )
    ]
    assert all(file.is_relative_to(wheel_environment) for file in files)
    source_directories = (ROOT / name for name in ("twin", "observers", "stores", "cli"))
    sources = {
        path.resolve() for directory in source_directories for path in directory.rglob("*.py")
    }
    assert len(files) == len(sources) - 1
    (site_packages,) = (wheel_environment / "lib").glob("*/site-packages")
    assert not any((site_packages / name).exists() for name in ("observers", "stores", "cli"))


def test_wheel_contains_every_source_and_data_file(wheel_environment):
    (package_directory,) = (wheel_environment / "lib").glob("*/site-packages/twin")
    assert list_files(package_directory) == list_files(ROOT / "twin")


def list_files(directory):
    return {
        path.relative_to(directory)
        for path in directory.rglob("[!.]*", recurse_symlinks=True)
        if path.is_file() and path.suffix not in (".pyc", ".nbi", ".nbc")
    }


def read_locked_versions():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [re.fullmatch(r"([\w.-]+)==([\w.]+)( ; .*)?", line) for line in lines if line[0] != "#"]
    assert all(pins), "expected only name==version lines, with no option or local version"
    return {pin[1]: pin[2] for pin in pins}


def test_lock_file_contains_no_registry_address():
    assert "://" not in (ROOT / "constraints.txt").read_text()
    assert "torch" in read_locked_versions()


def test_every_runtime_lower_bound_is_the_locked_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    requirements = [Requirement(line) for line in chain(project["dependencies"], *extras)]
    lower_bounds = {
        canonicalize_name(requirement.name): specifier.version
        for requirement in requirements
        for specifier in requirement.specifier
        if specifier.operator in (">=", "==")
    }
    names = {canonicalize_name(requirement.name) for requirement in requirements}
    locked_versions = read_locked_versions()
    assert lower_bounds == {name: locked_versions[name] for name in names - {project["name"]}}


def test_demo_runs_from_wheel_and_segments_simulated_tumour(wheel_environment, demo_output):
    assert (wheel_environment.parent / demo_output["report"]).stat().st_size > 50_000
    for visit, stage in zip(demo_output["visits"], DEMO_COURSE.stages, strict=True):
        assert (visit["day"], visit["observer"]) == (stage.day, "pgsmt")
        assert visit["volumes_ml"]["core"] == pytest.approx(stage.core_ml, rel=0.3, abs=1)
        assert visit["volumes_ml"]["whole"] == pytest.approx(
            stage.core_ml + stage.flair_ml, rel=0.3
        )
    assert [visit["after_surgery"] for visit in demo_output["visits"][:2]] == [False, True]


def test_tutorial_commands_run_as_written(wheel_environment, demo_output):
    page = (ROOT / "docs/tutorial.md").read_text()
    outputs = {
        line.split()[0]: run_json_command(
            wheel_environment / "bin/twin", *line.split(), "--json", cwd=wheel_environment.parent
        )
        for line in re.findall(r"^ {4}twin (.*)", page, re.M)
    }
    # The labels do not depend on the order of ingestion.
    for tutorial_visit, demo_visit in zip(
        outputs["show"]["visits"], demo_output["visits"], strict=True
    ):
        assert tutorial_visit["volumes_ml"] == pytest.approx(demo_visit["volumes_ml"], abs=0.01)
    assert len(outputs["show"]["scored_forecasts"]) == 1
    assert (wheel_environment.parent / "results/report.html").exists()
