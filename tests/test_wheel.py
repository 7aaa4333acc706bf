"""mtk as users install it, where neither the checkout nor any undeclared package can be seen."""

import ast
import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mtk_assets import read_table
from mtk_assets.demo import DEMO
from mtk_assets.models.registry import TOKENIZERS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PACKAGES = [ROOT / "mtk_assets", ROOT / "resources/mtk_resources", ROOT / "schedules/mtk_schedules"]
NOT_DEPENDENCIES = {
    "utils",  # the package of a user's GLM-TTS checkout, imported in its own process
    "triton",  # torch's CUDA builds bring the release that suits them
}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-5000:]
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, ROOT)  # the sdist, and the wheel from that
    return next(dist.glob("*.whl"))


def dependencies():
    """The installed distributions that `pip install mtk` would bring."""
    seen, waiting = set(), [Requirement(line) for line in PROJECT["dependencies"]]
    while waiting:
        wanted = waiting.pop()
        for key in {(canonicalize_name(wanted.name), extra) for extra in ["", *wanted.extras]} - seen:
            seen.add(key)
            further = map(Requirement, metadata.requires(wanted.name) or [])
            waiting += [each for each in further if not each.marker or each.marker.evaluate({"extra": key[1]})]
    return [metadata.distribution(name) for name in {name for name, _ in seen}]


def new_environment(folder):
    """Its dependencies are links to this one's, since a second torch would take minutes and gigabytes."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    tops = {(file.parts[0], found) for found in dependencies() for file in found.files}
    for name, found in tops:
        if name not in ("..", "__pycache__") and not (site / name).exists():
            (site / name).symlink_to(found.locate_file(name))
    return folder / "bin/python"


def test_it_holds_every_file_of_the_packages_with_the_licences_and_nothing_else(wheel):
    info = f"mtk-{PROJECT['version']}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        names, fields = set(archive.namelist()), archive.read(f"{info}/METADATA").decode().splitlines()

    assert {name for name in names if not name.startswith(info)} == {
        str(file.relative_to(package.parent))
        for package in PACKAGES
        for file in package.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert {f"{info}/licenses/LICENSE", f"{info}/licenses/CREDITS.md"} <= names
    assert "License-Expression: Apache-2.0" in fields


def test_every_import_is_declared():
    extras = [line for name, lines in PROJECT["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"] + extras}
    nodes = [node for root in PACKAGES for file in root.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    own = {package.name for package in PACKAGES} | sys.stdlib_module_names | NOT_DEPENDENCIES
    owners = metadata.packages_distributions()

    foreign = {module.partition(".")[0] for module in modules} - own

    assert {name for name in foreign if not declared & set(map(canonicalize_name, owners.get(name, [])))} == set()


def new_user(folder, *install):
    """A shell in an environment that has only what pip installs from these arguments."""
    python = new_environment(folder / "env")
    outside = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    outside["PATH"] = f"{python.parent}:{os.defpath}"
    # With no --no-deps, pip could replace a dependency through its link.
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *install, env=outside)
    run(sys.executable, "-m", "pip", "--python", python, "check", env=outside)

    def shell(script):
        return run("sh", "-ec", script, env=outside)

    for package in PACKAGES:
        assert shell(f"python -c 'import {package.name} as found; print(found.__file__)'").startswith(str(folder))
    return shell


def test_with_the_wheel_a_new_user_can_init_run_the_demo_and_find_bs_opt(wheel, tmp_path):
    shell = new_user(tmp_path, wheel)
    assert shell("mtk --version") == f"mtk {PROJECT['version']}\n"

    shell("mtk init project")
    demo = shell("cd project; . ./env.sh; mtk demo")
    shell("cd project; . ./env.sh; python -m dagster asset materialize --select bs_opt")

    assert f"MTK_CONFIG={tmp_path}/project/mtk-data/demo/mtk.toml" in demo
    profile = json.loads(Path("project/mtk-data/bs_opt/profile.json").read_text())
    assert profile["runs"]
    assert profile["backend"] == "cpu"


def test_the_last_commit_installs_from_its_git_url_and_runs_the_demo(tmp_path):
    shell = new_user(tmp_path, f"git+{ROOT.as_uri()}")

    shell("mtk demo")

    assert all(len(read_table(f"mtk-data/demo/{spec.tokens_asset}")) for spec in TOKENIZERS if spec.section in DEMO)
    assert "<mimi_" in shell("mtk dataset preview")
