"""LCM and its samplers against the closed forms for Gaussian data."""

import pytest
import torch
from diffusers import DDIMScheduler, LCMScheduler
from gaussians import (
    CPU,
    STD,
    TEXT_MEAN,
    coefficients,
    guided_mean,
    ideal_student,
    ideal_teacher,
    normal,
    on_gaussians,
    schedule_for,
    std_at,
    text,
)
from hypothesis import given
from hypothesis import strategies as st

from lcm_toolkit.diffusion.randomness import SeededStream, Stream
from lcm_toolkit.diffusion.samplers import sample
from lcm_toolkit.diffusion.schedule import (
    PREDICTION_TYPES,
    Estimate,
    diffusion_schedule,
    lcm_schedule,
)
from lcm_toolkit.diffusion.solvers import ddim
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.lcm import LcmLora
from lcm_toolkit.methods.micro_batch import MicroBatch


@given(st.sampled_from(PREDICTION_TYPES), st.integers(0, 999), st.floats(1, 16))
def test_guided_teacher_is_the_gaussian_with_the_extrapolated_mean(prediction_type, step, scale):
    schedule = schedule_for(prediction_type)
    x, t, path = normal(8), schedule.levels[step].repeat(8), schedule.path
    estimate = ideal_teacher(schedule, scale).guided(x, t, text(8))
    alpha, sigma = coefficients(path, t)
    expected_noise = sigma * (x - alpha * guided_mean(scale)) / std_at(path, t) ** 2
    torch.testing.assert_close(estimate.noise, expected_noise)
    torch.testing.assert_close(path.mix(*estimate, t), x)


def residual(prediction_type, skip, student_scale, teacher_scale=4.0):
    schedule, paper = schedule_for(prediction_type), {"solver": "ddim", "noise_discount": 0}
    method = on_gaussians(LcmLora, schedule, teacher_scale, skip_steps=skip, loss="l2", **paper)
    method.networks.student = method.networks.target = ideal_student(
        schedule, guided_mean(student_scale)
    )
    clean, noise = normal(2, 256)
    start, guidance = torch.full((256,), 499), torch.full((256,), teacher_scale)
    loss = method.pair_loss(clean * STD + TEXT_MEAN, text(256), noise, start, guidance)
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
    schedule = lcm_schedule(LCMScheduler())
    samples = sample(
        ideal_student(schedule, TEXT_MEAN), schedule, normal(4, 400_000), schedule.grid(steps)
    )
    assert samples.mean().item() == pytest.approx(mean, abs=0.003)
    assert samples.std().item() == pytest.approx(STD, abs=0.003)


@pytest.mark.parametrize("zero_snr", [False, True])
def test_a_teachers_samples_follow_the_ideal_flow(zero_snr):
    schedule = diffusion_schedule(
        {"prediction_type": "v_prediction", "rescale_betas_zero_snr": zero_snr}
    )
    found = ideal_teacher(schedule).sample(normal(1, 64), text(64), schedule.grid(200))
    exact = ideal_student(schedule, TEXT_MEAN)(normal(64), schedule.levels[-1].repeat(64)).clean
    torch.testing.assert_close(found, exact, atol=0.02, rtol=0)


@given(st.sampled_from(PREDICTION_TYPES), st.integers(1, 30), st.booleans())
def test_a_teachers_samples_are_diffusers_dpm_solvers(prediction_type, steps, clip):
    schedule = diffusion_schedule({"prediction_type": prediction_type, "clip_sample": clip})
    teacher, stock, x = ideal_teacher(schedule), schedule.scheduler, normal(8)
    found = teacher.sample(x[None], text(8), schedule.grid(steps))
    stock.set_timesteps(steps)
    for timestep in stock.timesteps:
        x = stock.step(teacher.network(x, timestep.repeat(8), **text(8)), timestep, x).prev_sample
    torch.testing.assert_close(found, x, atol=1e-4, rtol=1e-4)


@given(st.sampled_from(PREDICTION_TYPES), st.integers(1, 49), st.booleans())
def test_teacher_step_is_diffusers_ddim(prediction_type, index, clip):
    schedule = schedule_for(prediction_type, clip_sample=clip)
    stock = DDIMScheduler(**schedule.config)
    stock.set_timesteps(50)
    (x, output), t = normal(2, 8), torch.tensor([index * 20 + 19])
    expected = stock.step(output, t.item(), x, use_clipped_model_output=True).prev_sample
    start, end = schedule.time(t), schedule.time(t - 20)
    here = schedule.clip(Estimate(*schedule.parameterization.split(output, x, start)), start)
    stepped = ddim(schedule.path, None, here, x, start, end)
    torch.testing.assert_close(stepped, expected, atol=1e-4, rtol=1e-4)


@given(st.sampled_from([1, 7, 10, 20, 50, 100, 250]))
def test_training_covers_every_timestep_that_sampling_or_a_skip_reaches(skip):
    method = on_gaussians(LcmLora, schedule_for(), 3.0, skip_steps=skip)
    method.pair_loss = lambda clean, condition, noise, start, guidance: set(start.tolist())
    random = SeededStream(0, Stream.TRAINING, range(12_000), CPU)
    trained = method.loss(MicroBatch(torch.zeros(12_000, 1), {}, random))
    sampler = LCMScheduler()
    sampler.set_timesteps(50)
    assert set(sampler.timesteps.tolist()) <= trained <= set(range(1000))
    assert {start - skip for start in trained if start >= skip} <= trained


@given(st.integers(0, 2**62), st.lists(st.integers(0, 10**9), min_size=2, max_size=6, unique=True))
def test_a_samples_randomness_ignores_its_batch(seed, numbers):
    together = SeededStream(seed, Stream.TRAINING, numbers, CPU).normal([5])
    alone = [SeededStream(seed, Stream.TRAINING, [number], CPU).normal([5]) for number in numbers]
    assert torch.equal(together, torch.cat(alone))
    assert not torch.equal(together[0], together[1])


def test_zero_snr_with_epsilon_is_refused():
    with pytest.raises(ToolkitError, match="zero terminal SNR"):
        schedule_for("epsilon", rescale_betas_zero_snr=True)
