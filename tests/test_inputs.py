"""A run knows its inputs by content, and its exports say all that is needed to sample them."""

import json
import shutil

import pytest
import torch
import yaml
from diffusers import DiffusionPipeline, LCMScheduler
from PIL import Image
from support import (
    PROMPTS,
    assert_same_image,
    assert_same_weights,
    at_step,
    export,
    flags,
    generated,
    nudge,
    refusal,
    snapshot,
    stock_lora,
)

from lcm_toolkit import ToolkitError, evaluate, load, train
from lcm_toolkit.cli import run
from lcm_toolkit.loaders.source import LORA_FILE
from lcm_toolkit.training.budget import Budget

PROMPT = "a red fox"


@pytest.fixture
def project(quick, teachers, students, images, tmp_path):
    """The settings of a run whose inputs all lie in one folder."""
    root = tmp_path / "project"
    shutil.copytree(teachers["sd"], root / "teacher")
    nudge(shutil.copytree(teachers["sd"] / "vae", root / "vae"))
    shutil.copy(students("lcm-lora", "sd") / LORA_FILE, root / "style.safetensors")
    places = {
        "teacher": root / "teacher",
        "vae": root / "vae",
        "data": images.move(root / "images"),
    }
    return quick(root / "run", style_lora=root / "style.safetensors", max_steps=2, **places)


def samples_of(folder):
    return json.loads(max(folder.glob("checkpoints/*/state.json")).read_text())["samples"]


def test_any_input_whose_content_changed_is_refused_by_name(project, tmp_path):
    folder, root = train("lcm-lora", **project), tmp_path / "project"
    before = snapshot(folder)
    edits = [
        ("data", "images/0.txt", lambda file: file.write_text("a grey wolf")),
        ("data", "images/1.png", Image.new("RGB", (24, 16)).save),
        ("data", "images/2.png", lambda file: file.unlink()),
        ("teacher", "teacher/unet/*.safetensors", nudge),
        ("teacher", "teacher/text_encoder/*.safetensors", nudge),
        ("vae", "vae/*.safetensors", nudge),
        ("style-lora", "style.safetensors", nudge),
    ]
    for name, pattern, edit in edits:
        (file,) = root.glob(pattern)
        content = file.read_bytes()
        edit(file)
        for steps in (2, 3):
            with pytest.raises(ToolkitError, match=rf"\(the content of --{name} has changed\)"):
                train("lcm-lora", **project | {"max_steps": steps})
        if name != "data":
            with pytest.raises(ToolkitError, match=f"--{name} has changed"):
                export(folder, tmp_path / "copy.safetensors")
        file.write_bytes(content)
    train("lcm-lora", **project)
    assert snapshot(folder) == before


