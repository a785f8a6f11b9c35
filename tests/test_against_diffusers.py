"""The fast path computes what plain diffusers and peft compute."""

import copy

import pytest
import torch
from diffusers import DiffusionPipeline, LCMScheduler, UNet2DConditionModel
from support import HALF_WAY, PROMPTS, build, last_checkpoint, seeded

from benchmarks.plain_lcm import add_lora, plain_loss, unet_inputs
from lcm_toolkit import train
from lcm_toolkit.diffusion.guidance import guidance_features
from lcm_toolkit.families.base import TIME_IDS
from lcm_toolkit.models.autoencoder import Autoencoder
from lcm_toolkit.runtime.cpu.kernels import FrozenConv2d, use_cpu_kernels
from lcm_toolkit.training.optimiser import Optimiser

CROPPED = torch.tensor([[24.0, 40, 0, 5, 16, 16]]).expand(4, -1)
START = torch.tensor([999, 499, 39, 19])


def shake(tensors, seed):
    generator = seeded(seed)
    with torch.no_grad():
        for tensor in tensors:
            tensor += 0.02 * torch.randn(tensor.shape, generator=generator)


@pytest.mark.parametrize("family", ["sd", "sd-v", "sdxl"])
@pytest.mark.parametrize("method_name", ["lcm-lora", "lcm"])
@pytest.mark.parametrize("large_layers", [False, True], ids=["plain layers", "as if large"])
def test_loss_and_gradients(
    quick, teachers, tmp_path, monkeypatch, method_name, family, large_layers
):
    if large_layers:
        monkeypatch.setattr("lcm_toolkit.runtime.cpu.kernels.MIN_WEIGHTS", 0)
        monkeypatch.setattr("lcm_toolkit.runtime.cpu.kernels.MIN_WORK", 0)
    is_lora = method_name == "lcm-lora"
    lora = {"lora_rank": 4, "lora_alpha": 6} if is_lora else {"guidance_boost": 1}
    method, encoder = build(method_name, **quick(tmp_path, family, skip_steps=20, **lora))
    networks = method.networks
    shake(networks.trainable.values(), 1)
    for average in networks.averages.values():
        shake(average.weights.values(), 2)
    latents, noise = torch.randn(2, 4, 4, 8, 8, generator=seeded())
    guidance = torch.tensor([8.5] * 4 if is_lora else [1.0, 2.5, 6.0, 16.0])
    condition = encoder.condition(PROMPTS[:4]) | {TIME_IDS: CROPPED}
    loss = method.pair_loss(latents, condition, noise, START, guidance).players["student"].mean()
    loss.backward()

    pipeline = DiffusionPipeline.from_pretrained(teachers[family])
    if is_lora:
        student = target = copy.deepcopy(pipeline.unet)
        add_lora(student, 4, 6)
        embedding = None
    else:
        student = UNet2DConditionModel.from_config(pipeline.unet.config, time_cond_proj_dim=256)
        target = copy.deepcopy(student)
        target.load_state_dict(networks.averages["target"].weights)
        embedding = pipeline.get_guidance_scale_embedding(guidance - 1, 256)
    student.load_state_dict(networks.trainable, strict=not is_lora)
    expected = plain_loss(
        LCMScheduler.from_config(pipeline.scheduler.config),
        (pipeline.unet, student, target),
        unet_inputs(pipeline, PROMPTS[:4], CROPPED, guided=True),
        *(latents, noise, START, guidance - 1),
        w_embedding=embedding,
    )
    expected.backward()

    torch.testing.assert_close(loss, expected, rtol=0, atol=1e-5)
    wanted = {name: p.grad for name, p in student.named_parameters() if p.requires_grad}
    assert max(gradient.abs().max() for gradient in wanted.values()) > 0.01
    found = {name: p.grad for name, p in networks.trainable.items()}
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("method_name", ["lcm-lora", "lcm"])
def test_student_starts_as_the_teacher(quick, tmp_path, method_name):
    method, encoder = build(method_name, **quick(tmp_path))
    arguments = (
        torch.randn(4, 4, 8, 8, generator=seeded()),
        method.spec.schedule.time(START),
        encoder.condition(PROMPTS[:4]),
    )
    with torch.no_grad():
        taught = method.networks.teacher(*arguments).noise
        for denoiser in (method.networks.student, method.networks.target):
            found = denoiser(*arguments, scale=torch.tensor([1.0, 2, 3, 9])).noise
            torch.testing.assert_close(found, taught, rtol=0, atol=5e-6)


