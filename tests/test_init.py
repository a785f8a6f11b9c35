"""--init: a run starts as the very student that it was given."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import PROMPTS, build, generated, seeded

from lcm_toolkit import ToolkitError, load, train
from lcm_toolkit.diffusion.guidance import guidance_features
from lcm_toolkit.files import read_json
from lcm_toolkit.loaders.source import LORA_FILE
from lcm_toolkit.methods import training_settings
from lcm_toolkit.training.plan import Plan


@pytest.mark.parametrize(
    ("made_by", "family", "name", "changes", "rank"),
    [
        ("lcm-lora", "sd", "add", {}, 16),
        ("lcm-lora", "sdxl", "dmd2", {"lora_rank": 4, "lora_alpha": 1}, 4),
        ("lcm-lora", "sd", "lcm", {}, 0),
        ("lcm-lora", "pixel", "add", {}, 0),
        ("lcm", "sd", "dmd2", {"guidance": 3}, 0),
        ("lcm", "sd", "dmd2", {"guidance": 9}, 0),  # beyond the 5 that it knows
        ("lcm", "sdxl", "lcm", {}, 0),
    ],
)
def test_the_student_starts_as_the_one_given(
    students, quick_for, tmp_path, made_by, family, name, changes, rank
):
    earlier = students(made_by, family)
    method, encoder = build(name, **quick_for(name, tmp_path, family, init=earlier, **changes))
    assert method.settings.lora_rank == rank
    noisy = torch.randn(2, *encoder.family.latent_shape(encoder.resolution), generator=seeded())
    timesteps, guidance = (
        torch.tensor([759, 259]),
        torch.full((2,), min(changes.get("guidance", 3.0), 5.0)),
    )
    condition, unet = encoder.condition(PROMPTS[:2]), load(earlier).unet
    arguments = encoder.family.arguments(condition)
    if made_by == "lcm":
        arguments["timestep_cond"] = guidance_features(guidance)
    with torch.no_grad():
        expected = unet(noisy, timesteps, **arguments).sample
        t = method.spec.schedule.time(timesteps)
        found = method.networks.student(noisy, t, condition, scale=guidance).noise
        taught = method.networks.teacher(noisy, t, condition).noise
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)
    assert (taught - expected).abs().max() > 0.01


def test_a_run_takes_the_loras_rank_and_resumes_without_it(quick, tmp_path):
    wide = train("lcm-lora", **quick(tmp_path / "wide", lora_rank=20, max_steps=1))
    settings = quick(tmp_path / "next", init=wide / LORA_FILE, max_steps=1)
    train("dmd2", **settings)
    shutil.rmtree(wide)
    record = read_json(train("dmd2", **settings | {"max_steps": 2}) / "run.json")
    assert (record["settings"]["lora_rank"], record["finished"]) == (20, True)


def test_what_cannot_be_a_start_says_why(students, quick, tmp_path):
    lora = students("lcm-lora", "sd")
    layer = "lora_te_text_model_encoder_layers_0_self_attn_q_proj"
    styled = load_file(lora / LORA_FILE) | {f"{layer}.diff": torch.ones(16, 16)}
    save_file(styled, tmp_path / "styled.safetensors")
    (tmp_path / "notes.txt").write_text("not weights")
    for changes, message in [
        ({"init": lora, "lora_rank": 2}, "--lora-rank of 4 or more"),
        ({"init": students("lcm", "sd"), "lora_rank": 4}, "whole student"),
        ({"init": students("lcm", "sdxl")}, "not shaped like the teacher's"),
        ({"init": students("lcm-lora", "sdxl")}, "a LoRA for SDXL, and does not fit the SD1.x"),
        ({"init": lora, "family": "pixel"}, "not a diffusers folder"),
        ({"init": tmp_path / "styled.safetensors"}, "changes the text encoder"),
        ({"init": tmp_path / "notes.txt"}, "not a whole safetensors file"),
    ]:
        with pytest.raises(ToolkitError, match=message):
            train("dmd2", **quick(tmp_path / "run", **changes))


def test_a_run_that_ends_worse_than_its_start_exports_the_start(
    quick, tmp_path, monkeypatch, capsys
):
    settings = quick(None, "pixel", max_steps=2, learning_rate=1e-6, validate_every=2)
    start = train("lcm-lora", **settings | {"output": tmp_path / "start"})
    settings |= {"output": tmp_path / "run", "init": start, "learning_rate": 0.3}
    monkeypatch.setattr("lcm_toolkit.training.validation.MIN_SAMPLES", 20)
    run = train("lcm-lora", **settings)
    assert "measurably worse than the one that it started from" in capsys.readouterr().err
    assert "so this is its start" in (run / "README.md").read_text()
    assert read_json(run / "student.json")["step"] == 0
    torch.testing.assert_close(*(generated(load(x)) for x in (run, start)), atol=2e-3, rtol=0)

    shutil.rmtree(start)  # more steps bring more samples, on which the start is scored again
    monkeypatch.setattr("lcm_toolkit.training.validation.MIN_SAMPLES", 24)
    assert read_json(train("lcm-lora", **settings | {"max_steps": 3}) / "student.json")["step"] == 0


def test_a_run_that_is_no_worse_exports_its_last_step(quick, students, tmp_path):
    settings = {"init": students("lcm-lora", "sd"), "learning_rate": 1e-9, "validate_every": 2}
    run = train("lcm-lora", **quick(tmp_path, **settings))
    assert read_json(run / "student.json")["step"] == 3
    assert "It started from lcm-lora-sd." in (run / "README.md").read_text()
    assert "measurably better" not in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("made_by", "name", "asked", "guidance"),
    [
        ("lcm-lora", "dmd2", None, [3]),
        ("lcm-lora", "dmd2", 2, [2]),
        ("lcm", "dmd2", None, [2]),
        ("lcm", "lcm", None, [1, 5]),
    ],
)
def test_it_keeps_its_students_guidance(quick, students, tmp_path, made_by, name, asked, guidance):
    given = quick(tmp_path, init=students(made_by, "sd"), guidance=asked)
    assert Plan(training_settings(name, **given)).settings.guidance == guidance
