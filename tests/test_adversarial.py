"""ADD and DMD2: closed forms, who learns from what, and whole runs."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch
from diffusers import DiffusionPipeline, LCMScheduler
from gaussians import (
    EMPTY_MEAN,
    TEXT_MEAN,
    coefficients,
    guided_mean,
    normal,
    on_gaussians,
    schedule_for,
    std_at,
    text,
)
from hypothesis import given
from hypothesis import strategies as st
from support import (
    PROMPTS,
    ROOT,
    assert_same_to_rounding,
    at_step,
    build,
    flags,
    generated,
    in_two_processes,
    last_checkpoint,
    micro_batch,
    seeded,
)
from torch import nn
from torch.nn import functional
from transformers import Dinov2Model

from lcm_toolkit import ToolkitError, load, train
from lcm_toolkit.cli import main
from lcm_toolkit.diffusion.augmentation import CHOICES, augmented
from lcm_toolkit.diffusion.randomness import RecordedStream, SeededStream, Stream
from lcm_toolkit.errors import Interrupted
from lcm_toolkit.files import read_json, read_json_lines
from lcm_toolkit.methods import training_settings
from lcm_toolkit.methods.add import Add, head_logits, r1_penalty
from lcm_toolkit.methods.base import Progress
from lcm_toolkit.methods.dmd2 import Dmd2, matching_gradient
from lcm_toolkit.methods.micro_batch import MicroBatch, Turn
from lcm_toolkit.models.dino import DinoFeatures
from lcm_toolkit.models.discriminators import SpectralConv
from lcm_toolkit.training.plan import Plan
from lcm_toolkit.training.validation import Validator

CPU = torch.device("cpu")
both_methods = pytest.mark.parametrize("name", ["add", "dmd2"])


SCHEDULE = schedule_for()
PATH = SCHEDULE.path


def one_loss(method, encoder):
    clean = torch.randn(8, *encoder.family.latent_shape(encoder.resolution), generator=seeded())
    random = SeededStream(0, Stream.TRAINING, range(8), CPU)
    return method.loss(
        micro_batch(method, clean, encoder.condition((PROMPTS * 2)[:8]), random, Progress(0, 1))
    )


@pytest.mark.parametrize("weighting", ["exponential", "sds"])
@pytest.mark.parametrize("timestep", [100, 700])
def test_distillation_alone_pulls_towards_the_guided_mode(weighting, timestep):
    method = on_gaussians(Add, SCHEDULE, 3.0, weighting=weighting, distil_in="latents")
    half, t = normal(8), torch.full((16,), timestep)
    latents = torch.full((16, 1, 1, 1), 0.3, dtype=torch.float64, requires_grad=True)
    method.distillation(latents, None, text(16), t, torch.cat([half, -half])).sum().backward()
    alpha, sigma = coefficients(PATH, SCHEDULE.levels[timestep])
    weight = alpha if weighting == "exponential" else alpha * sigma / 2
    expected = (0.3 - guided_mean(3.0)) * sigma**2 / std_at(PATH, SCHEDULE.levels[timestep]) ** 2
    assert latents.grad.mean().item() == pytest.approx((2 * weight * expected).item(), rel=1e-6)


@pytest.mark.parametrize("timestep", [199, 200])
def test_nfsd_gradient_is_its_residual(timestep):
    method = on_gaussians(Add, SCHEDULE, 3.0, weighting="nfsd", distil_in="latents")
    method.poor = {"mean": torch.tensor([-2.0], dtype=torch.float64)}
    (latents, noise), t = normal(2, 8), torch.full((8,), timestep)
    method.distillation(latents.requires_grad_(), None, text(8), t, noise).sum().backward()
    t = SCHEDULE.time(t)
    alpha, sigma = coefficients(PATH, t)
    null, poor, wanted = (
        sigma * (PATH.mix(latents, noise, t) - alpha * mean) / std_at(PATH, t) ** 2
        for mean in (EMPTY_MEAN, -2.0, TEXT_MEAN)
    )
    correction = null if timestep < 200 else null - poor
    torch.testing.assert_close(latents.grad, sigma**2 * (correction + 3 * (wanted - null)))


def test_a_linear_heads_r1_is_its_squared_weight_norm():
    class Linear(nn.Linear):
        def forward(self, tokens, condition):
            return super().forward(tokens.flatten(1))

    heads = nn.ModuleList([Linear(6, 1), Linear(6, 1)])
    features = [torch.randn(3, 2, 3, requires_grad=True) for _ in heads]
    expected = sum(head.weight.square().sum() for head in heads).expand(3)
    torch.testing.assert_close(r1_penalty(head_logits(heads, features, None), features), expected)


@given(st.floats(-3, 3), st.integers(0, 959))
def test_matching_gradient_is_the_gap_between_two_gaussians(own_mean, offset):
    method = on_gaussians(Dmd2, SCHEDULE, adversarial_weight=0)
    teacher = method.teacher
    own = {"mean": torch.full((8,), own_mean, dtype=torch.float64)}
    method.frozen_critic = SimpleNamespace(with_features=lambda x, t, _: (teacher(x, t, own), x))
    method.frozen_head = torch.flatten
    (latents, noise), t = normal(2, 8), torch.full((8,), 20 + offset)
    loss, real = method.student_loss(
        latents.requires_grad_(), MicroBatch(None, text(8), RecordedStream([t - 20, noise]))
    )
    loss.sum().backward()
    t = SCHEDULE.time(t)
    gap = (own_mean - TEXT_MEAN) * coefficients(PATH, t)[1] ** 2 / std_at(PATH, t) ** 2
    torch.testing.assert_close(latents.grad, gap / (latents - real).abs())


def test_matching_gradient_is_zero_where_the_teacher_agrees_exactly():
    same = normal(2)
    assert not matching_gradient(same, same + 1, same).any()


def test_backward_simulation_is_sampling(quick_for, tmp_path):
    method, encoder = build("dmd2", **quick_for("dmd2", tmp_path))
    noises, condition = (
        torch.randn(2, 4, 4, 8, 8, generator=seeded()),
        encoder.condition(PROMPTS[:2]),
    )
    found = method.generate(
        MicroBatch(noises[:, 0], condition, RecordedStream([noises]), Turn(variant=3))
    )
    student = method.networks.student
    expected = student.sample(noises.transpose(0, 1), condition, student.schedule.grid(4))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("share", "counts"), [(0.25, [3, 3, 3, 3]), (0.5, [6, 2, 2, 2])])
def test_dmd2_rotates_through_the_sampling_steps(share, counts):
    method = on_gaussians(Dmd2, SCHEDULE, one_step_share=share, critic_steps=5)
    for turns in zip(*(method.turns(Progress(step, 12)) for step in range(12)), strict=True):
        assert [sum(turn.variant == visit for turn in turns) for visit in range(4)] == counts


def test_spectral_norm_tends_to_one():
    torch.manual_seed(0)
    layer = SpectralConv(6, 5, 1, bias=False)
    for _ in range(100):
        layer.refine()
    assert torch.linalg.matrix_norm(layer(torch.eye(6)[None])[0], 2).item() == pytest.approx(
        1, 1e-4
    )


def test_dino_taps_are_the_stock_models(tiny_dino):
    pixels = torch.rand(2, 3, 28, 28, generator=seeded())
    taps, whole = DinoFeatures(str(tiny_dino), 28, CPU, torch.float32)(pixels * 2 - 1)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    stock = Dinov2Model.from_pretrained(tiny_dino)((pixels - mean) / std, output_hidden_states=True)
    expected = [(x[:, 1:] + x[:, :1]).mT for x in stock.hidden_states]
    torch.testing.assert_close((taps, whole), (expected, stock.pooler_output))


def test_augmentation_crops_moves_and_cuts():
    pixels = torch.rand(1, 3, 32, 48, generator=seeded())

    def with_choices(**changed):
        choices = torch.tensor([0, 0, 0.9, 0.5, 0.5, 0.5, 0.5, 0.5, 9, 9])  # a plain resize
        for index, value in changed.items():
            choices[int(index[1:])] = value
        assert len(choices) == CHOICES
        return augmented(pixels, 16, choices[None])

    plain = functional.avg_pool2d(pixels, (2, 3))
    torch.testing.assert_close(with_choices(), plain)
    torch.testing.assert_close(with_choices(c0=0.5, c1=1, c2=0), pixels[..., 8:24, 32:])
    torch.testing.assert_close(with_choices(c6=1), functional.pad(plain[:, :, 2:], (0, 0, 0, 2)))
    torch.testing.assert_close(with_choices(c3=0.75), plain + 0.25)
    assert (with_choices(c8=0.5, c9=0.25)[0, 0] == 0).nonzero().float().mean(0).tolist() == [8, 4]


@both_methods
@pytest.mark.parametrize(("family", "rank"), [("sd", 4), ("sdxl", 0), ("pixel", 4)])
def test_neither_players_loss_reaches_the_other(quick_for, tmp_path, name, family, rank):
    alone = {"distillation_weight": 0} if name == "add" else {}  # so, through decoder and DINOv2
    method, encoder = build(name, **quick_for(name, tmp_path, family, lora_rank=rank, **alone))
    for loser, loss in one_loss(method, encoder).players.items():
        for player, weights in method.players.items():
            found = torch.autograd.grad(
                loss.sum(), [*weights.values()], retain_graph=True, allow_unused=True
            )
            if player == loser:
                assert all(x is not None and x.isfinite().all() for x in found)
                assert sum(bool(x.any()) for x in found) > len(found) / 3
            else:
                assert all(x is None for x in found)


def test_dmd2_holds_its_frozen_weights_once(quick_for, tmp_path):
    networks = build("dmd2", **quick_for("dmd2", tmp_path))[0].networks
    teacher, student, critic = (
        {p.data_ptr() for p in denoiser.network.parameters() if not p.requires_grad}
        for denoiser in (networks.teacher, networks.student, networks.critic)
    )
    assert teacher == student == critic


@both_methods
def test_checkpointing_and_decoding_in_parts_change_no_gradient(
    quick_for, tmp_path, monkeypatch, name
):
    method, encoder = build(name, **quick_for(name, tmp_path))
    weights, gradients = [p for some in method.players.values() for p in some.values()], []
    for _ in range(2):
        loss = sum(x.sum() for x in one_loss(method, encoder).players.values())
        gradients.append(torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights)]))
        method.checkpoint_gradients()
        monkeypatch.setattr("lcm_toolkit.models.autoencoder.TRACKED_PIXELS", 3 * 16**2)
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


@both_methods
@pytest.mark.parametrize(("family", "rank", "precision"), [("sdxl", 0, "no"), ("sd-v", 4, "fp16")])
def test_both_players_resume_exactly(
    quick_for, images, tmp_path, monkeypatch, name, family, rank, precision
):
    settings = quick_for(name, None, family, data=images, lora_rank=rank, mixed_precision=precision)
    settings |= {"max_steps": 14 if precision == "fp16" else 5, "batch_size": 2}
    whole = train(name, **settings | {"output": tmp_path / "whole"})
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 1, lambda: os.kill(os.getpid(), signal.SIGTERM))
        train(name, **settings | {"output": tmp_path / "parts"})
    parts = train(name, **settings | {"output": tmp_path / "parts"})
    for part in ("student", "critic", "optimiser", "critic_optimiser"):
        torch.testing.assert_close(
            *(last_checkpoint(x, part) for x in (whole, parts)), rtol=0, atol=0
        )
    assert {"real_logit", "fake_logit", "critic_loss"} < read_json_lines(whole / "metrics.jsonl")[
        0
    ].keys()


@pytest.mark.slow
def test_two_processes_train_both_players_as_one(quick_for, tmp_path):
    # One sample at a time, since ADD's heads normalise over those of a micro-batch.
    settings = quick_for("add", None, batch_size=3, device_batch_size=1, max_steps=2)
    in_two_processes(ROOT / "train" / "add.py", *flags(settings | {"output": tmp_path / "two"}))
    one = train("add", **settings | {"output": tmp_path / "one"})
    for part in ("student", "critic"):
        assert_same_to_rounding(one, tmp_path / "two", part)


@pytest.mark.parametrize(
    ("family", "timesteps", "expected"),
    [
        ("sd", "lcm", [999, 759, 499, 259]),
        ("sd", "paper", [999, 749, 499, 249]),
        ("pixel", "paper", [799, 599, 399, 199]),
    ],
)
def test_a_loaded_student_visits_the_timesteps_it_was_trained_on(
    quick_for, tmp_path, family, timesteps, expected
):
    settings = quick_for("add", tmp_path / "run", family, timesteps=timesteps, max_steps=1)
    assert [point.timestep for point in build("add", **settings)[0].grid[:-1]] == pytest.approx(
        expected
    )
    pipeline = load(train("add", **settings))
    generated(pipeline, *["a fox"] * (family == "sd"))
    assert pipeline.scheduler.timesteps.tolist() == expected


@both_methods
def test_the_lora_is_a_drop_in_for_an_lcm_lora(quick_for, teachers, tmp_path, name):
    settings = quick_for(name, tmp_path, "sdxl", learning_rate=3e-3)
    run, (method, encoder) = train(name, **settings), build(name, **settings)
    for key, weight in last_checkpoint(run).items():
        method.networks.trainable[key].data.copy_(weight)
    generator = seeded()
    noises = torch.stack([torch.randn(1, 4, 8, 8, generator=generator) for _ in range(4)])
    trained = method.networks.student.sample(noises, encoder.condition(["a fox"]), method.grid)

    stock = DiffusionPipeline.from_pretrained(teachers["sdxl"])
    stock.scheduler = LCMScheduler.from_config(stock.scheduler.config)
    options = {"num_inference_steps": 4, "guidance_scale": 1.0, "output_type": "latent"}
    assert (stock("a fox", generator=seeded(), **options).images - trained).abs().max() > 0.1
    stock.load_lora_weights(run)
    found = stock("a fox", generator=seeded(), **options).images
    torch.testing.assert_close(found, trained, rtol=1e-4, atol=2e-3)


def test_the_heads_can_read_prompts_with_open_clip(quick_for, tiny_clip, tmp_path):
    run = train("add", **quick_for("add", tmp_path / "run", clip_model=tiny_clip, weighting="nfsd"))
    assert last_checkpoint(run, "critic")["head.0.condition.weight"].shape[1] == 16 + 8
    with pytest.raises(ToolkitError, match="Cannot load local-dir"):
        train("add", **quick_for("add", tmp_path / "bad", clip_model=f"local-dir:{tmp_path}/none"))


def test_a_collapsed_ending_is_neither_best_nor_exported(quick_for, tmp_path, monkeypatch):
    few_steps, now = Validator._few_steps, {}

    def collapsing(self, role, *arguments):
        row, latents = few_steps(self, role, *arguments)
        if role == "student" and row.scores and now.pop("late" if row.steps == 1 else "", False):
            return row, latents[:1].expand_as(latents)
        row.scores = {"patch_distance": 0.0} if now and row.scores else row.scores
        return row, latents

    monkeypatch.setattr(Validator, "_few_steps", collapsing)
    at_step(monkeypatch, 3, lambda: now.update(late=True))
    run = train("dmd2", **quick_for("dmd2", tmp_path / "run", max_steps=4, validate_every=2))
    early, late = (row for row in read_json_lines(run / "metrics.jsonl") if "diversity" in row)
    assert early["diversity"] > 0.5 and late["diversity"] == late["patch_distance"] == 0
    assert read_json(run / "student.json")["step"] == 2
    assert (
        read_json(run / "metrics.json")["rows"][-1]["scores"]["patch_distance"]
        == early["patch_distance"]
    )
    for choice, step in (([], 2), (["--checkpoint", "best"], 2), (["--checkpoint", "last"], 4)):
        output = tmp_path / f"export{'-'.join(choice)}"
        main(["export", str(run), "--format", "lora", "--output", str(output), *choice])
        assert read_json(output / "student.json")["step"] == step
        assert ("has collapsed" in (output / "README.md").read_text()) == (step == 4)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("add", {"discriminator_size": 64}, "multiple of 14"),
        ("add", {"discriminator": "bundled"}, "not a DINOv2"),
        ("add", {"adversarial_weight": 0, "distillation_weight": 0}, "both be 0"),
        ("add", {"family": "pixel", "weighting": "nfsd"}, "takes prompts"),
        ("dmd2", {"guidance": [2, 4], "lora_rank": 0}, "not a range"),
        ("dmd2", {"ema_decay": 0.9, "lora_rank": 0}, "no target network"),
    ],
)
def test_impossible_settings_say_why(quick_for, tmp_path, name, changes, message):
    with pytest.raises(ToolkitError, match=message):
        Plan(training_settings(name, **quick_for(name, tmp_path, **changes)))
