"""Single files as models, merging into them, their workflows, clip skip, and `generate`."""

import inspect
import json
import re
import shutil

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint
from PIL import Image
from safetensors.torch import load_file, save_file
from support import (
    REAL_ARCHITECTURES,
    assert_same_image,
    export,
    generated,
    refusal,
    seeded,
    stock_lora,
)
from test_tasks import MASK, START
from test_teachers import tensors_of
lazy import open_clip

from lcm_toolkit import ToolkitError, evaluate, load, train
from lcm_toolkit.cli import main
from lcm_toolkit.families import family_of
from lcm_toolkit.families.ldm_reader import FAMILIES
from lcm_toolkit.inference.locating import locate
from lcm_toolkit.loaders.source import LORA_FILE, ModelSource
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.settings import TeacherSettings

PROMPT = "a red fox"
FEW = {"num_inference_steps": 4, "guidance_scale": 1}


def assert_same_to_fp16(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0.01)


def command(*words):
    main(list(map(str, words)))


@pytest.fixture(scope="module")
def checkpoints(teachers):
    pipes = {x: diffusers.DiffusionPipeline.from_pretrained(teachers[x]) for x in ("sd", "sdxl")}
    return {name: tensors_of(pipe) for name, pipe in pipes.items()}


@pytest.mark.parametrize(("method", "family"), [("lcm", "sd-v"), ("lcm-lora", "sdxl")])
def test_our_single_file_loads_with_nothing_beside_it(students, tmp_path, method, family):
    student, guidance = students(method, family), 4.0 if method == "lcm" else None
    baked = ["--guidance", guidance] if guidance else []
    file = export(student, tmp_path / "a.safetensors", "single-file", *baked)
    expected = generated(load(student), PROMPT, guidance_scale=guidance)
    assert_same_to_fp16(generated(load(file), PROMPT), expected)
    assert str(student.parent.parent).encode() not in file.read_bytes()


def test_evaluate_takes_a_single_file(students, teachers, tmp_path, monkeypatch):
    monkeypatch.setattr("lcm_toolkit.evaluation.baselines.STEPS", (1,))
    monkeypatch.setattr("lcm_toolkit.evaluation.evaluate.COLUMNS", 1)
    monkeypatch.setattr("lcm_toolkit.evaluation.evaluate.publish", lambda *_: None)
    monkeypatch.setattr("lcm_toolkit.evaluation.evaluate.load_metrics", lambda *_: ([], {}))
    student = students("lcm-lora", "sd")
    file = export(student, tmp_path / "a.safetensors", "single-file")
    options = {"teacher": teachers["sd"], "compare": student, "samples": 8, "teacher_steps": 1}
    *_, merged, lora = evaluate(file, output=tmp_path / "report", **options).rows
    pixels = [torch.tensor(list(row.images[0].tobytes())) for row in (merged, lora)]
    torch.testing.assert_close(*pixels, rtol=0, atol=2)


def standard_teacher(folder, name):
    prefix = next(prefix for prefix, family in FAMILIES.items() if family == name)
    keys = (f"{prefix}x", "first_stage_model.x")
    save_file({key: torch.empty(0) for key in keys}, folder / "a.safetensors")
    return Teacher(TeacherSettings(teacher=folder / "a.safetensors"))


@pytest.mark.skipif(not REAL_ARCHITECTURES.is_dir(), reason="the real configs are absent")
@pytest.mark.parametrize(("name", "folder"), [("sd1", "sd15"), ("sd2", "sd21"), ("sdxl", "sdxl")])
def test_a_single_file_gets_its_familys_real_configs(own_hub, tmp_path, name, folder):
    ours, real = standard_teacher(tmp_path, name), ModelSource(REAL_ARCHITECTURES / folder)

    def settings(source, part):
        if part == "scheduler":
            return dict(source.load(part).config)
        kind, config = source.component_class(part), source.config(part)
        if "text" in part:
            return kind.config_class.from_dict(config).to_dict() | {"dtype": None, "dropout": 0}
        usual = inspect.signature(kind).parameters
        return {name: config.get(name, x.default) or None for name, x in usual.items()}

    for part in (*ours.weighted, "scheduler"):
        found, expected = settings(ours, part), settings(real, part)
        names = [name for name in found if not re.match("_|transformers|architectures", name)]
        assert {k: json.dumps(found[k]) for k in names} == {
            k: json.dumps(expected[k]) for k in names
        }
    names = json.loads((real.folder / "single_file_tensors.json").read_text())
    converted = (
        convert_ldm_unet_checkpoint({k: k for k in names}, x.config("unet")) for x in (ours, real)
    )
    assert next(converted) == next(converted)


