"""Turning --max-steps and --max-minutes into steps and samples."""

import math
import time

import torch

from lcm_toolkit.data.encoding import Encoder
from lcm_toolkit.runtime.precision import synchronize
from lcm_toolkit.settings import TrainSettings


class Budget:
    """The clock of one run's work. A resumed run carries it on."""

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
def seconds_per_forward(encoder: Encoder, count: int) -> float:
    """The teacher's warm time per sample in a batch of `count`, from which a pace is estimated."""
    teacher, condition = encoder.teacher, encoder.condition([""] * count)
    x = torch.zeros(count, *teacher.family.latent_shape(encoder.resolution), device=teacher.device)
    t = teacher.schedule.levels[-1].repeat(count).to(x.device)
    for _ in range(2):
        started = time.perf_counter()
        teacher(x, t, condition)
        synchronize(x.device)
    return (time.perf_counter() - started) / count
