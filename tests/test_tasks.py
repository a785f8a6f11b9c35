"""Image-to-image, ControlNet, more LoRAs, saving and threads, on a loaded student."""

import sys
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from diffusers import ControlNetModel, DiffusionPipeline
from PIL import Image
from support import PROMPTS, assert_same_image, generated, stock_lora

from lcm_toolkit import ToolkitError, load, optimize, train
from lcm_toolkit.diffusion.guidance import bake_guidance

PROMPT = "a red fox"
START = Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 20).convert("RGB")
MASK = Image.new("L", (16, 16), "white")


def visited(pipe, **call):
    seen = []
    pipe(
        PROMPT,
        image=START,
        callback_on_step_end=lambda p, i, t, k: seen.append(round(float(t))) or k,
        **call,
    )
    return seen


@pytest.mark.parametrize(("steps", "strength"), [(1, 0.1), (1, 1.0), (2, 0.6), (4, 0.45)])
def test_image_to_image_is_that_of_diffusers_lcm_pipeline(students, steps, strength):
    pipe = load(students("lcm", "sd"), task="image-to-image")
    parts = DiffusionPipeline.from_pretrained(students("lcm", "sd")).components
    stock = diffusers.LatentConsistencyModelImg2ImgPipeline(**parts, requires_safety_checker=False)
    call = {"image": START, "strength": strength, "num_inference_steps": steps, "guidance_scale": 2}
    assert_same_image(generated(pipe, PROMPT, **call), generated(stock, PROMPT, **call))


@pytest.mark.parametrize("task", ["image-to-image", "inpainting"])
@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_strength_sets_the_starting_noise(students, family, task):
    pipe = load(students("lcm-lora", family), task=task)
    mask = {"mask_image": MASK} if task == "inpainting" else {}
    expected = {0.001: [19], 0.05: [39, 19], 0.45: [439, 339, 219, 119], 1.0: [999, 759, 499, 259]}
    assert {x: visited(pipe, strength=x, **mask) for x in expected} == expected
    assert visited(pipe, strength=0.5, timesteps=[999, 599], **mask) == [599]


@pytest.mark.parametrize("kind", ["paper", "Euler", "EulerAncestral", "meanflow"])
def test_so_it_does_under_every_students_sampler(quick, teachers, students, tmp_path, kind):
    student = tmp_path
    if kind == "paper":
        train("dmd2", **quick(tmp_path, timesteps="paper", max_steps=1))
    elif kind == "meanflow":
        student = students("meanflow", "sd")
    else:
        turbo = DiffusionPipeline.from_pretrained(teachers["sd"])
        sampler = getattr(diffusers, f"{kind}DiscreteScheduler")
        turbo.scheduler = sampler.from_config(turbo.scheduler.config, timestep_spacing="trailing")
        turbo.save_pretrained(tmp_path)
    pipe = diffusers.AutoPipelineForImage2Image.from_pipe(load(student))
    starts = [visited(pipe, strength=x, num_inference_steps=1)[0] for x in (0.1, 0.2, 0.5, 1.0)]
    assert starts == sorted(set(starts)) and starts[-1] == 999
    if kind != "meanflow":
        assert visited(pipe, strength=0.5, num_inference_steps=2) == [499, 249]
    if "Euler" in kind:  # which stock diffusers reaches by dropping two of four steps
        stock = diffusers.AutoPipelineForImage2Image.from_pretrained(tmp_path)
        call = {"image": START, "strength": 0.5}
        expected = generated(stock, PROMPT, num_inference_steps=4, guidance_scale=0, **call)
        assert_same_image(generated(pipe, PROMPT, num_inference_steps=2, **call), expected)


def controlnet_for(folder):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel.from_pretrained(folder, subfolder="unet")
    control = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 8))
    torch.nn.init.normal_(control.controlnet_mid_block.weight, std=0.5)
    return control.eval()


@pytest.mark.parametrize("task", ["text-to-image", "image-to-image", "inpainting"])
@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_a_full_student_under_a_controlnet_is_guided_once(
    students, teachers, tmp_path, family, task
):
    student, control = students("lcm", family), controlnet_for(teachers[family])
    control.save_pretrained(tmp_path)
    pipe = load(student, task=task, controlnet=tmp_path)
    baked = pipe.plain_class.from_pretrained(student, controlnet=control)
    bake_guidance(baked.unet, 4.0)
    baked.unet.register_to_config(time_cond_proj_dim=None)
    call = {"image": START, "num_inference_steps": 2}
    call |= {} if task == "text-to-image" else {"control_image": START, "strength": 1.0}
    call |= {"mask_image": MASK} if task == "inpainting" else {}
    expected = generated(baked, PROMPT, guidance_scale=1, **call)
    for ours in (pipe, optimize(pipe, compile=False)):
        assert_same_image(generated(ours, PROMPT, guidance_scale=4, **call), expected)
    assert (generated(pipe, PROMPT, guidance_scale=1, **call) - expected).abs().max() > 2e-3


