"""Turning noise into samples, with many teacher steps or a few student ones."""

from collections.abc import Callable

import torch
from diffusers import DPMSolverMultistepScheduler, LCMScheduler
from torch import Tensor

from lcm_toolkit.diffusion.schedule import Estimate, NoiseSchedule, per_sample

type Denoise = Callable[[Tensor, Tensor], Estimate]

# LCMScheduler's defaults, which ComfyUI and A1111 also assume.
LCM_GRID_SIZE = 50
TIMESTEP_SCALING = 10.0
DATA_SPREAD = 0.5
SAMPLING_STEPS = 4


def lcm_scheduler(schedule: NoiseSchedule, grid_spacing: int) -> LCMScheduler:
    """The stock scheduler that samples a student trained on multiples of `grid_spacing`."""
    return LCMScheduler(
        **schedule.config, original_inference_steps=len(schedule) // grid_spacing, steps_offset=1
    )


def dpm_solver(schedule: NoiseSchedule, **changes: str) -> DPMSolverMultistepScheduler:
    """DPM-Solver++ from the last timestep. Its thresholding, capped at 1, is plain clipping."""
    options = {
        "timestep_spacing": "trailing",
        "steps_offset": 1,
        "thresholding": schedule.config["clip_sample"],
    }
    config = {k: v for k, v in schedule.config.items() if not k.startswith("clip_sample")}
    return DPMSolverMultistepScheduler(**config | options | changes)


def consistency_output(clean: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
    """LCM's boundary condition: the identity at timestep 0, and nearly `clean` elsewhere."""
    time = per_sample(timesteps).to(clean.dtype) * TIMESTEP_SCALING
    norm = time.square() + DATA_SPREAD**2
    return DATA_SPREAD**2 / norm * noisy + time / norm.sqrt() * clean


def ddim_step(
    denoise: Denoise, schedule: NoiseSchedule, noisy: Tensor, start: Tensor, end: Tensor
) -> Tensor:
    return schedule.mix(*denoise(noisy, start), end)


def heun_step(
    denoise: Denoise, schedule: NoiseSchedule, noisy: Tensor, start: Tensor, end: Tensor
) -> Tensor:
    """A DDIM step, corrected to second order by the estimate at its end.

    It averages over the schedule's angle, which unlike sigma / alpha stays small near pure noise.
    """
    first = denoise(noisy, start)
    stepped = schedule.mix(*first, end)
    change = schedule.velocity(denoise(stepped, end), end) - schedule.velocity(first, end)
    return stepped + (schedule.angles(end) - schedule.angles(start)) / 2 * change


SOLVER_STEPS = {"ddim": ddim_step, "heun": heun_step}


@torch.no_grad()
def solve_ode(denoise: Denoise, schedule: NoiseSchedule, noise: Tensor, steps: int) -> Tensor:
    """Follow the probability-flow ODE from the last timestep with DPM-Solver++."""
    solver = dpm_solver(schedule, prediction_type="sample")
    solver.set_timesteps(steps)
    sample = noise
    for timestep in solver.timesteps:
        timesteps = torch.full((len(sample),), int(timestep), device=sample.device)
        sample = solver.step(denoise(sample, timesteps).clean, timestep, sample).prev_sample
    return sample


@torch.no_grad()
def jump_and_renoise(
    denoise: Denoise, schedule: NoiseSchedule, noises: Tensor, visited: list[int]
) -> Tensor:
    """LCM sampling. `noises[i]` is the noise that visit `i` starts from."""
    sample = noises[0]
    for visit, timestep in enumerate(visited):
        timesteps = torch.full((len(sample),), timestep, device=sample.device)
        noisy = schedule.mix(sample, noises[visit], timesteps) if visit else sample
        clean = schedule.clip(denoise(noisy, timesteps), noisy, timesteps).clean
        sample = consistency_output(clean, noisy, timesteps)
    return sample
