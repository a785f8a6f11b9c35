"""What an earlier release stored still opens. The folders in stored/ are never regenerated."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, assert_same_image, export, generated

from lcm_toolkit import ToolkitError, load, train
from lcm_toolkit.cli import main
from lcm_toolkit.files import read_json_lines
from lcm_toolkit.loaders.source import LORA_FILE
from lcm_toolkit.methods import METHODS


@pytest.fixture
def version_1(tmp_path):
    """Two steps of a rank-1 LoRA on the bundled teacher."""
    return shutil.copytree(ROOT / "tests" / "stored" / "version-1", tmp_path / "run")


def test_a_version_1_run_goes_on_as_its_own_release_did(version_1):
    train("lcm-lora", config=version_1 / "config.yaml", output=version_1, max_steps=3)
    third = read_json_lines(version_1 / "metrics.jsonl")[2]
    assert (third["loss"], third["grad_norm"]) == pytest.approx((0.135973, 0.126864), rel=1e-3)


def test_a_version_1_run_exports_and_its_student_loads(version_1, tmp_path):
    again = tmp_path / "again.safetensors"
    main(["export", str(version_1), "--format", "lora", "--output", str(again)])
    torch.testing.assert_close(load_file(again), load_file(version_1 / LORA_FILE), rtol=0, atol=0)
    assert torch.equal(*(generated(load(model), "cat") for model in (version_1, again)))


def test_a_version_1_run_keeps_its_cards_notes_and_knows_its_prompts(version_1, prompts_file):
    command = {"config": version_1 / "config.yaml", "output": version_1}
    with pytest.raises(ToolkitError, match="content of --data"):
        train("lcm-lora", **command, data=prompts_file)
    card = train("lcm-lora", **command) / "README.md"
    card.write_text(card.read_text() + "Mine.\n")
    text = (train("lcm-lora", **command, max_steps=3) / "README.md").read_text()
    assert text.endswith("Mine.\n") and re.findall(r"\| steps \| (\d)", text) == ["3"]


def test_a_version_2_run_goes_on_and_its_student_loads(version_1, tmp_path):
    run = shutil.copytree(ROOT / "tests" / "stored" / "version-2", tmp_path / "two")
    assert_same_image(*(generated(load(model), "cat") for model in (run, version_1)))
    train("lcm-lora", config=run / "config.yaml", output=run, max_steps=3)
    third = read_json_lines(run / "metrics.jsonl")[2]
    assert (third["loss"], third["grad_norm"]) == pytest.approx((0.135973, 0.126864), rel=1e-3)
    assert not (run / "kept").exists()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """What 0.1.0 made of a very small teacher: each method's losses, and a run of each kind.

    The tensors of its `esc` run were cut to a few bits, before that release sampled and resumed it.
    """
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(ROOT / "tests" / "stored" / "version-1-runs.tar.xz", folder)
    return folder, json.loads((folder / "expected.json").read_text())


def assert_logged(row, expected):
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_every_methods_seeded_losses_are_the_releases(released, tmp_path, monkeypatch, method):
    monkeypatch.chdir(released[0])
    expected = released[1]["losses"][method]
    run = train(method, output=tmp_path, **expected["settings"])
    for row, step in zip(read_json_lines(run / "metrics.jsonl"), expected["steps"], strict=True):
        assert_logged(row, step)


@pytest.mark.parametrize("method", ["lcm-lora", "lcm", "add", "auto", "meanflow", "esc"])
def test_each_kind_of_released_run_opens_samples_the_same_and_resumes(released, tmp_path, method):
    (folder, expected), run = released, released[0] / method
    image = load_file(folder / f"{method}.safetensors")["image"]
    for model in (run, export(run, tmp_path / "again", "diffusers")):
        assert_same_image(generated(load(model), "cat"), image)
    train(method, config=run / "config.yaml", output=run, max_steps=3)
    assert_logged(read_json_lines(run / "metrics.jsonl")[2], expected["runs"][method]["third_step"])
