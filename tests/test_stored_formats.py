"""What an earlier release stored still opens. The folders in stored/ are never regenerated."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, assert_same_picture, picture

from lcm_toolkit import ToolkitError, load, train
from lcm_toolkit.cli import main
from lcm_toolkit.files import read_json_lines
from lcm_toolkit.methods.settings import training_settings
from lcm_toolkit.models.source import LORA_FILE
from lcm_toolkit.training.plan import Plan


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
    assert torch.equal(*(picture(load(model), "cat") for model in (version_1, again)))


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
    assert_same_picture(*(picture(load(model), "cat") for model in (run, version_1)))
    train("lcm-lora", config=run / "config.yaml", output=run, max_steps=3)
    third = read_json_lines(run / "metrics.jsonl")[2]
    assert (third["loss"], third["grad_norm"]) == pytest.approx((0.135973, 0.126864), rel=1e-3)
    assert not (run / "kept").exists()


def test_an_auto_run_goes_on_without_the_settings_that_it_predates(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "stored" / "version-1-auto", tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    command = {name: record["settings"][name] for name in record["given"]}
    train("auto", **command | {"output": run, "max_steps": 2})
    second = read_json_lines(run / "metrics.jsonl")[1]
    assert (second["loss"], second["grad_norm"]) == pytest.approx((0.147534, 0.117887), rel=1e-3)


def test_an_auto_runs_config_keeps_its_recipe_and_a_short_one_takes_the_defaults(tmp_path):
    (tmp_path / "short.yaml").write_text("teacher: bundled\nfinish_share: 0.7\n")
    configs = (
        ROOT / "tests" / "stored" / "version-1-auto" / "config.yaml",
        tmp_path / "short.yaml",
    )
    found = (Plan(training_settings("auto", x, output=tmp_path / "run")).settings for x in configs)
    assert [(x.solver, x.noise_discount) for x in found] == [("ddim", 0), ("heun", 0.25)]
