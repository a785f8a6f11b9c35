"""Whatever is done to an optimised pipeline's models, it draws what the plain one draws."""

import os
import random
from contextlib import ExitStack

import accelerate
import pytest
import torch
from diffusers import DiffusionPipeline, LCMScheduler
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from support import generated
from torch import nn

from lcm_toolkit import load, optimize
from lcm_toolkit.runtime import watch
from lcm_toolkit.runtime.cpu import packed_layers
from lcm_toolkit.runtime.rewrites import fast_networks

PROMPT = "a red fox"
CALLS = [{}, {"true_cfg_scale": 1.5}]


class Dimmed(AttnProcessor2_0):
    """Its state is outside any module."""

    gain = 0.5

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return self.gain * super().__call__(attn, hidden_states, encoder_hidden_states)


class Louder(nn.Conv2d):
    def forward(self, images):
        return 2 * super().forward(images)


class Changes:
    """Each method changes a pipeline. `undo` takes back those that bar the fast path."""

    def __init__(self, pipe, lora, chance):
        self.pipe, self.lora, self.chance, self.undoing = pipe, lora, chance, ExitStack()

    def layers(self, kind):
        network = self.chance.choice([self.pipe.unet, self.pipe.unet, self.pipe.vae.decoder])
        return [layer for layer in network.modules() if type(layer) is kind]

    def undo(self):
        self.undoing.close()

    def hook_the_unet(self):
        hook = self.pipe.unet.register_forward_hook(lambda _, x, output: (0.9 * output[0],))
        self.undoing.enter_context(hook)

    def hook_a_layer(self):
        layer = self.chance.choice([self.pipe.unet.conv_out, self.pipe.vae.decoder.conv_out])
        self.undoing.enter_context(layer.register_forward_pre_hook(lambda _, x: (3 * x[0],)))

    def hook_every_attention(self):
        def halved(module, inputs, output):
            return output / 2 if isinstance(module, Attention) else None

        self.undoing.enter_context(nn.modules.module.register_module_forward_hook(halved))

    def own_processor(self):
        self.pipe.unet.set_attn_processor(Dimmed())
        self.undoing.callback(self.pipe.unet.set_attn_processor, AttnProcessor2_0())

    def own_class(self):
        for layer in self.layers(nn.Conv2d)[-1:]:
            layer.__class__ = Louder
            self.undoing.callback(setattr, layer, "__class__", nn.Conv2d)

    def own_method(self):
        layer = self.chance.choice(self.layers(nn.Conv2d))
        layer._conv_forward = lambda *x: 2 * nn.Conv2d._conv_forward(layer, *x)
        self.undoing.callback(vars(layer).pop, "_conv_forward", None)

    def pad_everything(self):
        for layer in self.layers(nn.Conv2d):
            layer.padding_mode = "circular" if layer.padding_mode == "zeros" else "zeros"

    def pad_the_frozen_layers(self):
        for name, layer in self.pipe.unet.named_modules():
            if type(layer) is nn.Conv2d and "lora_" not in name:
                layer.padding_mode = "replicate"

    def add_residuals(self):
        for layer in self.pipe.unet.modules():
            if isinstance(layer, Attention):
                layer.residual_connection, layer.rescale_output_factor = True, 1.5

    def edit_rows(self):
        for layer in self.layers(nn.Linear) + self.layers(nn.Conv2d):
            layer.weight.data[1:] *= 0.7

    def flip_kernels(self):
        for layer in self.layers(nn.Conv2d):
            layer.weight.data.copy_(layer.weight.flip(-1))

    def edit_through_numpy(self):
        self.pipe.unet.conv_out.weight.detach().cpu().numpy()[2:] *= -1

    def edit_the_lora(self):
        for name, weight in self.pipe.unet.named_parameters():
            if "lora_B" in name:
                weight.data[1:] *= 2

    def add_a_lora(self):
        self.pipe.load_lora_weights(self.lora)

    def fuse_loras(self):
        self.pipe.fuse_lora()

    def freeu(self):
        self.pipe.enable_freeu(0.9, 0.2, 1.2, 1.4)

    def rescale_latents(self):
        self.pipe.vae.config.scaling_factor *= 1.5

    def offload_leaves(self):
        device = self.pipe.unet.device
        if not hasattr(self.pipe.unet, "_diffusers_hook"):
            self.pipe.unet.enable_group_offload(device, offload_type="leaf_level")

    def offload_all(self):
        device = self.pipe.unet.device
        for model in self.pipe.components.values():
            if isinstance(model, nn.Module):
                accelerate.cpu_offload(model, device)

    def cast_layerwise(self):
        self.pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


ALL = [name for name in vars(Changes) if name[0] != "_" and name not in ("layers", "undo")]
# After these, the weights can no longer be edited.
FINAL = ["offload_leaves", "offload_all", "cast_layerwise"]


def agreed(pipe, fast, **call):
    found = generated(fast, PROMPT, num_inference_steps=2, **call)
    torch.testing.assert_close(
        found, generated(pipe, PROMPT, num_inference_steps=2, **call), atol=1e-3, rtol=0
    )
    return found


