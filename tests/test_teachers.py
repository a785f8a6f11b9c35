"""Single-file checkpoints in and out, and teachers put together from several places."""

import json
import shutil

import pytest
import torch
from diffusers import AutoencoderKL, DiffusionPipeline, LCMScheduler
from safetensors.torch import load_file, save_file
from support import (
    REAL_ARCHITECTURES,
    assert_same_image,
    assert_same_to_rounding,
    assert_same_weights,
    build,
    generated,
    seeded,
)

from benchmarks.random_models import random_pipeline
from lcm_toolkit import ToolkitError, load, train
from lcm_toolkit.cli import run
from lcm_toolkit.families import family_of
from lcm_toolkit.families.ldm_reader import SD2_TELLTALE, SingleFile
from lcm_toolkit.families.ldm_writer import checkpoint_tensors
from lcm_toolkit.loaders.source import ModelSource
from lcm_toolkit.models.teacher import Teacher
from lcm_toolkit.settings import TeacherSettings

PROMPT = "a red fox"


def tensors_of(pipe):
    encoders = filter(None, [pipe.text_encoder, getattr(pipe, "text_encoder_2", None)])
    return {
        k: x.contiguous()
        for k, x in checkpoint_tensors(pipe.unet, pipe.vae, list(encoders)).items()
    }


@pytest.mark.skipif(
    not REAL_ARCHITECTURES.is_dir(), reason="the real checkpoints' tensor lists are absent"
)
@pytest.mark.parametrize("name", ["sd15", "sd21", "sdxl"])
def test_names_and_shapes_are_those_of_real_checkpoints(name):
    source = ModelSource(REAL_ARCHITECTURES / name)
    family = family_of(source)
    with torch.device("meta"):
        vae = AutoencoderKL.from_config(source.config("vae"))
        classes = {part: source.component_class(part) for part in family.text_encoders}
        encoders = [cls(cls.config_class(**source.config(part))) for part, cls in classes.items()]
        tensors = checkpoint_tensors(family.skeleton, vae, encoders)
    real = json.loads((source.folder / "single_file_tensors.json").read_text())
    assert {key: list(x.shape) for key, x in tensors.items()} == real


@pytest.mark.parametrize(
    ("method", "family"), [("lcm-lora", "sd"), ("lcm", "sd-v"), ("lcm", "sdxl")]
)
def test_a_single_file_export_draws_the_students_picture(
    students, teachers, tmp_path, method, family
):
    student, file = students(method, family), tmp_path / "student.safetensors"
    guidance = {"guidance_scale": 4.0} if method == "lcm" else {}
    baked = ["--guidance", "4"] if guidance else []
    run(["export", str(student), "--format", "single-file", "--output", str(file), *baked])
    assert ("v_pred" in load_file(file)) == (family == "sd-v")
    kind = type(DiffusionPipeline.from_pretrained(teachers[family]))
    stock = kind.from_single_file(str(file), config=str(teachers[family]), local_files_only=True)
    stock.scheduler = LCMScheduler.from_config(stock.scheduler.config)
    found = generated(stock, PROMPT, num_inference_steps=4, guidance_scale=1)
    ours = load(student, device="cpu")
    error = (found - generated(ours, PROMPT, **guidance)).abs().max()
    assert error < 0.01  # fp16 weights
    if guidance:
        assert (found - generated(ours, PROMPT, guidance_scale=2.0)).abs().max() > 5 * error


@pytest.mark.parametrize("family", ["sd", "sd-v", "sdxl"])
def test_a_single_file_teacher_gives_the_folders_student(quick, teachers, images, tmp_path, family):
    tensors = tensors_of(DiffusionPipeline.from_pretrained(teachers[family]))
    marker = {"v_pred": torch.empty(0)} if family == "sd-v" else {}
    save_file(tensors | marker, tmp_path / "my model.safetensors")
    from_file = {
        "teacher": tmp_path / "my model.safetensors",
        "teacher_config": teachers[family.removesuffix("-v")],
    }
    first = train("lcm-lora", **quick(tmp_path / "folder", family, data=images))
    second = train("lcm-lora", **quick(tmp_path / "file", data=images, **from_file))
    assert_same_to_rounding(first, second)
    torch.testing.assert_close(
        *(generated(load(x), PROMPT) for x in (first, second)), rtol=0, atol=2e-3
    )
    assert (
        str(tmp_path)
        not in (second / "README.md").read_text() + (second / "student.json").read_text()
    )