def test_prompts_count_by_their_text_and_not_by_how_it_was_saved(quick, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    settings = quick(tmp_path / "run", data=prompts, max_steps=1)
    train("lcm-lora", **settings)
    prompts.write_bytes("\r\n\r\n".join(PROMPTS).encode("utf-8-sig"))
    train("lcm-lora", **settings | {"max_steps": 2})
    prompts.write_text("\n".join([*PROMPTS[:-1], "a short tree"]))
    with pytest.raises(ToolkitError, match="content of --data"):
        train("lcm-lora", **settings | {"max_steps": 2})


def test_a_methods_own_inputs_count_too(quick, students, tiny_dino, tiny_clip, tmp_path):
    start = shutil.copy(students("lcm-lora", "sd") / LORA_FILE, tmp_path / "start.safetensors")
    own = {"discriminator": shutil.copytree(tiny_dino, tmp_path / "dino"), "clip_model": tiny_clip}
    settings = quick(tmp_path / "run", init=start, max_steps=1, **own)
    train("add", **settings)
    nudge(start)
    with pytest.raises(ToolkitError, match="content of --init"):
        train("add", **settings)
    train("add", **settings | {"init": None})  # the run has no further need of it
    for name in ("dino", "clip"):
        nudge(tmp_path / name)
    with pytest.raises(ToolkitError, match=r"--discriminator has changed.*--clip-model has"):
        train("add", **settings | {"init": None})


@pytest.mark.parametrize("renamed", [False, True])
def test_a_moved_run_finds_its_inputs(project, tmp_path, renamed):
    project |= {"learning_rate_decay": "constant"}
    whole = train("lcm-lora", **project | {"output": tmp_path / "whole", "max_steps": 3})
    expected = generated(load(train("lcm-lora", **project)), PROMPT)
    root = (tmp_path / "project").move(tmp_path / "elsewhere")
    if renamed:  # and something else takes the old name
        shutil.copytree((root / "teacher").move(root / "base"), root / "teacher")
        nudge(root / "teacher" / "text_encoder")
    assert torch.equal(generated(load(root / "run"), PROMPT), expected)
    assert torch.equal(
        generated(load(export(root / "run", root / "a.safetensors")), PROMPT), expected
    )
    train("lcm-lora", root / "run" / "config.yaml", output=root / "run", max_steps=3)
    assert_same_weights(root / "run", whole)


def test_an_input_that_moved_alone_is_asked_for_and_checked(project, teachers, tmp_path):
    folder = train("lcm-lora", **project)
    expected = generated(load(folder), PROMPT)
    (tmp_path / "far" / "away").mkdir(parents=True)
    teacher = project["teacher"].move(tmp_path / "far" / "away" / "sd")
    with pytest.raises(ToolkitError, match=r"base model teacher.*base="):
        load(folder)
    with pytest.raises(ToolkitError, match="new path with --teacher"):
        export(folder, tmp_path / "merged", "diffusers")
    with pytest.raises(ToolkitError, match="--teacher has changed"):
        export(folder, tmp_path / "merged", "diffusers", "--teacher", teachers["sd-v"])
    merged = export(folder, tmp_path / "merged", "diffusers", "--teacher", teacher)
    assert_same_image(generated(load(merged), PROMPT), expected)
    train("lcm-lora", **project | {"teacher": teacher})  # finished, but it notes the new path
    assert torch.equal(generated(load(folder), PROMPT), expected)


def test_a_copy_never_loads_without_its_style_or_vae(project, tmp_path):
    folder = train("lcm-lora", **project)
    copy = export(folder, tmp_path / "other" / "machine" / "copy")
    given = {"base": project["teacher"], "style_lora": project["style_lora"], "vae": project["vae"]}
    for name, message in (("style_lora", "style LoRA style.safetensors"), ("vae", "VAE vae")):
        with pytest.raises(ToolkitError, match=f"{message}.*{name}="):
            load(copy, **given | {name: None})
    expected = generated(load(folder), PROMPT)
    assert torch.equal(generated(load(copy, **given), PROMPT), expected)
    shutil.copy(given.pop("style_lora"), copy / "renamed.bin")
    (copy / "renamed.bin").move(copy.parent / "my style.safetensors")
    assert torch.equal(generated(load(copy, **given), PROMPT), expected)
    assert str(tmp_path).encode() not in b"".join(x for x, _ in snapshot(copy).values())


def test_another_runs_lora_in_a_runs_folder_keeps_its_own_teacher(project, students, teachers):
    folder, other = train("lcm-lora", **project), students("lcm-lora", "sd")
    stray = shutil.copy(other / LORA_FILE, folder / "stray.safetensors")
    found = generated(load(stray, base=teachers["sd"]), PROMPT)
    assert torch.equal(found, generated(load(other), PROMPT))


def test_several_styles_all_apply(quick, teachers, students, tmp_path):
    first = students("lcm-lora", "sd") / LORA_FILE
    second = students("dmd2", "sd") / LORA_FILE
    styles = ["--style-lora", first, "--style-weight", 0.5, "--style-lora", second]
    command = ["train", "lcm-lora", *flags(quick(tmp_path / "run")), *map(str, styles)]
    assert "one --style-weight for each" in refusal(*command)
    run([*command, "--style-weight", "0.7"])
    stock = stock_lora(teachers["sd"], tmp_path / "run")
    for name, file in (("first", first), ("second", second)):
        stock.load_lora_weights(file, adapter_name=name)
    stock.set_adapters(["lcm", "first", "second"], [1.0, 0.5, 0.7])
    expected = generated(stock, PROMPT, num_inference_steps=4, guidance_scale=1)
    assert_same_image(generated(load(tmp_path / "run"), PROMPT), expected)
    assert "give --data once" in refusal(*command, "--data", tmp_path).lower()


def test_a_lora_file_knows_its_noise_schedule(quick, teachers, tmp_path):
    folder = train("lcm-lora", **quick(tmp_path / "run", "sd-v", zero_snr=True))
    copy = shutil.copy(folder / LORA_FILE, tmp_path / "copy.safetensors")
    stock = stock_lora(teachers["sd-v"], folder)
    stock.scheduler = LCMScheduler.from_config(stock.scheduler.config, rescale_betas_zero_snr=True)
    expected = generated(stock, PROMPT, num_inference_steps=4, guidance_scale=1)
    base = DiffusionPipeline.from_pretrained(teachers["sd"])  # marked epsilon
    base.scheduler.register_to_config(beta_end=0.02)
    base.save_pretrained(tmp_path / "base")
    assert_same_image(generated(load(copy, base=tmp_path / "base"), PROMPT), expected)


def test_a_whole_student_needs_its_teachers_parts_only_to_be_evaluated(project, tmp_path):
    copy = export(train("lcm", **project), tmp_path / "other" / "machine" / "copy", "diffusers")
    assert_same_image(generated(load(copy), PROMPT), generated(load(project["output"]), PROMPT))
    with pytest.raises(ToolkitError, match="needs the style LoRA"):
        evaluate(copy, teacher=project["teacher"], vae=project["vae"], output=tmp_path / "report")


@pytest.mark.parametrize("interrupted", [False, True])
def test_new_limits_get_data_for_their_size(quick, tmp_path, monkeypatch, interrupted):
    settings = quick(tmp_path, max_steps=1, validate_every=None)
    assert samples_of(train("lcm-lora", **settings)) == 1
    total_steps, expected = Budget.total_steps, iter([40, 4])

    def hopeful(self, step, seconds_per_step, *reserved):
        """Only the estimate before training has no reserve."""
        return total_steps(self, step, seconds_per_step, *reserved) if reserved else next(expected)

    monkeypatch.setattr(Budget, "total_steps", hopeful)
    settings |= {"max_steps": 3, "max_minutes": 10}
    if interrupted:  # before the new samples have reached a checkpoint
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            at_step(patch, 1, lambda: 1 / 0)
            train("lcm-lora", **settings)
    assert samples_of(train("lcm-lora", **settings)) == 40 * 4 // 8


@pytest.mark.parametrize("limits", [{"max_steps": 1}, {"max_steps": 1, "max_minutes": 10}])
@pytest.mark.parametrize("output", ["trial", "new"])
def test_a_trials_config_goes_on_with_data_for_the_new_limit(quick, tmp_path, limits, output):
    config = train("lcm-lora", **quick(tmp_path / "trial", **limits)) / "config.yaml"
    train("lcm-lora", config, output=tmp_path / "trial")
    longer = train("lcm-lora", config, output=tmp_path / output, max_steps=6)
    assert (
        yaml.safe_load((longer / "config.yaml").read_text())["max_steps"],
        samples_of(longer),
    ) == (6, 3)