def test_its_tokenizers_are_clips_and_need_no_network(own_hub, tmp_path):
    teacher, text = standard_teacher(tmp_path, "sdxl"), "Two naïve owls' lighthouse, 35mm 東京"
    expected = open_clip.tokenize(text)[0].tolist()
    assert teacher.load("tokenizer_2")(text, padding="max_length").input_ids == expected
    assert teacher.load("tokenizer").pad_token_id == max(expected)


@pytest.mark.parametrize(
    ("family", "pattern", "replacement"),
    [("sdxl", "text_projection$", "text_projection.weight"), ("sd", r"text_model\.", "")],
)
def test_other_tools_names_for_text_weights(
    teachers, checkpoints, tmp_path, family, pattern, replacement
):
    tensors = {
        re.sub(pattern, replacement, name): x.T.contiguous() if "text_projection" in name else x
        for name, x in checkpoints[family].items()
    }
    save_file(tensors, file := tmp_path / "a.safetensors")
    with pytest.raises(ToolkitError, match="--teacher-config"):
        load(file)
    source = locate(file, {"teacher_config": teachers[family]}).family.source
    part = source.weighted[-1]
    expected = ModelSource(teachers[family]).load(part).state_dict()
    torch.testing.assert_close(source.load(part).state_dict(), expected, rtol=0, atol=0)


def test_a_run_that_took_its_configs_from_the_hub_resumes(
    own_hub, quick, teachers, students, tmp_path
):
    own_hub.publish("someone/configs", teachers["sd"])
    file = export(students("lcm-lora", "sd"), tmp_path / "a.safetensors", "single-file")
    settings = quick(tmp_path / "run", teacher=file, vae=teachers["sd"], max_steps=1, max_samples=1)
    record = train("lcm-lora", **settings, teacher_config="someone/configs") / "run.json"
    record.write_text(record.read_text().replace('"someone/configs"', "null"))
    own_hub.files.clear()
    train("lcm-lora", **settings | {"max_steps": 2})
    assert json.loads((tmp_path / "run" / "student.json").read_text())["step"] == 2


@pytest.mark.parametrize("output", ["merged.safetensors", "merged"])
def test_a_downloaded_lora_merges_into_a_checkpoint(
    teachers, students, checkpoints, tmp_path, output
):
    save_file(checkpoints["sd"], base := tmp_path / "base.safetensors")
    save_file(load_file(students("lcm-lora", "sd") / LORA_FILE), lora := tmp_path / LORA_FILE)
    merge = ["export", lora, "--base", base, "--teacher-config", teachers["sd"], "--output"]
    command(*merge, tmp_path / output)
    expected = generated(stock_lora(teachers["sd"], lora), PROMPT, **FEW)
    assert_same_to_fp16(generated(load(tmp_path / output), PROMPT), expected)
    assert "already holds" in refusal(*merge, tmp_path / output)
    assert "whole model" in refusal("export", teachers["sd"], *merge[2:], tmp_path / "b")


def test_a_runs_lora_merges_into_another_base(students, teachers, tmp_path):
    student, base = students("lcm-lora", "sd"), students("lcm", "sd")
    command("export", student, "--base", base, "--output", tmp_path / "merged")
    expected = generated(load(student, base=base), PROMPT)
    assert_same_image(generated(load(tmp_path / "merged"), PROMPT), expected)


