"""An optimised pipeline draws what the original draws, whatever happens between calls.

With TEST_CUDA=1 these run on the GPU, and so cover its graphs.
"""

import warnings
from types import SimpleNamespace

import pytest
import torch
from diffusers import (
    AutoencoderTiny,
    ControlNetModel,
    DiffusionPipeline,
    LCMScheduler,
    StableDiffusionControlNetPipeline,
)
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.upsampling import Upsample2D
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image, ImageChops
from safetensors.torch import load_file
from support import generated, seeded, waits_for_device

from lcm_toolkit import ToolkitError, load, optimize
from lcm_toolkit.runtime.graphs import KEPT_GRAPHS, Replayed
from lcm_toolkit.runtime.precision import stochastically_rounded
from lcm_toolkit.runtime.rewrites import fast_networks
from lcm_toolkit.runtime.rewrites.fuser import Fuser
from lcm_toolkit.runtime.rewrites.layers import FoldedUpsample

PROMPT = "a red fox"
CALLS = [
    {},
    {"prompt": "a cake", "seed": 1},
    {"height": 32, "width": 16},
    {"height": 24, "width": 40},  # SDXL's levels do not halve evenly
    {"prompt": ["a cake", PROMPT], "num_images_per_prompt": 2},
    {"num_inference_steps": 1},
    {"guidance_scale": 4.0},
    {"timesteps": [999, 399]},
    {"cross_attention_kwargs": {"scale": 0.5}},
    {},
]


@pytest.fixture(autouse=True)
def exact_arithmetic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    warnings.filterwarnings("ignore", "guidance_scale")


def pair(student, **options):
    pipe = load(student, dtype=torch.float32, **options)
    return pipe, optimize(pipe, compile=False)


def assert_agree(pipe, fast, **call):
    call = {"prompt": PROMPT} | call
    drawn = generated(fast, **call)
    torch.testing.assert_close(drawn, generated(pipe, **call), atol=3e-4, rtol=0)
    return drawn


@pytest.mark.parametrize(
    ("method", "family"),
    [("lcm-lora", "sd"), ("lcm", "sd-v"), ("lcm-lora", "sdxl"), ("lcm", "sdxl")],
)
def test_changing_the_call_never_disturbs_a_picture(students, method, family):
    pipe, fast = pair(students(method, family))
    drawn = [(x, x.clone()) for x in (assert_agree(pipe, fast, **call) for call in CALLS)]
    assert all(torch.equal(kept, copy) for kept, copy in drawn)


def test_output_types(students):
    pipe, fast = pair(students("lcm-lora", "sd"))
    for kind in ("latent", "np"):
        found, wanted = (
            p(PROMPT, generator=seeded(), output_type=kind, return_dict=False) for p in (fast, pipe)
        )
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
    found, wanted = (p(PROMPT, generator=seeded()).images[0] for p in (fast, pipe))
    assert max(high for _, high in ImageChops.difference(found, wanted).getextrema()) <= 1


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_stock_pipelines_with_and_without_guidance(teachers, family):
    pipe = DiffusionPipeline.from_pretrained(teachers[family])
    fast = optimize(pipe, compile=False)
    assert_agree(pipe, fast, num_inference_steps=3, guidance_scale=3, negative_prompt="blur")
    for one in (pipe, fast):
        one.scheduler = LCMScheduler.from_config(one.scheduler.config)
    for guidance in (0, 2):
        assert_agree(pipe, fast, num_inference_steps=3, guidance_scale=guidance)


def test_image_to_image_and_controlnet(students):
    start = Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 20).convert("RGB")
    assert_agree(
        *pair(students("lcm-lora", "sdxl"), task="image-to-image"), image=start, strength=0.5
    )
    base = load(students("lcm-lora", "sd"), dtype=torch.float32)
    control = ControlNetModel.from_unet(
        base.unet, conditioning_embedding_out_channels=(8, 8), load_weights_from_unet=False
    )
    torch.nn.init.normal_(control.controlnet_mid_block.weight, std=0.2)
    pipe = StableDiffusionControlNetPipeline(**base.components, controlnet=control.to(base.device))
    assert_agree(
        pipe, optimize(pipe, compile=False), image=start, num_inference_steps=2, guidance_scale=1
    )