@pytest.mark.parametrize(
    ("extra", "header", "sidecar", "override", "expected"),
    [
        ({}, {}, "", {}, ("epsilon", False)),
        ({"v_pred", "ztsnr"}, {}, "", {}, ("v_prediction", True)),
        ({}, {"modelspec.prediction_type": "v"}, "", {}, ("v_prediction", False)),
        ({}, {}, 'model:\n  params:\n    parameterization: "v"\n', {}, ("v_prediction", False)),
        (
            {"v_pred", "ztsnr"},
            {},
            "",
            {"prediction_type": "epsilon", "zero_snr": False},
            ("epsilon", False),
        ),
        ({}, {}, "", {"prediction_type": "v_prediction", "zero_snr": True}, ("v_prediction", True)),
    ],
)
def test_prediction_is_detected_and_can_be_overridden(
    teachers, tmp_path, extra, header, sidecar, override, expected
):
    keys = ["cond_stage_model.transformer.x", "first_stage_model.x", *extra]
    save_file({key: torch.empty(0) for key in keys}, tmp_path / "a.safetensors", header or None)
    if sidecar:
        (tmp_path / "a.yaml").write_text(sidecar)
    settings = TeacherSettings(
        teacher=tmp_path / "a.safetensors", teacher_config=teachers["sd"], **override
    )
    schedule = family_of(Teacher(settings)).schedule
    assert (schedule.config["prediction_type"], schedule.grid(1)[0].alpha < 1e-9) == expected
    assert schedule.config["beta_end"] == 0.012


@pytest.mark.parametrize(("spread", "expected"), [(0.05, "epsilon"), (0.15, "v_prediction")])
def test_an_unmarked_sd2_file_is_judged_by_its_weights(tmp_path, spread, expected):
    tensors = {
        "cond_stage_model.model.x": torch.empty(0),
        SD2_TELLTALE: torch.tensor([-spread, spread]),
    }
    save_file(tensors, tmp_path / "a.safetensors")
    assert SingleFile(tmp_path / "a.safetensors").prediction() == {"prediction_type": expected}


def test_files_that_are_no_teacher_say_why(quick, teachers, students, tmp_path):
    tensors = tensors_of(random_pipeline("tiny-sd"))
    save_file(
        {k: x for k, x in tensors.items() if "first_stage" not in k},
        tmp_path / "no-vae.safetensors",
    )
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "no-vae.safetensors").read_bytes()[:-99])
    (tmp_path / "old.ckpt").write_bytes(b"pickle")
    cases = {
        tmp_path / "old.ckpt": "can run code",
        tmp_path / "cut.safetensors": "not a whole safetensors file",
        tmp_path / "no-vae.safetensors": "holds no VAE",
        students("lcm-lora", "sd") / "pytorch_lora_weights.safetensors": "not a whole SD1",
    }
    for file, message in cases.items():
        with pytest.raises(ToolkitError, match=message):
            train(
                "lcm-lora", **quick(tmp_path / "run", teacher=file, teacher_config=teachers["sd"])
            )
        assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.parametrize("as_file", [False, True])