def test_a_controlnet_that_cannot_fit_says_so(students, teachers):
    with pytest.raises(ToolkitError, match="another family"):
        load(students("lcm", "sd"), controlnet=controlnet_for(teachers["sdxl"]))
    with pytest.raises(ToolkitError, match="with a ControlNet"):
        load(students("lcm", "pixel"), controlnet=teachers["sd"])


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_from_pipe_keeps_the_student(students, teachers, family):
    student, control = students("lcm-lora", family), controlnet_for(teachers[family])
    pipe = optimize(load(student), compile=False)
    cases = [
        ("Image2Image", "image-to-image", {}, {"strength": 0.4}),
        ("Inpainting", "inpainting", {}, {"mask_image": MASK}),
        ("Text2Image", "text-to-image", {"controlnet": control}, {}),
        ("Image2Image", "image-to-image", {"controlnet": control}, {"control_image": START}),
    ]
    for auto, task, parts, call in cases:
        other = getattr(diffusers, f"AutoPipelineFor{auto}").from_pipe(pipe, **parts)
        expected = generated(load(student, task=task, **parts), PROMPT, image=START, **call)
        assert_same_image(generated(other, PROMPT, image=START, **call), expected)


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_a_style_joins_the_student_and_both_are_saved(students, teachers, tmp_path, family):
    student, style = students("lcm-lora", family), students("dmd2", family)
    pipe, stock = load(student), stock_lora(teachers[family], student)
    pipe.set_adapters("student", 0.8)
    for one in (pipe, stock):
        one.load_lora_weights(style, adapter_name="style")
    stock.set_adapters(["lcm", "style"], [0.8, 1.0])
    few = {"num_inference_steps": 4, "guidance_scale": 1}
    expected = generated(stock, PROMPT, **few)
    optimize(pipe, compile=False).save_pretrained(tmp_path)
    assert_same_image(generated(pipe, PROMPT), expected)
    assert pipe.get_active_adapters() == ["student", "style"]
    assert_same_image(generated(load(tmp_path), PROMPT), expected)
    assert_same_image(
        generated(DiffusionPipeline.from_pretrained(tmp_path), PROMPT, **few), expected
    )


def test_a_flow_map_with_a_lora_is_saved_with_its_code(students, tmp_path):
    pipe = load(students("meanflow", "sd"))
    pipe.load_lora_weights(students("lcm-lora", "sd"))
    pipe.save_pretrained(tmp_path)
    assert_same_image(generated(load(tmp_path), PROMPT), generated(pipe, PROMPT))
    assert "class FewStepPipeline(FewStepMixin" in (tmp_path / "pipeline.py").read_text()


def test_only_text_that_is_used_must_be_finite(students):
    pipe = load(students("lcm-lora", "sdxl"))
    expected = generated(pipe, PROMPT)
    pipe.text_encoder.encoder.layers[-1].mlp.fc1.weight.fill_(torch.nan)
    for ours in (pipe, optimize(pipe, compile=False)):
        assert_same_image(generated(ours, PROMPT), expected)
    pipe.text_encoder_2.text_projection.weight.fill_(torch.nan)
    for ours in (pipe, optimize(pipe, compile=False)):
        with pytest.raises(FloatingPointError, match="The text encoder"):
            ours(PROMPT)


@pytest.mark.parametrize("distilled", [True, False])
def test_clip_skip_is_a_text_encoder_without_its_last_layer(students, teachers, distilled):
    model = students("lcm-lora", "sd") if distilled else teachers["sd"]
    pipe, shorter = load(model), load(model)
    del shorter.text_encoder.encoder.layers[-1]
    call = {"num_inference_steps": 2, "guidance_scale": 1}
    expected = generated(shorter, PROMPT, **call)
    for ours in (pipe, optimize(pipe, compile=False)):
        assert_same_image(generated(ours, PROMPT, clip_skip=1, **call), expected)
    assert (generated(pipe, PROMPT, **call) - expected).abs().max() > 2e-3


@pytest.mark.parametrize("kind", ["lora", "undistilled", "stock", "meanflow", "pixel", "classes"])
def test_each_thread_gets_its_own_picture(students, teachers, kind):
    made_by = {"lora": ("lcm-lora", "sd"), "meanflow": ("meanflow", "sd")}
    made_by |= {"pixel": ("lcm", "pixel"), "classes": ("meanflow", "classes")}
    pipe = load(students(*made_by[kind]) if kind in made_by else teachers["sd"])
    pipes, prompts = [pipe], {"pixel": [], "classes": ["cat", "dog"]}.get(kind, PROMPTS)
    if kind == "stock":
        pipes = [optimize(DiffusionPipeline.from_pretrained(teachers["sd"]), compile=False)]
    elif hasattr(pipe, "text_encoder"):
        pipes.append(optimize(pipe, compile=False))

    def draw(number):
        text = prompts[number % len(prompts) :][:1] if prompts else []
        ours = pipes[number % len(pipes)]
        return generated(ours, *text, seed=number, num_inference_steps=1 + number % 3)

    expected, interval = list(map(draw, range(8))), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(draw, range(8)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