@pytest.mark.parametrize("extra", [{}, {"eta": 0.0}], ids=["direct", "stock loop"])
def test_later_changes_to_the_models_take_effect(students, extra):
    student = students("lcm-lora", "sd")
    pipe, fast = pair(student)

    def fuse_and_unload():
        fast.load_lora_weights(student)
        fast.fuse_lora(lora_scale=0.7)
        fast.unload_lora_weights()

    def swap_a_weight():
        layer = pipe.unet.conv_out
        layer.weight = torch.nn.Parameter(layer.weight * 0.9)

    changes = [
        lambda: fast.set_adapters("student", 0.3),
        lambda: fast.load_lora_weights(student, adapter_name="style"),
        lambda: fast.set_adapters(["student", "style"], [1.0, 0.8]),
        fast.disable_lora,
        fast.enable_lora,
        lambda: pipe.delete_adapters("style"),
        fast.unload_lora_weights,
        fuse_and_unload,
        lambda: fast.enable_freeu(0.9, 0.2, 1.2, 1.4),
        swap_a_weight,
        lambda: pipe.vae.decoder.conv_in.weight.data.mul_(0.5),
    ]
    before = assert_agree(pipe, fast, **extra)
    for change in changes:
        change()
        after = assert_agree(pipe, fast, **extra)
        assert (after - before).abs().max() > 3e-3
        before = after
    pipe.unet.set_attn_processor(AttnProcessor())
    assert_agree(pipe, fast, **extra)


def test_nothing_is_rebuilt_while_nothing_changes(students, monkeypatch):
    fast = pair(students("lcm-lora", "sdxl"))[1]
    fast(PROMPT)
    monkeypatch.setattr(fast_networks, "Fuser", lambda *_, **__: pytest.fail("rebuilt"))
    first = generated(fast, PROMPT)
    with torch.inference_mode():
        for call in CALLS[:-2]:
            generated(fast, **{"prompt": PROMPT} | call)
    assert torch.equal(generated(fast, PROMPT), first)


