"""Latent consistency distillation (arXiv 2310.04378, Algorithm 1) and LCM-LoRA (2311.05556).

The student learns to give one answer all along each of the guided teacher's ODE trajectories.
Guidance here is a pipeline's guidance_scale; the papers' w is that minus one.
"""

import math

import torch
from torch import Tensor

from lcm_toolkit.diffusion.distances import huber, squared_error, whole_huber
from lcm_toolkit.diffusion.randomness import Draws
from lcm_toolkit.diffusion.samplers import SOLVER_STEPS, consistency_output
from lcm_toolkit.diffusion.schedule import Estimate
from lcm_toolkit.errors import ToolkitError
from lcm_toolkit.methods.base import Loss, Method, Turn
from lcm_toolkit.methods.settings import LcmSettings
from lcm_toolkit.models.families import Condition, Family
from lcm_toolkit.models.networks import student_schedule

# A schedule that ends at no signal must still train the timestep that sampling starts from.
LEAST_SIGNAL = 0.05


class LatentConsistency(Method):
    settings: LcmSettings

    @classmethod
    def check(cls, settings: LcmSettings, family: Family) -> None:
        schedule = student_schedule(family, settings.lora_rank > 0)
        if settings.skip_steps >= len(schedule):
            raise ToolkitError(f"--skip-steps must be below the {len(schedule)} timesteps.")

    def loss(self, clean: Tensor, condition: Condition, random: Draws, turn: Turn) -> Loss:
        # Train every timestep that sampling visits, and every one that a skip from them lands on.
        spacing = math.gcd(self.settings.skip_steps, self.networks.grid_spacing)
        start = (random.integers(len(self.networks.schedule) // spacing) + 1) * spacing - 1
        low, high = self.settings.guidance[0], self.settings.guidance[-1]
        guidance = random.uniform(low, high) if high > 1 else None
        return self.pair_loss(clean, condition, random.normal(clean.shape[1:]), start, guidance)

    def pair_loss(
        self,
        clean: Tensor,
        condition: Condition,
        noise: Tensor,
        start: Tensor,
        guidance: Tensor | None,
    ) -> Loss:
        networks, schedule = self.networks, self.networks.schedule
        end = (start - self.settings.skip_steps).clamp(min=0)
        noisy = schedule.mix(clean, noise, start)

        def taught(x: Tensor, timesteps: Tensor) -> Estimate:
            estimate = networks.teacher.guided(x, timesteps, condition, guidance)
            return schedule.clip(estimate, x, timesteps)

        # The targets come first, so that their activations are gone before the student's pile up.
        with torch.no_grad():
            stepped = SOLVER_STEPS[self.settings.solver](taught, schedule, noisy, start, end)
            later = networks.target(stepped, end, condition, guidance)
            target = consistency_output(schedule.clip(later, stepped, end).clean, stepped, end)

        estimate = networks.student(noisy, start, condition, guidance)
        prediction = consistency_output(estimate.clean, noisy, start)
        distance = self._distance(prediction, target)
        if power := self.settings.noise_discount:
            alpha, sigma = schedule.alphas[start], schedule.sigmas[start]
            distance = distance * (alpha.clamp(min=LEAST_SIGNAL) / sigma).clamp(max=1) ** power
        return Loss({"student": distance}, {"teacher": stepped, "student": distance})

    def _distance(self, prediction: Tensor, target: Tensor) -> Tensor:
        if self.settings.loss == "huber":
            return huber(prediction, target, self.settings.huber_c)
        if self.settings.loss == "whole-huber":
            return whole_huber(prediction, target) / prediction.shape[1:].numel() ** 0.5
        return squared_error(prediction, target)