def test_a_lora_run_holds_one_unet(quick, tmp_path):
    networks = build("lcm-lora", **quick(tmp_path))[0].networks
    teacher, student = (
        {p.data_ptr() for p in denoiser.network.parameters() if not p.requires_grad}
        for denoiser in (networks.teacher, networks.student)
    )
    assert student == teacher
    assert networks.student.network is networks.target.network


def test_target_is_the_moving_average(quick, tmp_path):
    method = build("lcm", **quick(tmp_path, ema_decay=0.9))[0]
    networks = method.networks
    before = copy.deepcopy(networks.averages["target"].weights)
    shake(networks.trainable.values(), 1)
    method.after_step(HALF_WAY)
    expected = {name: 0.9 * before[name] + 0.1 * p for name, p in networks.trainable.items()}
    torch.testing.assert_close(dict(networks.target.network.named_parameters()), expected)


def test_optimiser_is_clipped_adamw_that_skips_non_finite_steps(quick, tmp_path):
    method = build("lcm", **quick(tmp_path, weight_decay=0.1, max_grad_norm=0.5, guidance_boost=1))[
        0
    ]
    ours = method.networks.trainable
    plain = [p.detach().contiguous().clone().requires_grad_() for p in ours.values()]
    optimiser = Optimiser(ours, method, "student", torch.amp.GradScaler(enabled=False))
    reference, generator = torch.optim.AdamW(plain, lr=0.01, weight_decay=0.1), seeded()
    for size in (1e-4, float("nan"), 1.0, float("inf"), 1e-3):
        for mine, theirs in zip(ours.values(), plain, strict=True):
            theirs.grad = size * torch.randn(theirs.shape, generator=generator)
            mine.grad = torch.empty_like(mine).copy_(theirs.grad)
        optimiser.step(0.01 / method.settings.learning_rate)
        if torch.nn.utils.clip_grad_norm_(plain, 0.5).isfinite():
            reference.step()
    torch.testing.assert_close(list(ours.values()), plain, rtol=0, atol=1e-6)


def test_latents_are_the_stock_vaes_in_fp32_even_under_fp16(quick, teachers, tmp_path):
    family = build("lcm-lora", **quick(tmp_path, "sdxl", mixed_precision="fp16"))[1].family
    autoencoder = Autoencoder(family, torch.device("cpu"))
    vae = DiffusionPipeline.from_pretrained(teachers["sdxl"]).vae.requires_grad_(False)
    for model in (vae, autoencoder.vae):
        model.encoder.conv_in.weight *= 1e6  # activations beyond fp16, as in SDXL's VAE
    pixels = torch.rand(2, 3, 16, 16, generator=seeded()) * 2 - 1
    posterior, scale = vae.encode(pixels).latent_dist, vae.config.scaling_factor
    mean, std = autoencoder.encode(pixels)
    torch.testing.assert_close((mean, std), (posterior.mean * scale, posterior.std * scale))
    torch.testing.assert_close(autoencoder.decode(mean), vae.decode(posterior.mean).sample)


def test_a_boosted_guidance_input_learns_faster_and_only_from_smooth_features(quick, tmp_path):
    run = train("lcm", **quick(tmp_path, max_steps=1, learning_rate=1e-3, guidance=[1, 5]))
    moved = last_checkpoint(run)["time_embedding.cond_proj.weight"].abs().amax(0)
    assert moved.max().item() == pytest.approx(30 * 1e-3, rel=1e-3)  # Adam's first step is its rate
    features = guidance_features(torch.linspace(1, 5, 50))[:, moved > 0]
    assert features.shape[1] == 64
    assert features.diff(dim=0).abs().max() < 0.1


@pytest.mark.parametrize("size", [(4, 4), (5, 3), (1, 7)])
@pytest.mark.parametrize(("side", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_a_convolution_as_a_matrix_product(side, stride, size):
    torch.manual_seed(0)
    stock = torch.nn.Conv2d(320, 320, side, stride, side // 2).requires_grad_(False)
    ours = copy.deepcopy(stock).to(memory_format=torch.channels_last)
    use_cpu_kernels(ours, torch.float32)
    assert isinstance(ours, FrozenConv2d)
    images = torch.randn(3, 320, *size, requires_grad=True)
    outputs = [layer(images) for layer in (ours, stock)]
    gradients = [torch.autograd.grad(output.square().sum(), images) for output in outputs]
    torch.testing.assert_close(*outputs, atol=1e-5, rtol=0)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)
