"""Latent consistency distillation (arXiv 2310.04378, algorithm 1) and LCM-LoRA (2311.05556).

The student's consistency function f must give one answer all along the guided teacher's ODE:
the loss is d(f(x_t, t), f_target(x_s, s)), where the teacher steps from x_t to x_s.
"""

import math
from typing import Annotated, Literal

from pydantic import Field
lazy import torch
lazy from torch import Tensor

from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Method
from lcm_toolkit.methods.defaults import COMMON, BySize
from lcm_toolkit.settings import BY_MODEL, Count, Positive, TrainSettings
lazy from lcm_toolkit.diffusion.distances import huber, squared_error, whole_huber
lazy from lcm_toolkit.diffusion.samplers import consistency_output
lazy from lcm_toolkit.diffusion.schedule import Estimate
lazy from lcm_toolkit.diffusion.solvers import SOLVERS
lazy from lcm_toolkit.families import Condition, Family
lazy from lcm_toolkit.methods.micro_batch import Loss, MicroBatch
lazy from lcm_toolkit.pipelines.scheduling_flow_map import per_sample

# A schedule that ends at no signal must still train the timestep that sampling starts from.
LEAST_ALPHA = 0.05


class LcmSettings(TrainSettings):
    skip_steps: Count = BY_MODEL
    """Timesteps that the teacher crosses in one step: the paper's k."""
    solver: Literal["ddim", "heun"] = BY_MODEL
    """For that step. The paper's is ddim; heun is of second order, and calls the teacher twice."""
    loss: Literal["huber", "whole-huber", "l2"] = BY_MODEL
    """Distance to the target. The paper's is huber; whole-huber takes a sample as one vector."""
    noise_discount: Annotated[float, Field(ge=0, le=2)] = BY_MODEL
    """Where noise exceeds signal, divides the loss by their ratio to this power. The paper's: 0."""
    huber_c: Positive = 0.001
    """Width of the Huber loss's quadratic part."""


class LcmLora(Method):
    """Latent consistency distillation into a LoRA, at one fixed guidance."""

    name = "lcm-lora"
    Settings = LcmSettings
    defaults = COMMON.updated(
        always={"solver": "ddim", "loss": "huber", "noise_discount": 0.0},
        lora={"skip_steps": BySize(200, 20, 20)},
        full={"skip_steps": BySize(200, 100, 20), "ema_decay": BySize(0.5, 0.5, 0.95)},
    )

    def __init__(self, settings: LcmSettings, family: Family) -> None:
        super().__init__(settings, family)
        if settings.skip_steps >= (length := len(self.spec.schedule)):
            raise ToolkitError(f"--skip-steps must be below the {length} timesteps.")

    @property
    def forwards_per_sample(self) -> float:
        return 8 if self.settings.solver == "heun" else 6

    def loss(self, batch: MicroBatch) -> Loss:
        schedule, random, guidance = self.spec.schedule, batch.random, self.guidance
        # Train every level that sampling visits, and every one that a skip from them lands on.
        spacing = math.gcd(self.settings.skip_steps, schedule.grid_spacing)
        level = (random.integers(len(schedule) // spacing) + 1) * spacing - 1
        scale = random.uniform(guidance.low, guidance.high) if guidance.high > 1 else None
        noise = random.normal(batch.clean.shape[1:])
        return self.pair_loss(batch.clean, batch.condition, noise, level, scale)

    def pair_loss(
        self,
        clean: Tensor,
        condition: Condition,
        noise: Tensor,
        level: Tensor,
        scale: Tensor | None,
    ) -> Loss:
        """For given noise, starting levels and guidance scales."""
        networks, schedule = self.networks, self.spec.schedule
        t, s = schedule.time(level), schedule.time((level - self.settings.skip_steps).clamp(min=0))
        x = schedule.path.mix(clean, noise, t)

        def field(x: Tensor, t: Tensor) -> Estimate:
            return schedule.clip(networks.teacher.guided(x, t, condition, scale=scale), t)

        def consistent(estimate: Estimate, x: Tensor, t: Tensor) -> Tensor:
            timestep = per_sample(schedule.parameterization.timestep(t), x)
            return consistency_output(estimate.clean, x, timestep)

        # The targets come first, so that their activations are gone before the student's pile up.
        with torch.no_grad():
            stepped = SOLVERS[self.settings.solver](schedule.path, field, field(x, t), x, t, s)
            later = networks.target.guided(stepped, s, condition, scale=scale)
            target = consistent(schedule.clip(later, s), stepped, s)

        prediction = consistent(networks.student.guided(x, t, condition, scale=scale), x, t)
        distance = self._distance(prediction, target)
        if power := self.settings.noise_discount:
            alpha, sigma = schedule.path.coefficients(t)
            distance = distance * (alpha.clamp(min=LEAST_ALPHA) / sigma).clamp(max=1).to(x) ** power
        return Loss({"student": distance}, {"teacher": stepped, "student": distance})

    def _distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        if self.settings.loss == "huber":
            return huber(prediction, target, self.settings.huber_c)
        if self.settings.loss == "whole-huber":
            return whole_huber(prediction, target) / prediction.shape[1:].numel() ** 0.5
        return squared_error(prediction, target)


class Lcm(LcmLora):
    """Latent consistency distillation of all weights, with a guidance input."""

    name = "lcm"
    defaults = LcmLora.defaults.updated(
        always={"lora_rank": 0}, full={"guidance": BySize([1.0, 5.0], [1.0, 5.0], [6.0, 16.0])}
    )