def test_a_file_of_the_network_alone_loads_on_its_base(teachers, tmp_path):
    stock = diffusers.DiffusionPipeline.from_pretrained(teachers["sd"])
    stock.unet.conv_out.weight.data.neg_()
    save_file(
        stock.unet.state_dict(), file := tmp_path / "sdxl_lightning_1step_unet_x0.safetensors"
    )
    stock.scheduler = diffusers.EulerDiscreteScheduler.from_config(
        stock.scheduler.config, timestep_spacing="trailing", prediction_type="sample"
    )
    expected = generated(stock, PROMPT, num_inference_steps=1, guidance_scale=0)
    assert_same_image(generated(load(file, base=teachers["sd"]), PROMPT), expected)


def test_a_lora_inpaints_on_a_nine_channel_base(teachers, students, quick, tmp_path):
    student, kind = students("lcm-lora", "sd"), diffusers.StableDiffusionInpaintPipeline
    torch.manual_seed(0)
    config = ModelSource(teachers["sd"]).config("unet")
    unet = diffusers.UNet2DConditionModel.from_config(config | {"in_channels": 9})
    save_file(
        tensors_of(kind.from_pretrained(teachers["sd"], unet=unet)), tmp_path / "a.safetensors"
    )
    base = {"base": tmp_path / "a.safetensors", "teacher_config": teachers["sd"]}
    call = {"image": START, "mask_image": MASK.crop((8, 0, 24, 16))}
    expected = generated(stock_lora(teachers["sd"], student, kind, unet=unet), "a", **call, **FEW)
    assert_same_image(generated(load(student, task="inpainting", **base), "a", **call), expected)
    with pytest.raises(ToolkitError, match='task="inpainting"'):
        load(student, **base)
    with pytest.raises(ToolkitError, match="is an inpainting model"):
        train("lcm", **quick(tmp_path / "run", teacher=base.pop("base"), **base))


def nodes_of(file):
    """The inputs of each node that leads to the image, with the linked nodes in place of links."""
    graph = json.loads(file.read_text())

    def node(key):
        inputs = graph[key]["inputs"].items()
        return {name: node(x[0]) if isinstance(x, list) else x for name, x in inputs}

    return node(max(graph, key=int))["images"]


@pytest.mark.parametrize(
    ("family", "prediction", "name", "sampler", "timesteps"),
    [
        ("sd", "lcm", "lcm", "lcm", "lcm"),
        ("sd-v", "v_prediction", "lcm", "lcm", "lcm"),
        ("sd", "eps", "dmd2", "lcm", "eps"),
        ("sd", "eps", "lightning_4step", "euler", "eps"),
    ],
)
def test_the_workflow_samples_as_the_student_does(
    teachers, students, tmp_path, family, prediction, name, sampler, timesteps
):
    file = students("lcm-lora", family) / "comfyui_workflow.json"
    if name != "lcm":
        lora = tmp_path / f"{name}.safetensors"
        save_file(load_file(file.with_name(LORA_FILE)), lora)
        export(lora, tmp_path / "a.safetensors", "single-file", "--base", teachers[family])
        file = tmp_path / "a.comfyui.json"
    found = nodes_of(file)["samples"]
    assert (found["model"]["sampling"], found["model"]["zsnr"]) == (prediction, False)
    assert (found["sigmas"]["model"]["sampling"], found["sigmas"]["steps"]) == (timesteps, 4)
    assert (found["sampler"]["sampler_name"], found["cfg"]) == (sampler, 1)
    loader = found["model"]["model"]
    assert loader.get("lora_name", loader.get("ckpt_name")) in (LORA_FILE, "a.safetensors")


