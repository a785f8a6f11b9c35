"""The built wheel, the demo that it carries, and the shape of the source tree."""

import ast
import json
import re
import shutil
import sys
import tomllib
import zipfile
from importlib.metadata import metadata

import pytest
from lcm_toolkit.pipelines.scheduling_flow_map import NoisePath, Parameterization
from PIL import Image
from support import ROOT, python

from benchmarks import gpu
from benchmarks.harness import print_table
from lcm_toolkit.diffusion.schedule import NoiseSchedule
from lcm_toolkit.families import Family
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.models.denoiser import Denoiser
from lcm_toolkit.settings import BUNDLED

# A module imports only from its own package and from lower layers.
LAYERS = [
    ("errors", "console"),
    ("files",),
    ("settings", "config"),
    ("pipelines", "diffusers_flags"),
    ("diffusion", "loaders"),
    ("runtime",),
    ("families",),
    ("models",),
    ("methods", "data"),
    ("inference",),
    ("evaluation",),
    ("export",),
    ("training",),
    ("demo",),
    ("cli",),
]


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


@pytest.mark.parametrize("piece", [x for x, run in gpu.PIECES.items() if "benchmarks." in run])
def test_a_gpu_benchmark_replaces_its_own_table_in_the_docs(piece, capsys):
    print("warming up")
    print_table("A title", [["", "ms"], ["ours", "1.5"]])
    page, log = gpu.PAGE.read_text(encoding="utf-8"), capsys.readouterr().out
    new = gpu.with_table(page, piece, log, "abc1234")
    assert f"commit abc1234.\n\n|  | ms |\n| --- | --- |\n| ours | 1.5 |\n<!-- /{piece} -->" in new
    others = rf"(?s)<!-- {piece} -->.*<!-- /{piece} -->"
    assert re.split(others, new) == re.split(others, page)


def test_imports_run_one_way():
    height = {name: level for level, names in enumerate(LAYERS) for name in names}
    package = ROOT / "lcm_toolkit"
    for file in (file for file in package.rglob("*.py") if not file.name.startswith("__")):
        own = file.relative_to(package).parts[0].removesuffix(".py")
        used = {
            name.split(".")[1] for name in imported_modules(file) if name.startswith("lcm_toolkit.")
        }
        assert all(height[name] < height[own] for name in used - {own}), file


def test_only_families_rewrites_and_pipelines_name_a_unet():
    package = ROOT / "lcm_toolkit"
    for file in (*package.rglob("*.py"), *package.rglob("*.jinja")):
        if file.parent not in (package / "families", package / "runtime" / "rewrites"):
            text = re.sub(
                "unet-(tiny|cifar)", "", file.read_text(encoding="utf-8")
            )  # --model's help
            assert not re.search("u-?net", text, re.IGNORECASE), file


def test_nothing_picks_between_kinds_of_family_denoiser_or_schedule():
    kinds = [Denoiser, NoiseSchedule, NoisePath, Parameterization, Family]
    for kind in kinds:
        kinds += kind.__subclasses__()
    for file in (*ROOT.glob("lcm_toolkit/**/*.py"), *ROOT.glob("pipelines/*.py")):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in (
                "isinstance",
                "issubclass",
            ):
                named = re.findall(r"[\w.]+", ast.unparse(node.args[1]))
                assert {kind.__name__ for kind in kinds}.isdisjoint(named), (file, node.lineno)


def test_exported_code_needs_only_torch_and_diffusers():
    used = {
        name.split(".")[0]
        for file in ROOT.glob("pipelines/*.py")
        for name in imported_modules(file)
    }
    assert used - sys.stdlib_module_names == {"torch", "diffusers"}


@pytest.mark.parametrize("file", sorted(ROOT.glob("pipelines/*.py")), ids=lambda file: file.name)
def test_exported_code_keeps_to_the_oldest_python_that_diffusers_supports(file):
    oldest = tuple(map(int, re.findall(r"\d+", metadata("diffusers")["Requires-Python"])[:2]))
    tree = ast.parse(file.read_text(encoding="utf-8"), feature_version=oldest)
    assert not any(getattr(node, "is_lazy", False) for node in ast.walk(tree))
    # It evaluates annotations at once, so ruff must look for names that are not yet defined.
    targets = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["ruff"]
    assert targets["per-file-target-version"]["pipelines/*"] == "py{}{}".format(*oldest)


def test_the_bundled_teacher_is_at_most_8_mb():
    files = ModelSource(BUNDLED).folder.rglob("*")
    assert 1e6 < sum(file.stat().st_size for file in files) <= 8e6


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("wheel")
    leave_out = shutil.ignore_patterns(
        ".*", "*.egg-info", "__pycache__", "build", "lcm-demo", "runs"
    )
    shutil.copytree(ROOT, root / "source", ignore=leave_out)
    python("-m", "build", "--no-isolation", "--outdir", root, root / "source")  # by way of an sdist
    with zipfile.ZipFile(next(root.glob("*.whl"))) as wheel:
        wheel.extractall(root / "site")
    return root / "site"


def test_the_wheel_installs_one_package_with_every_module(installed):
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == [
        "lcm_toolkit"
    ]
    sources = [*ROOT.glob("lcm_toolkit/**/*.py"), *ROOT.glob("pipelines/*.py")]
    assert len(list(installed.rglob("*.py"))) == len(sources)


def test_the_demo_runs_offline_from_the_wheel(installed, tmp_path):
    script = """
import lcm_toolkit.cli, lcm_toolkit.demo.show, lcm_toolkit.pipelines
lcm_toolkit.demo.show.SAMPLES = 16
lcm_toolkit.cli.main(["demo", "--max-minutes", "0.05"])
print(lcm_toolkit.__file__, lcm_toolkit.pipelines.__file__)
"""
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "empty"),
        "PYTHONPATH": str(installed),
    }
    output = python("-c", script, cwd=tmp_path, **offline)
    assert output.count(str(installed)) == 2
    rows = json.loads((tmp_path / "lcm-demo" / "metrics.json").read_text())["rows"]
    distance = {(row["name"], row["steps"]): row["scores"]["patch_distance"] for row in rows}
    assert distance["Teacher", 25] < distance["Undistilled", 1] / 3
    assert all(f"Student, {steps} step" in output for steps in (1, 2, 4))
    assert Image.open(tmp_path / "lcm-demo" / "samples.png").height > 96 * len(rows)
