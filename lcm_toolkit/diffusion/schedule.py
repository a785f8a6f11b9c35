"""A model's time axis: its noise path, the levels that it was trained on, and how it is sampled.

Each schedule is read from the diffusers scheduler that samples the same way.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler, LCMScheduler
from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.pipelines.scheduling_few_step import flow_student_options
from lcm_toolkit.pipelines.scheduling_flow_map import (
    Cosine,
    FlowMapScheduler,
    Linear,
    NoisePath,
    Parameterization,
)

PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")
DIFFUSION_KEYS = (
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas"),
    *("rescale_betas_zero_snr", "prediction_type", "clip_sample", "clip_sample_range"),
)
SAMPLING_STEPS = 4
# LCMScheduler's default, which ComfyUI and A1111 also assume.
LCM_GRID_SIZE = 50


class Estimate(NamedTuple):
    """The two parts of x = alpha * clean + sigma * noise."""

    clean: Tensor
    noise: Tensor

    def first(self, count: int) -> Estimate:
        return Estimate(self.clean[:count], self.noise[:count])

    def where(self, rows: Tensor, other: Estimate) -> Estimate:
        """This one where `rows` is true, and elsewhere the other."""
        chosen = rows.view(-1, 1, 1, 1)
        return Estimate(
            self.clean.where(chosen, other.clean), self.noise.where(chosen, other.noise)
        )


class GridPoint(NamedTuple):
    """A sampling time, in plain numbers, so that a sampler never waits for the device."""

    t: float
    timestep: float
    alpha: float
    sigma: float


@dataclass(frozen=True)
class NoiseSchedule:
    scheduler: Any
    # What a model's files say of its noise, for digests and manifests.
    config: dict[str, Any]
    parameterization: Parameterization
    # The times of its training timesteps, from the least noisy. A flow map has only its two ends.
    levels: Tensor
    # Each step's start, for a number of steps.
    sampling_times: Callable[[int], Tensor]
    # `restart` jumps to data and adds fresh noise; `lcm` also applies LCM's boundary condition.
    sampler: Literal["ddim", "dpm-solver++", "restart", "lcm"]
    # The limit of clean values, for a model on pixels.
    clip_range: float | None = None
    # Whether the network is told where its jump ends.
    reads_end: bool = False
    # Sampling visits only every so many levels.
    grid_spacing: int = 1
    _levels: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.levels)

    @property
    def path(self) -> NoisePath:
        return self.parameterization.path

    def time(self, level: Tensor) -> Tensor:
        """The times of integer levels."""
        if level.device not in self._levels:
            self._levels[level.device] = self.levels.to(level.device)
        return self._levels[level.device][level]

    def grid(self, steps: int) -> list[GridPoint]:
        return self.points(self.sampling_times(steps))

    def points(self, starts: Tensor) -> list[GridPoint]:
        """Each step's start, and then the data."""
        t = torch.cat([starts, starts.new_zeros(1)])
        columns = torch.stack([t, self.parameterization.timestep(t), *self.path.coefficients(t)])
        return [GridPoint(*row) for row in columns.T.tolist()]

    def with_clean(self, estimate: Estimate, clean: Tensor, t: Tensor) -> Estimate:
        """The split of the same x that has another clean part."""
        a, b = self.path.coefficients_for(clean, t)
        return Estimate(clean, estimate.noise + a / b.clamp(min=1e-6) * (estimate.clean - clean))

    def clip(self, estimate: Estimate, t: Tensor) -> Estimate:
        if not (limit := self.clip_range):
            return estimate
        return self.with_clean(estimate, estimate.clean.clamp(-limit, limit), t)

    def output(self, estimate: Estimate, t: Tensor) -> Tensor:
        """The raw output that means `estimate`, for a teacher on its own path."""
        kind = self.parameterization.config.get("prediction_type")
        parts = {"epsilon": estimate.noise, "sample": estimate.clean}
        return parts[kind] if kind in parts else self.path.velocity(*estimate, t)


