"""Turning noise into samples, with many teacher steps or a few student ones."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lcm_toolkit.diffusion.schedule import Estimate, GridPoint, NoiseSchedule

# Takes x, its time, and the time at which the step ends.
type Denoise = Callable[[Tensor, Tensor, Tensor], Estimate]

# LCMScheduler's boundary condition.
TIMESTEP_SCALING, DATA_STD = 10.0, 0.5
# What DPM-Solver++ takes for alpha where there is no signal, as in diffusers.
LEAST_ALPHA = 2**-12


def consistency_output(clean: Tensor, x: Tensor, timestep: Any) -> Tensor:
    """LCM's c_skip * x + c_out * clean: x at timestep 0, and nearly `clean` elsewhere.

    `timestep` is a number, or a tensor that broadcasts over the images.
    """
    time = timestep * TIMESTEP_SCALING
    norm = time**2 + DATA_STD**2
    return DATA_STD**2 / norm * x + time / norm**0.5 * clean


def _log_snr_gain(start: GridPoint, end: GridPoint) -> float:
    return math.log(end.alpha / end.sigma * start.sigma / max(start.alpha, LEAST_ALPHA))


@torch.no_grad()
def sample(
    denoise: Denoise, schedule: NoiseSchedule, noises: Tensor, grid: Sequence[GridPoint]
) -> Tensor:
    """Step from the grid's first point to its last, as the schedule's own scheduler would.

    `noises` is (steps, batch, ...), though only samplers that restart read more than the first.
    DPM-Solver++ is the second-order multistep one (arXiv 2211.01095, algorithm 2).
    """
    x, sampler = noises[0] * math.hypot(grid[0].alpha, grid[0].sigma), schedule.sampler
    times = [torch.full((len(x),), p.t, dtype=torch.float64, device=x.device) for p in grid]
    earlier = x
    for step, (start, end) in enumerate(pairwise(grid)):
        estimate, t = denoise(x, times[step], times[step + 1]), times[step]
        estimate = estimate if sampler == "ddim" else schedule.clip(estimate, t)
        clean, noise = estimate
        if sampler == "lcm":
            clean = consistency_output(clean, x, start.timestep)
        if not end.t:
            return clean
        if sampler in ("restart", "lcm"):
            noise = noises[step + 1]
        elif sampler == "dpm-solver++" and step:
            reach = _log_snr_gain(start, end) / _log_snr_gain(grid[step - 1], start) / 2
            clean, noise = schedule.with_clean(estimate, clean + reach * (clean - earlier), t)
        x, earlier = torch.add(end.alpha * clean, noise, alpha=end.sigma), estimate.clean
    return x
