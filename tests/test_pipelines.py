"""The custom pipelines and `load`."""

import json
import shutil

import pytest
import torch
from diffusers import (
    DDIMScheduler,
    DiffusionPipeline,
    EulerDiscreteScheduler,
    LatentConsistencyModelPipeline,
    LCMScheduler,
)
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from diffusers.utils import convert_state_dict_to_kohya
from lcm_toolkit.pipelines.scheduling_few_step import FewStepScheduler
from peft import get_peft_model_state_dict
from safetensors.torch import save_file
from support import assert_same_image, generated, seeded, stock_lora
from transformers import CLIPConfig, CLIPImageProcessor

from benchmarks.plain_lcm import add_lora
from lcm_toolkit import ToolkitError, load, optimize, train

PROMPT = "a red fox"


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_guidance_is_applied_twice_only_on_purpose(students, teachers, family):
    student = students("lcm-lora", family)
    pipe, stock = load(student, device="cpu"), stock_lora(teachers[family], student)
    with pytest.warns(UserWarning, match="guidance_scale=7.5 is ignored"):
        assert torch.equal(generated(pipe, PROMPT, guidance_scale=7.5), generated(pipe, PROMPT))
    with pytest.warns(UserWarning, match="negative_prompt has no effect"):
        generated(pipe, PROMPT, negative_prompt="blur")
    twice = generated(
        stock, PROMPT, num_inference_steps=4, guidance_scale=1.5, negative_prompt="blur"
    )
    assert_same_image(generated(pipe, PROMPT, true_cfg_scale=1.5, negative_prompt="blur"), twice)


def test_a_guidance_input_is_kept_inside_its_trained_range(students):
    pipe = load(students("lcm", "sd"))
    assert torch.equal(generated(pipe, PROMPT), generated(pipe, PROMPT, guidance_scale=2.0))
    with pytest.warns(UserWarning, match="using 5.0"):
        beyond = generated(pipe, PROMPT, guidance_scale=12)
    assert torch.equal(beyond, generated(pipe, PROMPT, guidance_scale=5))
    assert not torch.equal(beyond, generated(pipe, PROMPT))


def test_diffusers_conventions_hold(students):
    pipe, seen = load(students("lcm-lora", "sd"), device="cpu"), []
    batch = pipe(["a cake", PROMPT], generator=[seeded(1), seeded(0)], output_type="pt").images
    torch.testing.assert_close(batch[1:], generated(pipe, PROMPT), atol=1e-4, rtol=0)
    embeddings = pipe.encode_prompt(PROMPT, "cpu", 1, False)[0]
    watched = generated(
        pipe,
        prompt_embeds=embeddings,
        callback_on_step_end=lambda p, i, t, k: seen.append(int(t)) or k,
    )
    assert torch.equal(watched, generated(pipe, PROMPT))
    assert seen == [999, 759, 499, 259]


def test_the_trained_resolution_is_the_default(quick, tmp_path):
    student = train("lcm-lora", **quick(tmp_path, resolution=24))
    assert load(student)(PROMPT).images[0].size == (24, 24)


def test_the_scheduler_keeps_a_schedule_that_was_left_at_its_defaults():
    original = DDIMScheduler()
    replaced = FewStepScheduler.replacing(original, on_latents=True)
    assert torch.equal(replaced.alphas_cumprod, original.alphas_cumprod)


@pytest.mark.parametrize(
    "speed_up", [lambda pipe: pipe, lambda pipe: optimize(pipe, compile=False)]
)
@pytest.mark.parametrize("extra", [{}, {"eta": 0.0}], ids=["direct", "stock loop"])
@pytest.mark.parametrize(
    ("part", "stage"),
    [("text_encoder", "text encoder"), ("unet.conv_in", "U-Net"), ("vae.decoder", "VAE decoder")],
)
def test_non_finite_values_name_their_stage(students, speed_up, extra, part, stage):
    pipe = speed_up(load(students("lcm-lora", "sd")))
    component, _, inner = part.partition(".")
    next(getattr(pipe, component).get_submodule(inner).parameters()).fill_(torch.nan)
    with pytest.raises(FloatingPointError, match=f"The {stage} gave"):
        pipe(PROMPT, **extra)


