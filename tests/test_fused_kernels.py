"""The Triton kernels and the twins built on them, against torch and diffusers.

Without TEST_CUDA=1 the kernels run in Triton's interpreter.
"""

import copy
from functools import partial

import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from support import seeded
from torch.nn import functional

from lcm_toolkit.families.unet import UNetFamily
from lcm_toolkit.models.lora import with_adapters
from lcm_toolkit.runtime.precision import default_device
from lcm_toolkit.runtime.rewrites.fuser import Fuser
from lcm_toolkit.runtime.rewrites.low_rank import low_rank

fused_ops = pytest.importorskip("lcm_toolkit.runtime.rewrites.fused_ops")
DEVICE = default_device()
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.cuda)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def assert_agree(ours, plain, shapes, dtype, differentiable=None):
    """Compare values and gradients with those of `plain` in fp64."""
    generator, results = seeded(), []
    inputs = [(torch.randn(shape, generator=generator) + 0.7).to(DEVICE, dtype) for shape in shapes]
    for function, working in ((ours, dtype), (plain, torch.float64)):
        leaves = [x.to(working, copy=True) for x in inputs]
        wanted = [x.requires_grad_() for x in leaves[:differentiable]]
        output = function(*leaves)
        weights = torch.randn(output.shape, generator=seeded(1)).to(DEVICE, dtype).to(working)
        results.append([output, *torch.autograd.grad(output, wanted, weights)])
    for found, expected in zip(*results, strict=True):
        assert error(found, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups", "shift"),
    [((2, 80, 9, 15), 8, (2, 80)), ((3, 6, 1, 2), 2, (6,)), ((1, 4, 50, 50), 2, (1, 4))],
)
def test_group_norm(monkeypatch, shape, groups, shift, silu, dtype):
    monkeypatch.setattr(fused_ops, "PROGRAMS", 1024 if silu else 3)  # many splits, or long ones

    def plain(images, shift, weight, bias):
        normal = functional.group_norm(images + shift[..., None, None], groups, weight, bias, 1e-5)
        return functional.silu(normal) if silu else normal

    def ours(*tensors):
        return fused_ops.GroupNorm.apply(*tensors, groups, 1e-5, silu)

    assert_agree(ours, plain, [shape, shift, shape[1:2], shape[1:2]], dtype)


@pytest.mark.cuda
def test_group_norm_of_a_4096_px_picture():
    images = torch.randn(1, 4, 4096, 4096, device=DEVICE) + 3
    weight, bias = torch.randn(2, 4, device=DEVICE)
    found = fused_ops.GroupNorm.apply(images, None, weight, bias, 2, 1e-5, False)
    assert (
        error(found, functional.group_norm(images.double(), 2, weight.double(), bias.double()))
        < 1e-4
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_biased_sum(dtype):
    shapes = [(2, 70, 9, 9), (2, 70, 9, 9), (70,)]
    assert_agree(fused_ops.BiasedSum.apply, lambda a, b, c: a + b + c[:, None, None], shapes, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_gated_gelu(dtype):
    def plain(both):
        return both[..., :600] * functional.gelu(both[..., 600:])

    assert_agree(fused_ops.GatedGelu.apply, plain, [(2, 3, 1200)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [20, 1280])
@pytest.mark.parametrize("inputs", [1, 2])
def test_layer_norm(inputs, width, dtype):
    def ours(*tensors):
        rows, update = (*tensors[:inputs], None)[:2]
        return torch.cat(fused_ops.FrozenLayerNorm.apply(rows, update, *tensors[inputs:], 1e-5))

    def plain(*tensors):
        rows = sum(tensors[:inputs])
        return torch.cat([rows, functional.layer_norm(rows, [width], *tensors[inputs:])])

    shapes = [(3, 5, width)] * inputs + [(width,), (width,)]
    assert_agree(ours, plain, shapes, dtype, differentiable=inputs)


@pytest.mark.parametrize("trained", ["nothing", "lora", "all"])
@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_a_fused_unet_has_the_originals_output_and_gradients(teachers, family, trained):
    unet = UNet2DConditionModel.from_pretrained(teachers[family] / "unet").to(DEVICE)
    unet.requires_grad_(trained == "all")
    if trained == "lora":
        unet = with_adapters(unet, UNetFamily.lora_targets, 4, 6)
    weights = [p for p in unet.parameters() if p.requires_grad]
    random = partial(torch.randn, generator=torch.Generator(DEVICE).manual_seed(0), device=DEVICE)
    with torch.no_grad():
        for weight in weights:
            weight += 0.05 * random(weight.shape)
    rewritten = Fuser(torch.float32, fuse=True, live=weights).rewrite(unet)
    assert not {"ResnetBlock2D", "Transformer2DModel"} & {
        type(x).__name__ for x in rewritten.modules()
    }
    rewritten.enable_gradient_checkpointing() if family == "sd" else None

    noisy, text = random(1, 4, 4, 4).requires_grad_(), random(1, 5, unet.config.cross_attention_dim)
    added = {"text_embeds": random(1, 24), "time_ids": random(1, 6)}
    results = []
    for network in (rewritten, unet):
        output = network(noisy, 499, text, added_cond_kwargs=added).sample
        gradients = torch.autograd.grad(output.square().sum(), [noisy, *weights])
        results.append(
            (output, gradients[0], torch.cat([x.flatten() for x in gradients[bool(weights) :]]))
        )
    assert max(map(error, *results, strict=True)) < 1e-4


def test_a_fused_vae_is_the_original(teachers):
    vae = AutoencoderKL.from_pretrained(teachers["sd"] / "vae").requires_grad_(False).to(DEVICE)
    before = copy.deepcopy(vae.state_dict())
    rewritten = Fuser(torch.float32, fuse=True).rewrite(vae)
    assert "ResnetBlock2D" not in {type(layer).__name__ for layer in rewritten.modules()}
    pixels = torch.randn(1, 3, 8, 8, generator=seeded()).to(DEVICE)
    assert error(rewritten(pixels).sample, vae(pixels).sample) < 1e-4
    torch.testing.assert_close(vae.state_dict(), before, rtol=0, atol=0)


def test_an_update_too_small_for_bf16_weights_still_counts():
    base = torch.nn.Linear(64, 1, bias=False, device=DEVICE, dtype=torch.bfloat16)
    base.weight.requires_grad_(False).copy_(torch.tensor([1.0, -1.0]).repeat(32))
    down, up = (torch.nn.Parameter(torch.full(x, 2**-6, device=DEVICE)) for x in ((1, 64), (1, 1)))
    assert torch.equal((base.weight + up @ down).bfloat16(), base.weight)
    assert low_rank(base, down, up, 1.0)(torch.ones(1, 64, device=DEVICE)).item() == 64 * 2**-12


def test_a_fused_unet_follows_live_weights_that_take_no_gradient(teachers):
    average = UNet2DConditionModel.from_pretrained(teachers["sd"] / "unet").requires_grad_(False)
    weights = list(average.to(DEVICE).parameters())
    rewritten = Fuser(torch.float32, fuse=True, live=weights).rewrite(average)
    for weight in weights:
        weight.mul_(1.2)
    noisy, text = (
        torch.randn(x, generator=seeded()).to(DEVICE) for x in ((2, 4, 2, 2), (2, 3, 16))
    )
    assert error(rewritten(noisy, 499, text).sample, average(noisy, 499, text).sample) < 1e-4