@pytest.fixture(autouse=True)
def exact_arithmetic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def packing(monkeypatch):
    """Treat tiny models as large ones are treated on a CPU."""
    monkeypatch.setattr(packed_layers, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(packed_layers, "MIN_WINOGRAD_POSITIONS", 10 * 10)
    monkeypatch.setattr(packed_layers, "size_of", lambda network: "large")


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_packed_weights_draw_the_same_at_every_size_with_no_compiler(students, packing, family):
    pipe = load(students("lcm-lora", family), device="cpu")
    if not packed_layers.repays_packing(pipe.unet, torch.float32):
        pytest.skip("needs oneDNN on x86")
    fast = optimize(pipe)
    with torch.compiler.set_stance("fail_on_recompile"):
        for call in [*CALLS, {"height": 24, "width": 40}, {"num_images_per_prompt": 3}, {}]:
            with torch.inference_mode(bool(call)):
                agreed(pipe, fast, **call)
    assert fast._engine.unet.of(pipe.unet).network.conv_in.weight.is_mkldnn


@pytest.mark.parametrize(
    ("family", "size", "has_bf16", "expected"),
    [
        ("sd", "large", True, torch.bfloat16),
        ("sd", "large", False, torch.float32),
        ("sd", "small", True, torch.float32),
        ("pixel", "large", True, torch.float32),
    ],
)
def test_a_cpu_loads_large_models_in_bf16_where_it_has_it(
    students, monkeypatch, family, size, has_bf16, expected
):
    student = students("lcm", family)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    monkeypatch.setattr("lcm_toolkit.inference.loading.size_of", lambda network: size)
    assert load(student, device="cpu").unet.dtype == expected


@pytest.mark.parametrize("name", ALL)
def test_each_change_takes_effect(students, packing, name):
    student = students("lcm-lora", "sd")
    pipe = load(student, dtype=torch.float32)
    fast, changes = optimize(pipe, compile=False), Changes(pipe, student, random.Random(1))
    before = agreed(pipe, fast)
    with changes.undoing:
        getattr(changes, name)()
        after, _ = (agreed(pipe, fast, **call) for call in CALLS)
    is_neutral = name in ("fuse_loras", "offload_leaves", "offload_all")
    assert ((after - before).abs().max() < 2e-3) == is_neutral


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", 3))))
def test_any_sequence_of_changes(students, request, seed):
    if seed % 3 == 0:
        request.getfixturevalue("packing")
    chance, student = random.Random(seed), students("lcm-lora", ("sd", "sdxl")[seed % 2])
    pipe = load(student, dtype=torch.float32)
    fasts, changes = (
        [optimize(pipe, compile=False) for _ in range(2)],
        Changes(pipe, student, chance),
    )
    names = [name for name in ALL if name not in FINAL] + ["undo"] * 8
    with changes.undoing:
        for name in [*chance.choices(names, k=10), chance.choice(FINAL)]:
            getattr(changes, name)()
            agreed(pipe, chance.choice(fasts), **chance.choice(CALLS))


def test_the_fast_path_is_taken_again_and_reads_no_weight(students, monkeypatch):
    pipe = DiffusionPipeline.from_pretrained(students("lcm", "sdxl"))  # mapped from its files
    fast, calls, sample = optimize(pipe, compile=False), [], fast_networks._sample
    monkeypatch.setattr(fast_networks, "_sample", lambda *x: calls.append(1) or sample(*x))
    with pipe.unet.register_forward_hook(lambda *_: None):
        agreed(pipe, fast)
    assert not calls
    first = agreed(pipe, fast)
    agreed(pipe, fast)
    generated(fast, PROMPT)
    monkeypatch.setattr(watch, "_checksum", lambda _: pytest.fail("a weight was read"))
    assert torch.equal(generated(fast, PROMPT, num_inference_steps=2), first) and len(calls) == 4


def test_an_array_that_was_taken_earlier_still_edits_a_watched_weight():
    layer = nn.Linear(4, 4).requires_grad_(False)
    array = layer.weight.numpy()
    watch.make_watchable(layer)
    watching = watch.Watch(layer, {watch.storage_address(layer.weight)})
    assert not watching.changed()
    array[3, 3] += 1
    assert watching.changed()


def test_one_watch_never_hides_an_edit_from_another():
    layer = nn.Linear(4, 4).requires_grad_(False)
    copied = {watch.storage_address(layer.weight)}
    first = watch.Watch(layer, copied)
    layer.weight.data[3, 3] += 1
    assert not watch.Watch(layer, copied).changed()
    assert first.changed()


def test_a_callback_may_change_the_models_between_steps(students):
    pipe = load(students("lcm-lora", "sd"), dtype=torch.float32)

    def switch(running, step, timestep, values):
        running.unet.conv_out.weight.data[1:] *= -1  # for the last step, and then back again
        return values

    fast = optimize(pipe, compile=False)
    assert (agreed(pipe, fast, callback_on_step_end=switch) - agreed(pipe, fast)).abs().max() > 3e-3


class Damped(LCMScheduler):
    def step(self, output, timestep, sample, generator=None, return_dict=True):
        return super().step(0.9 * output, timestep, sample, generator, return_dict)


@pytest.mark.parametrize(
    "change",
    [
        lambda pipe: setattr(pipe, "scheduler", Damped.from_config(pipe.scheduler.config)),
        lambda pipe: setattr(pipe.scheduler.config, "prediction_type", "v_prediction"),
        lambda pipe: pipe.scheduler.alphas_cumprod.pow_(0.8),
        lambda pipe: setattr(pipe.scheduler, "scale_model_input", lambda x, t: 0.5 * x),
    ],
    ids=["subclass", "config", "schedule", "method"],
)
def test_so_do_changes_to_the_scheduler(students, change):
    pipe = load(students("lcm-lora", "sd"), dtype=torch.float32)
    fast = optimize(pipe, compile=False)
    before = agreed(pipe, fast)
    change(pipe), change(fast)
    assert (agreed(pipe, fast) - before).abs().max() > 3e-3