def test_clip_skip_trains_and_travels_with_the_student(quick, teachers, students, tmp_path):
    style = shutil.copy(students("lcm-lora", "sd") / LORA_FILE, tmp_path / 'my "ink".safetensors')
    changes = {"clip_skip": 2, "zero_snr": True, "style_lora": style, "style_weight": 0.5}
    run = train("lcm-lora", **quick(tmp_path / "run", "sd-v", max_steps=1, **changes))
    found = nodes_of(run / "comfyui_workflow.json")["samples"]
    clip = found["positive"]["clip"]
    assert clip["stop_at_clip_layer"] == -2 and found["model"]["zsnr"]
    assert (clip["clip"]["lora_name"], clip["clip"]["strength_clip"]) == (style.name, 0.5)
    assert "del pipe.text_encoder.encoder.layers[-1:]" in (run / "README.md").read_text()

    whole = load(teachers["sd"])
    expected = whole.encode_prompt(PROMPT, "cpu", 1, False, clip_skip=1)[0]
    student = locate(run, {})
    encode = student.family.prompt_encoder(torch.device("cpu"), torch.float32)
    torch.testing.assert_close(encode([PROMPT], False)[0]["text"], expected[0])
    assert student.family.prompt_digest() != family_of(ModelSource(teachers["sd"])).prompt_digest()
    for model in (run, export(run, tmp_path / "a.safetensors", "single-file")):
        pipe = load(model)
        for again in (None, 1):
            text = pipe.encode_prompt(PROMPT, "cpu", 1, False, clip_skip=again)[0]
            assert_same_to_fp16(text, expected)


def test_clip_skip_is_counted_as_in_a1111(teachers):
    assert not Teacher(TeacherSettings(teacher=teachers["sdxl"], clip_skip=2)).skipped_layers
    for family, message in (("sdxl", "no higher"), ("sd", "below 3"), ("pixel", "SD and SDXL")):
        with pytest.raises(ToolkitError, match=message):
            load(teachers[family], clip_skip=3)


@pytest.mark.parametrize("task", ["text-to-image", "image-to-image", "inpainting"])
def test_generate_draws_what_its_png_says(students, tmp_path, task):
    student, prompt = students("lcm-lora", "sd"), "狐\nSteps: 9, Seed: 1"
    start, mask = START.resize((24, 16)), MASK.crop((-8, 0, 16, 16))
    start.save(tmp_path / "in.png")
    mask.save(tmp_path / "mask.png")
    given = ["--image", tmp_path / "in.png", "--strength", 0.6]
    more, call = {
        "text-to-image": (["--resolution", "24x16"], {}),
        "image-to-image": (given, {"image": start, "strength": 0.6}),
        "inpainting": (
            [*given, "--mask", tmp_path / "mask.png"],
            {"image": start, "mask_image": mask, "strength": 0.6},
        ),
    }[task]
    call |= {} if task == "image-to-image" else {"width": 24, "height": 16}
    texts = ["--prompt", prompt, "--negative-prompt", "blur", "--seed", 3]
    command("generate", student, *texts, *more, "--output", tmp_path / "out")
    image = Image.open(next(tmp_path.glob("out/*.png")))
    expected = load(student, task=task)(
        prompt, negative_prompt="blur", true_cfg_scale=1.5, generator=seeded(3), **call
    )
    assert image.tobytes() == expected.images[0].tobytes()
    assert json.loads(image.text["lcm_toolkit"])["prompt"] == prompt
    _, negative, settings = image.text["parameters"].split("\n")
    assert negative == "Negative prompt: blur" and str(student.parent) not in str(image.text)
    assert settings.startswith(
        "Steps: 4, Sampler: LCMScheduler, CFG scale: 1.5, Seed: 3, Size: 24x16"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--negative-prompt", "blur"], "cannot be guided away"),
        (["--strength", 0.5], "need an --image"),
        (["--image", "missing.png"], "Cannot read"),
        (["--resolution", "8x8x8"], "WIDTHxHEIGHT"),
    ],
)
def test_generate_refuses_what_would_have_no_effect(students, tmp_path, words, message):
    model = students("lcm", "sd")
    assert message in refusal("generate", model, "--prompt", "a", "--output", tmp_path, *words)