def test_a_replacement_vae(quick, teachers, images, tmp_path, as_file):
    pipe = DiffusionPipeline.from_pretrained(teachers["sd"])
    pipe.vae.encoder.conv_in.weight.data.neg_()
    pipe.save_pretrained(tmp_path / "whole")
    vae = tmp_path / ("vae.safetensors" if as_file else "vae")
    if as_file:
        prefix = "first_stage_model."
        save_file(
            {k.removeprefix(prefix): x for k, x in tensors_of(pipe).items() if prefix in k}, vae
        )
    else:
        pipe.vae.register_to_config(scaling_factor=1.0)  # the teacher's must prevail
        pipe.vae.save_pretrained(vae)
    train("lcm", **quick(tmp_path / "own", data=images))  # fills the cache with the other latents
    replaced = train("lcm", **quick(tmp_path / "replaced", data=images, vae=vae))
    expected = train("lcm", **quick(tmp_path / "expected", data=images, teacher=tmp_path / "whole"))
    assert_same_weights(replaced, expected)
    assert torch.equal(generated(load(replaced), PROMPT), generated(load(expected), PROMPT))


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_the_teacher_draws_as_stock_does_with_a_style_and_a_negative_prompt(
    quick, teachers, students, tmp_path, family
):
    style = shutil.copy(students("lcm-lora", family) / "pytorch_lora_weights.safetensors", tmp_path)
    encoder = DiffusionPipeline.from_pretrained(teachers[family]).text_encoder
    weights = load_file(style)
    for name, layer in encoder.named_modules():
        if name.endswith("_proj"):
            path = name.removeprefix("text_model.").replace(".", "_")
            key = f"lora_te{'1' if family == 'sdxl' else ''}_text_model_{path}"
            down, up = torch.randn(2, 2, layer.in_features, generator=seeded())
            weights |= {
                f"{key}.lora_down.weight": down.clone(),
                f"{key}.lora_up.weight": up.T.contiguous(),
            }
            weights[f"{key}.alpha"] = torch.tensor(0.5)
    save_file(weights, style := tmp_path / "style.safetensors")
    altered = {"style_lora": style, "style_weight": 0.6, "negative_prompt": "blurry"}
    method, encoder = build("lcm-lora", **quick(tmp_path / "run", family, **altered))
    teacher, noise = method.networks.teacher, torch.randn(1, 4, 8, 8, generator=seeded())
    ours = teacher.sample(noise[None], encoder.condition([PROMPT]), teacher.schedule.grid(3))

    stock = DiffusionPipeline.from_pretrained(
        teachers[family], scheduler=teacher.schedule.scheduler
    )
    stock.load_lora_weights(style, adapter_name="style")
    stock.set_adapters("style", 0.6)
    assert "text_encoder" in stock.get_list_adapters()
    call = {
        "num_inference_steps": 3,
        "guidance_scale": 3,
        "latents": noise,
        "output_type": "latent",
    }
    torch.testing.assert_close(
        ours, stock(PROMPT, negative_prompt="blurry", **call).images, rtol=1e-3, atol=1e-3
    )

    student = train("lcm-lora", **quick(tmp_path / "run", family, **altered))
    stock.scheduler = LCMScheduler.from_config(stock.scheduler.config)
    stock.load_lora_weights(student, adapter_name="lcm")
    stock.set_adapters(["style", "lcm"], [0.6, 1.0])
    expected = generated(stock, PROMPT, num_inference_steps=4, guidance_scale=1)
    torch.testing.assert_close(
        generated(load(student, device="cpu"), PROMPT), expected, rtol=0, atol=1e-3
    )
    run(["export", str(student), "--format", "diffusers", "--output", str(tmp_path / "merged")])
    torch.testing.assert_close(
        generated(load(tmp_path / "merged", device="cpu"), PROMPT), expected, rtol=0, atol=1e-3
    )


def test_sd2s_open_clip_layout_survives_from_single_file(tmp_path):
    original = random_pipeline("tiny-sd", "v_prediction")
    original.text_encoder.config.hidden_act = "gelu"
    original.save_pretrained(tmp_path / "folder")
    folder = DiffusionPipeline.from_pretrained(tmp_path / "folder")
    tensors = tensors_of(folder)
    assert "cond_stage_model.model.transformer.resblocks.2.attn.in_proj_weight" in tensors
    save_file(tensors, file := tmp_path / "sd2.safetensors")
    loaded = type(folder).from_single_file(
        str(file), config=str(tmp_path / "folder"), local_files_only=True
    )
    assert_same_image(*(generated(x, PROMPT, num_inference_steps=2) for x in (loaded, folder)))
