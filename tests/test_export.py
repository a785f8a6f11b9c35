"""Exports open in stock diffusers, and draw there what the trained student draws."""

import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import yaml
from diffusers import StableDiffusionPipeline, StableDiffusionXLPipeline, UNet2DConditionModel
from safetensors import safe_open
from support import (
    REAL_ARCHITECTURES,
    assert_same_image,
    build,
    generate_with_stock_diffusers,
    generated,
    last_checkpoint,
    seeded,
)

import lcm_toolkit
from benchmarks.random_models import ARCHITECTURES
from lcm_toolkit.cli import run
from lcm_toolkit.diffusion.guidance import Guidance
from lcm_toolkit.families.sd import StableDiffusion
from lcm_toolkit.families.sdxl import StableDiffusionXL
from lcm_toolkit.models.autoencoder import Autoencoder
from lcm_toolkit.models.lora import factors_of, with_adapters

RUNS = [(m, f) for m in ("lcm-lora", "lcm") for f in ("sd", "sd-v", "sdxl", "pixel")]
PROMPT, GUIDANCE = "a red fox", 2.0


@pytest.fixture(scope="module")
def stock_pictures(students, teachers, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("stock"), {}
    for method, family in RUNS:
        student, name = students(method, family), f"{method}-{family}"
        is_lora = method == "lcm-lora" and family != "pixel"
        text = {} if family == "pixel" else {"prompt": PROMPT}
        steered = {"guidance_scale": GUIDANCE} if method == "lcm" and text else {}
        files = {"model": teachers[family], "lora": student} if is_lora else {"model": student}
        explicit = {"num_inference_steps": 4} | ({"guidance_scale": 1.0} if is_lora else steered)
        custom = {"custom_pipeline": student, "trust_remote_code": True}
        jobs[f"{name}/stock"] = files | {"call": text | explicit}
        jobs[f"{name}/custom"] = files | {"call": text | steered, "loading": custom}
        if is_lora:
            run(["export", str(student), "--format", "diffusers", "--output", str(folder / name)])
            # Left at its default, guidance_scale must not guide a second time.
            jobs[f"{name}/merged"] = {
                "model": folder / name,
                "call": text | {"num_inference_steps": 4},
            }
    return generate_with_stock_diffusers(jobs, folder)


def trained_picture(method_name, student, family, trained=True):
    """What the training code's own student draws, with the checkpoint's weights."""
    method, encoder = build(method_name, config=student / "config.yaml")
    networks = method.networks
    if trained:
        for name, weight in last_checkpoint(student).items():
            networks.trainable[name].data.copy_(weight)
    generator, shape = seeded(), encoder.family.latent_shape(encoder.resolution)
    noises = torch.stack([torch.randn(1, *shape, generator=generator) for _ in range(4)])
    visited = [799, 599, 399, 199] if family == "pixel" else [999, 759, 499, 259]
    schedule = method.spec.schedule
    steered = replace(networks.student, guidance=Guidance("embedded", GUIDANCE, GUIDANCE))
    latents = steered.sample(
        noises, encoder.condition([PROMPT]), schedule.points(schedule.levels[visited])
    )
    return (Autoencoder(encoder.family, encoder.device).decode(latents) / 2 + 0.5).clamp(0, 1)


@pytest.mark.parametrize(("method", "family"), RUNS)
def test_every_route_draws_the_trained_students_picture(students, stock_pictures, method, family):
    student, name = students(method, family), f"{method}-{family}/"
    expected = trained_picture(method, student, family)
    assert (expected - trained_picture(method, student, family, trained=False)).abs().max() > 0.02
    options = {} if family == "pixel" else {"prompt": PROMPT}
    options |= {"guidance_scale": GUIDANCE} if method == "lcm" and options else {}
    routes = {"load": generated(lcm_toolkit.load(student, device="cpu"), **options)}
    routes |= {key: x for key, x in stock_pictures.items() if key.startswith(name) and x.ndim}
    assert len(routes) >= 3
    assert_same_image(routes, dict.fromkeys(routes, expected))


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_stock_diffusers_loads_every_lora_layer(students, stock_pictures, family):
    trained_layers = len(last_checkpoint(students("lcm-lora", family))) // 2
    assert stock_pictures[f"lcm-lora-{family}/stock/layers"] == trained_layers


def full_size_lora(name):
    with torch.device("meta"):
        unet = UNet2DConditionModel(**ARCHITECTURES[name]["unet"])
        unet = with_adapters(unet, StableDiffusion.lora_targets, rank=64, alpha=8)
    layers = factors_of(dict(unet.named_parameters()), alpha=8)
    family = object.__new__(StableDiffusionXL if name == "sdxl" else StableDiffusion)
    family.config = unet.config
    return layers, family.lora_tensors(layers)


@pytest.mark.parametrize(
    ("name", "pipeline", "count", "parameters"),
    [
        ("sd15", StableDiffusionPipeline, 278, 67_252_224),
        ("sdxl", StableDiffusionXLPipeline, 788, 196_751_360),
    ],
)
def test_full_size_layer_names_and_shapes_come_back_through_diffusers(
    name, pipeline, count, parameters
):
    layers, tensors = full_size_lora(name)
    assert (len(layers), len(tensors)) == (count, 3 * count)
    assert sum(x.numel() for x in tensors.values() if x.ndim) == parameters
    with torch.device("meta"):
        unet = UNet2DConditionModel(**ARCHITECTURES[name]["unet"])
        weights, alphas = pipeline.lora_state_dict(tensors, unet_config=unet.config)
        pipeline.load_lora_into_unet(weights, alphas, unet, "default", low_cpu_mem_usage=True)
    loaded = factors_of(dict(unet.named_parameters()), alpha=8)
    shapes = [
        {k: (f.down.shape, f.up.shape) for k, f in found.items()} for found in (loaded, layers)
    ]
    assert shapes[0] == shapes[1]
    assert {unet.get_submodule(path).scaling["default"] for path in layers} == {8 / 64}


@pytest.mark.skipif(
    not REAL_ARCHITECTURES.is_dir(), reason="the real checkpoints' tensor lists are absent"
)
def test_sdxl_keys_name_layers_of_a_real_single_file_checkpoint():
    """ComfyUI and A1111 find a layer by its path in the checkpoint, with underscores."""
    real = json.loads((REAL_ARCHITECTURES / "sdxl" / "single_file_tensors.json").read_text())
    shapes = {
        name.replace("model.diffusion_model.", "lora_unet_")
        .removesuffix(".weight")
        .replace(".", "_"): shape
        for name, shape in real.items()
    }
    tensors = full_size_lora("sdxl")[1]
    for key in (key.removesuffix(".alpha") for key in tensors if key.endswith(".alpha")):
        down, up = tensors[f"{key}.lora_down.weight"], tensors[f"{key}.lora_up.weight"]
        assert shapes[key] == [len(up), *down.shape[1:]]


def test_the_header_tells_a1111_the_family(students):
    with safe_open(students("lcm-lora", "sdxl") / "pytorch_lora_weights.safetensors", "pt") as file:
        assert file.metadata()["ss_base_model_version"] == "sdxl_base_v1-0"
    for width, marked in ((768, False), (1024, True)):
        family = SimpleNamespace(config=SimpleNamespace(cross_attention_dim=width))
        assert ("ss_v2" in StableDiffusion.kohya_family(family)) == marked


def test_any_kept_checkpoint_exports_and_nothing_is_overwritten(quick, teachers, tmp_path):
    shared = {"learning_rate_decay": "constant", "checkpoint_every": 1}
    long = lcm_toolkit.train("lcm-lora", **quick(tmp_path / "long", max_samples=2, **shared))
    short = lcm_toolkit.train(
        "lcm-lora", **quick(tmp_path / "short", max_samples=2, max_steps=2, **shared)
    )
    file = tmp_path / "step2.safetensors"
    command = ["export", str(long), "--format", "lora", "--output", str(file), "--checkpoint"]
    with pytest.raises(lcm_toolkit.ToolkitError, match="its steps are 2, 3"):
        run([*command, "1"])
    run([*command, "2"])
    exported = lcm_toolkit.load(file, base=teachers["sd"])
    assert torch.equal(generated(exported, PROMPT), generated(lcm_toolkit.load(short), PROMPT))
    with pytest.raises(lcm_toolkit.ToolkitError, match="already holds"):
        run([*command, "3"])


@pytest.mark.parametrize(
    ("method", "family"), [("lcm-lora", "sd"), ("lcm", "sdxl"), ("lcm", "pixel")]
)
def test_the_cards_code_runs(students, teachers, tmp_path, monkeypatch, method, family):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    student = students(method, family)
    card = (student / "README.md").read_text()
    card = card.replace("path/to/this/model", str(student)).replace(
        "path/to/teacher", str(teachers[family])
    )
    scope, drawn = {}, []
    for block in re.findall(r"```python\n(.*?)```", card, re.S):
        torch.manual_seed(0)
        exec(
            re.sub(r"image = ", "torch.manual_seed(0); image = ", block),
            scope := scope | {"torch": torch},
        )
        drawn.append(scope["image"].tobytes())
    assert drawn == [drawn[0]] * 2


def test_the_card_keeps_the_licence_and_shows_names_as_text(quick, teachers, tmp_path):
    teacher = shutil.copytree(teachers["sd"], tmp_path / "<img src=x> [a](b) *c*")
    (teacher / "README.md").write_text("---\nlicense: creativeml-openrail-m\n---\n")
    student = lcm_toolkit.train("lcm-lora", **quick(tmp_path / "run", teacher=teacher))
    _, header, body = (student / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["license"] == "creativeml-openrail-m"
    assert "# &#60;img src=x&#62; &#91;a&#93;(b) &#42;c&#42; in 1-4 steps" in body
    assert "<img" not in body