def diffusion_schedule(scheduler_config: Mapping[str, Any]) -> NoiseSchedule:
    """A diffusion teacher's, sampled by DPM-Solver++ from its last timestep."""
    given = {key: scheduler_config[key] for key in DIFFUSION_KEYS if key in scheduler_config}
    try:
        scheduler = LCMScheduler(**given)
    except NotImplementedError as error:
        name = given["beta_schedule"]
        raise ToolkitError(f"The noise schedule {name!r} is not supported.") from error
    if (kind := scheduler.config.prediction_type) not in PREDICTION_TYPES:
        raise ToolkitError(f"Prediction type {kind!r} is not supported.")
    if scheduler.alphas_cumprod[-1] == 0 and kind == "epsilon":
        raise ToolkitError(
            "The model's scheduler pairs zero terminal SNR with epsilon prediction, which "
            "cannot be sampled; correct its prediction_type."
        )
    schedule = lcm_schedule(scheduler)
    solver = DPMSolverMultistepScheduler(
        **{key: x for key, x in schedule.config.items() if not key.startswith("clip_sample")},
        timestep_spacing="trailing",
        steps_offset=1,
        thresholding=scheduler.config.clip_sample,  # capped at 1, this is plain clipping
    )

    def trailing(steps: int) -> Tensor:
        remaining = (len(schedule) - np.arange(steps) * (len(schedule) / steps)).round().clip(1)
        return schedule.levels[torch.from_numpy(remaining).long().unique_consecutive() - 1]

    return replace(schedule, scheduler=solver, sampling_times=trailing, sampler="dpm-solver++")


def lcm_schedule(scheduler: Any) -> NoiseSchedule:
    """Of an LCMScheduler. Its timesteps are points on the cosine path."""
    # By attribute, as the scheduler reads it: setting one leaves the item as it was.
    config = {key: getattr(scheduler.config, key) for key in DIFFUSION_KEYS}
    signal = scheduler.alphas_cumprod.cpu()
    angles = torch.atan2((1 - signal).sqrt().double(), signal.sqrt().double())
    network = {"angles": angles.tolist(), "prediction_type": config["prediction_type"]}

    def times(steps: int) -> Tensor:
        scheduler.set_timesteps(steps)
        return angles[scheduler.timesteps]

    return NoiseSchedule(
        scheduler,
        config,
        Parameterization(Cosine(1.0), network),
        angles,
        times,
        "lcm",
        clip_range=config["clip_sample_range"] if config["clip_sample"] else None,
        grid_spacing=len(angles) // scheduler.config.original_inference_steps,
    )


def shifted_times(steps: int, shift: float) -> Tensor:
    """Even steps u, at t = s u / (1 + (s - 1) u)."""
    even = torch.arange(steps, 0, -1, dtype=torch.float64) / steps
    return shift * even / (1 + (shift - 1) * even)


def rectified_flow_schedule(scheduler: Any) -> NoiseSchedule:
    """Of a FlowMatchEulerDiscreteScheduler, at the fixed shift that its students take.

    A teacher's pipeline may shift by the image's size instead, which its family knows.
    """
    config, length = scheduler.config, scheduler.config.num_train_timesteps
    if "shift" not in config:
        raise ToolkitError("A flow model needs a flow-matching scheduler.")
    shift = flow_student_options(config).get("shift", config.shift)
    times = partial(shifted_times, shift=shift)
    return NoiseSchedule(
        scheduler,
        {"num_train_timesteps": length, "shift": shift},
        Parameterization(Linear(1.0), {"path": "linear", "spread": 1.0, "time_scale": length}),
        times(length).flip(0),
        times,
        "restart" if config.stochastic_sampling else "ddim",
        grid_spacing=length // SAMPLING_STEPS,
    )


def flow_map_schedule(scheduler: FlowMapScheduler) -> NoiseSchedule:
    config = scheduler.config
    return NoiseSchedule(
        scheduler,
        config.network,
        scheduler.network,
        torch.tensor([config.first, config.last], dtype=torch.float64),
        scheduler.sampling_times,
        "restart" if config.restarts else "ddim",
        clip_range=config.clip_range,
        reads_end=config.reads_end,
    )