def test_the_base_models_safety_checker_stays_in_force(quick, teachers, tmp_path):
    tiny = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    vision = tiny | {"image_size": 16, "patch_size": 8}
    checker = StableDiffusionSafetyChecker(CLIPConfig(vision_config=vision, projection_dim=8))
    checker.concept_embeds_weights.data.fill_(-2)  # flags everything
    extractor = CLIPImageProcessor(size=16, crop_size=16)
    base = DiffusionPipeline.from_pretrained(
        teachers["sd"], safety_checker=checker, feature_extractor=extractor
    )
    base.save_pretrained(tmp_path / "base")
    for method in ("lcm-lora", "lcm"):
        pipe = load(train(method, **quick(tmp_path / method, teacher=tmp_path / "base")))
        for result in (pipe(PROMPT), optimize(pipe, compile=False)(PROMPT)):
            assert result.nsfw_content_detected == [True]
            assert result.images[0].getbbox() is None


def test_a_saved_pipeline_opens_in_stock_diffusers(students, tmp_path):
    pipe = load(students("lcm", "sdxl"), device="cpu")
    pipe.save_pretrained(tmp_path)
    stock = DiffusionPipeline.from_pretrained(tmp_path)
    expected = generated(pipe, PROMPT)
    assert_same_image(generated(stock, PROMPT, num_inference_steps=4, guidance_scale=2.0), expected)
    assert_same_image(generated(load(tmp_path, device="cpu"), PROMPT), expected)


def test_load_runs_no_code_from_the_model(students, tmp_path):
    folder = shutil.copytree(students("lcm", "sd"), tmp_path / "model")
    for file in ("pipeline.py", "few_step.py", "unet/custom.py"):
        (folder / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    index = json.loads((folder / "model_index.json").read_text()) | {
        "_class_name": ["pipeline", "Custom"]
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    assert torch.equal(
        generated(load(folder), PROMPT), generated(load(students("lcm", "sd")), PROMPT)
    )
    (folder / "model_index.json").write_text(
        json.dumps(index | {"unet": ["custom", "UNet2DConditionModel"]})
    )
    with pytest.raises(ToolkitError, match="runs no code"):
        load(folder)
    assert not (tmp_path / "ran").exists()


def test_a_lora_laid_out_like_the_published_ones(teachers, tmp_path):
    unet = DiffusionPipeline.from_pretrained(teachers["sd"]).unet
    add_lora(unet, 4, 4)
    weights = {
        f"unet.{k}": 0.1 * torch.randn_like(x) for k, x in get_peft_model_state_dict(unet).items()
    }
    save_file(convert_state_dict_to_kohya(weights), tmp_path / "pytorch_lora_weights.safetensors")
    with pytest.raises(ToolkitError, match="does not name its base"):
        load(tmp_path)
    (tmp_path / "README.md").write_text(f"---\nbase_model: {teachers['sd']}\n---\n")
    expected = generated(
        stock_lora(teachers["sd"], tmp_path), PROMPT, num_inference_steps=4, guidance_scale=1
    )
    assert_same_image(generated(load(tmp_path, device="cpu"), PROMPT), expected)


@pytest.mark.parametrize(("lora", "base"), [("sd", "sdxl"), ("sdxl", "sd"), ("sd", "pixel")])
def test_a_lora_on_the_wrong_base_is_an_error(students, teachers, lora, base):
    with pytest.raises(ToolkitError, match="does not fit"):
        load(students("lcm-lora", lora), base=teachers[base])


def test_a_model_laid_out_like_lcm_dreamshaper(students, tmp_path):
    parts = DiffusionPipeline.from_pretrained(students("lcm", "sd")).components
    parts["scheduler"] = LCMScheduler(steps_offset=1)
    published = LatentConsistencyModelPipeline(**parts, requires_safety_checker=False)
    published.save_pretrained(tmp_path)
    expected = generated(published, PROMPT, guidance_scale=8.0)
    assert_same_image(generated(load(tmp_path, device="cpu"), PROMPT), expected)


def test_a_model_laid_out_like_sd_turbo_keeps_its_sampler(teachers, tmp_path):
    published = DiffusionPipeline.from_pretrained(teachers["sd"])
    published.scheduler = EulerDiscreteScheduler.from_config(
        published.scheduler.config, timestep_spacing="trailing"
    )
    published.to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    expected = generated(
        published.to(torch.float32), PROMPT, num_inference_steps=4, guidance_scale=0
    )
    assert_same_image(generated(load(tmp_path, device="cpu"), PROMPT), expected)


def test_an_undistilled_model_keeps_its_many_steps(teachers):
    stock = DiffusionPipeline.from_pretrained(teachers["sd"])
    assert_same_image(
        generated(load(teachers["sd"], device="cpu"), PROMPT), generated(stock, PROMPT)
    )
