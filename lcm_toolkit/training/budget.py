"""Turning --max-steps and --max-minutes into steps and samples."""

import math
import time

import torch

from lcm_toolkit.methods.base_settings import MethodSettings
from lcm_toolkit.models.denoiser import Denoiser
from lcm_toolkit.models.families import Condition, Family
from lcm_toolkit.runtime.precision import synchronize
from lcm_toolkit.settings import TrainSettings

PASSES_PER_DECODE = 3


def passes_per_sample(settings: MethodSettings, family: Family) -> float:
    """What a step costs for each sample of its batch, in U-Net forward passes."""
    decodes = settings.decodes_per_sample if family.image_components else 0
    return settings.passes_per_sample + decodes * PASSES_PER_DECODE


class Budget:
    """The clock of one run's work, carried over from its earlier sittings."""

    def __init__(self, settings: TrainSettings, seconds_spent: float) -> None:
        self.settings = settings
        self.seconds = settings.max_minutes * 60 if settings.max_minutes else math.inf
        self._origin = time.monotonic() - seconds_spent

    @property
    def spent(self) -> float:
        return time.monotonic() - self._origin

    def total_steps(self, step: int, seconds_per_step: float, reserved_steps: float = 0) -> int:
        """Where the run will end at this pace. Every run takes at least one step."""
        affordable = step + max(0, (self.seconds - self.spent) / seconds_per_step - reserved_steps)
        return max(1, step, int(min(affordable, self.settings.max_steps or math.inf)))


@torch.no_grad()
def seconds_per_pass(teacher: Denoiser, noise: torch.Tensor, condition: Condition) -> float:
    """A warm forward pass over one sample, from which the pace of training is estimated."""
    timesteps = teacher.noisiest(len(noise))
    for _ in range(2):
        started = time.perf_counter()
        teacher(noise, timesteps, condition)
        synchronize(noise.device)
    return (time.perf_counter() - started) / len(noise)
