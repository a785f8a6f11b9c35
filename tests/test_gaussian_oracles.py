"""LCM and its samplers against the closed forms for Gaussian data."""

from types import SimpleNamespace

import pytest
import torch
from diffusers import DDIMScheduler, LCMScheduler
from gaussians import (
    CPU,
    SPREAD,
    TEXT_MEAN,
    guided_mean,
    ideal_student,
    ideal_teacher,
    normal,
    schedule_for,
    spread_at,
    text,
)
from hypothesis import given
from hypothesis import strategies as st

from lcm_toolkit.diffusion.randomness import Randomness, Stream
from lcm_toolkit.diffusion.samplers import ddim_step, jump_and_renoise, lcm_scheduler, solve_ode
from lcm_toolkit.diffusion.schedule import PREDICTION_TYPES
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Turn
from lcm_toolkit.methods.lcm import LatentConsistency


@given(st.sampled_from(PREDICTION_TYPES), st.integers(0, 999), st.floats(1, 16))
def test_guided_teacher_is_the_gaussian_with_the_extrapolated_mean(prediction_type, step, scale):
    schedule = schedule_for(prediction_type)
    x, t = normal(8), torch.full((8,), step)
    estimate = ideal_teacher(schedule).guided(x, t, text(8), torch.full((8,), scale, dtype=x.dtype))
    alpha, sigma = schedule.coefficients(t)
    expected_noise = sigma * (x - alpha * guided_mean(scale)) / spread_at(schedule, t) ** 2
    torch.testing.assert_close(estimate.noise, expected_noise)
    torch.testing.assert_close(schedule.mix(*estimate, t), x)


def residual(prediction_type, skip, student_scale, teacher_scale=4.0):
    schedule = schedule_for(prediction_type)
    student = ideal_student(schedule, guided_mean(student_scale))
    networks = SimpleNamespace(
        schedule=schedule, teacher=ideal_teacher(schedule), student=student, target=student
    )
    method = LatentConsistency(
        SimpleNamespace(skip_steps=skip, solver="ddim", loss="l2", noise_discount=0), networks
    )
    clean, noise = normal(2, 256)
    start, guidance = torch.full((256,), 499), torch.full((256,), teacher_scale)
    loss = method.pair_loss(clean * SPREAD + TEXT_MEAN, text(256), noise, start, guidance)
    return loss.players["student"].mean().sqrt().item()


@pytest.mark.parametrize("prediction_type", PREDICTION_TYPES)
def test_halving_the_skip_quarters_the_ideal_students_residual(prediction_type):
    ratio = residual(prediction_type, 20, 4.0) / residual(prediction_type, 10, 4.0)
    assert ratio == pytest.approx(4, rel=0.05)


def test_guidance_means_guidance_scale_and_not_the_papers_w():
    right = residual("epsilon", 20, 4.0)
    assert min(residual("epsilon", 20, 3.0), residual("epsilon", 20, 5.0)) > 10 * right


@pytest.mark.parametrize(("steps", "mean"), [(4, 1.0), (1, 0.966)])
def test_lcm_sampling_of_the_ideal_student(steps, mean):
    schedule = schedule_for()
    scheduler = lcm_scheduler(schedule, 20)
    scheduler.set_timesteps(steps)
    student = ideal_student(schedule, TEXT_MEAN)
    samples = jump_and_renoise(student, schedule, normal(4, 400_000), scheduler.timesteps.tolist())
    assert samples.mean().item() == pytest.approx(mean, abs=0.003)
    assert samples.std().item() == pytest.approx(SPREAD, abs=0.003)


@pytest.mark.parametrize("zero_snr", [False, True])
def test_drawing_follows_the_ideal_flow(zero_snr):
    schedule = schedule_for("v_prediction", rescale_betas_zero_snr=zero_snr)
    teacher, noise, top = ideal_teacher(schedule), normal(64), torch.full((64,), 999)
    drawn = solve_ode(lambda x, t: teacher(x, t, text(64)), schedule, noise, steps=200)
    exact = ideal_student(schedule, TEXT_MEAN)(noise, top).clean
    torch.testing.assert_close(drawn, exact, atol=0.02, rtol=0)


@given(st.sampled_from(PREDICTION_TYPES), st.integers(1, 49), st.booleans())
def test_teacher_step_is_diffusers_ddim(prediction_type, index, clip):
    schedule = schedule_for(prediction_type, clip_sample=clip)
    stock = DDIMScheduler(**schedule.config)
    stock.set_timesteps(50)
    (x, output), t = normal(2, 8), torch.tensor([index * 20 + 19])
    expected = stock.step(output, t.item(), x, use_clipped_model_output=True).prev_sample
    stepped = ddim_step(
        lambda x, t: schedule.clip(schedule.estimate(output, x, t), x, t), schedule, x, t, t - 20
    )
    torch.testing.assert_close(stepped, expected, atol=1e-4, rtol=1e-4)


@given(st.sampled_from([1, 7, 10, 20, 50, 100, 250]))
def test_training_covers_every_timestep_that_sampling_or_a_skip_reaches(skip):
    settings = SimpleNamespace(skip_steps=skip, guidance=[3.0])
    method = LatentConsistency(settings, SimpleNamespace(schedule=schedule_for(), grid_spacing=20))
    method.pair_loss = lambda clean, condition, noise, start, guidance: set(start.tolist())
    random = Randomness(0, Stream.TRAINING, range(12_000), CPU)
    trained = method.loss(torch.zeros(12_000, 1), {}, random, Turn())
    sampler = LCMScheduler()
    sampler.set_timesteps(50)
    assert set(sampler.timesteps.tolist()) <= trained <= set(range(1000))
    assert {start - skip for start in trained if start >= skip} <= trained


@given(st.integers(0, 2**62), st.lists(st.integers(0, 10**9), min_size=2, max_size=6, unique=True))
def test_a_samples_randomness_ignores_its_batch(seed, numbers):
    together = Randomness(seed, Stream.TRAINING, numbers, CPU).normal([5])
    alone = [Randomness(seed, Stream.TRAINING, [number], CPU).normal([5]) for number in numbers]
    assert torch.equal(together, torch.cat(alone))
    assert not torch.equal(together[0], together[1])


def test_zero_snr_with_epsilon_is_refused():
    with pytest.raises(ToolkitError, match="zero terminal SNR"):
        schedule_for("epsilon", rescale_betas_zero_snr=True)