@pytest.mark.parametrize("loader", [DiffusionPipeline.from_pretrained, load])
def test_saving_gives_the_ordinary_weights(students, tmp_path, loader):
    student = students("lcm", "sd")
    fast = optimize(loader(student).to("cpu", torch.float32), compile=False)
    fast(PROMPT, num_inference_steps=1)
    fast.save_pretrained(tmp_path)
    assert type(DiffusionPipeline.from_pretrained(tmp_path)).__name__ == "StableDiffusionPipeline"
    for file in ("unet", "vae"):
        saved, original = (
            load_file(f / file / "diffusion_pytorch_model.safetensors") for f in (tmp_path, student)
        )
        torch.testing.assert_close(saved, original, atol=2e-3 * torch.cuda.is_available(), rtol=0)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_regions_draw_the_same(students, monkeypatch, backend):
    if backend == "eager":  # traced and guarded as usual, with no C++ to compile
        compile = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda f, **x: compile(f, backend=backend, dynamic=False)
        )
    pipe = load(students("lcm-lora", "sd"), dtype=torch.float32)
    fast = optimize(pipe)
    for call in CALLS[:2]:
        assert_agree(pipe, fast, **call)
    fast.set_adapters("student", 0.3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agree(pipe, fast)


@pytest.mark.parametrize(("family", "dtype"), [("sd", torch.bfloat16), ("sdxl", torch.float16)])
def test_half_precision_is_as_near_the_truth_as_stock(students, family, dtype):
    student = students("lcm-lora", family)
    exact, half = load(student, dtype=torch.float32), load(student, dtype=dtype)

    def error(pipe):
        # One step, whose only noise is rounded from the same draw.
        noise = torch.randn(4, 4, 8, 8, generator=seeded())
        pipe.prepare_latents = lambda *arguments: noise.to(pipe.device, arguments[4])
        return generated(pipe, [PROMPT] * 4, num_inference_steps=1).float()

    truth = error(exact)
    ours, stock = ((error(p) - truth).abs().mean() for p in (optimize(half, compile=False), half))
    assert ours < max(1.5 * stock, 1 / 255)


def test_the_sampler_never_waits_for_the_device(students, monkeypatch):
    """A CUDA graph cannot hold such a wait, nor a copy from the host."""
    sample, found = fast_networks._sample, []

    def watched(*arguments):
        with waits_for_device() as waits:
            result = sample(*arguments)
        found.append(waits)
        return result

    monkeypatch.setattr(fast_networks, "_sample", watched)
    pipe, fast = pair(students("lcm", "sdxl"))
    fast(PROMPT)
    tokens = pipe.tokenizer(PROMPT, padding="max_length", return_tensors="pt").input_ids.to(
        pipe.device
    )
    with waits_for_device() as text_waits:
        pipe.text_encoder(tokens, output_hidden_states=True)
        pipe.text_encoder_2(tokens, output_hidden_states=True)
    assert found and not any(found) and not text_waits


@pytest.mark.parametrize("extra", [{}, {"eta": 0.0}], ids=["direct", "stock loop"])
def test_the_tiny_decoder_is_diffusers_own(students, tiny_autoencoder, extra):
    pipe = load(students("lcm-lora", "sd"), dtype=torch.float32)
    fast = optimize(pipe, compile=False, tiny_decoder=tiny_autoencoder)
    pipe.vae = AutoencoderTiny.from_pretrained(tiny_autoencoder).to(pipe.device)
    assert_agree(pipe, fast, **extra)


@given(st.integers(1, 5), st.integers(1, 6), st.integers(1, 6))
def test_the_folded_upsample_is_exact(channels, height, width):
    torch.manual_seed(channels)
    plain = Upsample2D(channels, use_conv=True, out_channels=3)
    x, rewritten = torch.randn(2, channels, height, width), Fuser(torch.float32).rewrite(plain)
    assert isinstance(rewritten, FoldedUpsample)
    torch.testing.assert_close(rewritten(x), plain(x))


def test_replay_bookkeeping_on_a_stand_in_graph(monkeypatch):
    """The stand-in does what a graph does: rereads the same inputs, rewrites the same output."""
    recorded = []

    def record(self, call):
        output = call()
        recorded.append(output)
        return SimpleNamespace(replay=lambda: output.copy_(call())), output

    monkeypatch.setattr(Replayed, "_record", record)
    replay = Replayed(
        lambda x, options: x * options["gain"] + options["by"], torch.device("cpu")
    ).replay
    first = replay(torch.ones(2), {"gain": 2, "by": torch.tensor(1.0)})
    second = replay(torch.zeros(2), {"gain": 2, "by": torch.tensor(5.0)})
    assert (first.tolist(), second.tolist(), len(recorded)) == ([3, 3], [5, 5], 1)
    for gain in range(3, 3 + KEPT_GRAPHS):
        assert replay(torch.ones(2), {"gain": gain, "by": torch.tensor(0.0)}).tolist() == [gain] * 2
    replay(torch.ones(2), {"gain": 2, "by": torch.tensor(1.0)})
    assert len(recorded) == KEPT_GRAPHS + 2


def test_requests_that_cannot_work_say_why(students):
    pipe = load(students("lcm-lora", "sd"), device="cpu")
    with pytest.raises(ToolkitError, match="needs a CUDA device"):
        optimize(pipe, attention="xformers")
    with pytest.raises(ToolkitError, match="no attention 'flash'"):
        optimize(pipe, attention="flash")
    with pytest.raises(ToolkitError, match="SD or SDXL"):
        optimize(load(students("lcm", "pixel")))
    with pytest.raises(ValueError, match="divisible by 8"):
        optimize(pipe)(PROMPT, height=12, width=12)


def test_a_faint_lora_survives_being_merged_into_bf16():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512, bias=False)).bfloat16()
    before = model[0].weight.float()
    inject_adapter_in_model(LoraConfig(r=1, lora_alpha=1, target_modules=["0"]), model)
    model[0].lora_A.default.weight.data.fill_(2**-8)
    model[0].lora_B.default.weight.data.fill_(2**-9)  # a sixteenth of most weights' last place
    merged = Fuser(torch.bfloat16).rewrite(model)[0].weight
    assert (merged.float() - before).mean().item() == pytest.approx(2**-17, rel=0.05)
    assert torch.equal(stochastically_rounded(before.clone(), torch.bfloat16).float(), before)


def test_a_bf16_pipeline_saves_its_lora_whole(students, tmp_path):
    pipe = load(students("lcm-lora", "sd"), dtype=torch.bfloat16, device="cpu")
    pipe.set_adapters("student", 0.01)
    pipe.save_pretrained(tmp_path)
    layer, saved = (x.unet.mid_block.resnets[0].conv1 for x in (pipe, load(tmp_path, device="cpu")))
    update = layer.float().get_delta_weight("student")
    torch.testing.assert_close(saved.weight - layer.base_layer.weight, update, rtol=0, atol=1e-7)
