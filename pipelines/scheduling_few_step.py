"""LCMScheduler, plus what the student was trained for."""

from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, LCMScheduler, SchedulerMixin

# Stock schedulers carry config keys with a leading underscore along without complaint.
STUDENT_KEY = "_student"
# The fewest noise levels that an image-to-image strength chooses from.
STRENGTH_LEVELS = 50
USUAL_TRAINING = {"steps": 4, "guidance_scale": 8.0}
# For students of a teacher whose shift depends on the image's size.
USUAL_SHIFT = 3.0


class FewStepScheduler(LCMScheduler):
    """Steps exactly as LCMScheduler does, so that stock classes give the same images."""

    @classmethod
    def replacing(cls, scheduler: SchedulerMixin, *, on_latents: bool) -> SchedulerMixin:
        """Take over a teacher's noise schedule, the values it left at default included.

        A sampler of another kind that was chosen for the student stays.
        """
        is_chosen = STUDENT_KEY in scheduler.config and not isinstance(scheduler, LCMScheduler)
        if is_chosen or follows_path(scheduler):
            return scheduler
        config = {k: v for k, v in scheduler.config.items() if k != "_use_default_values"}
        if is_flow(scheduler):
            return FlowMatchEulerDiscreteScheduler.from_config(
                config | flow_student_options(config)
            )
        if on_latents:
            config |= {"clip_sample": False, "thresholding": False}
        return cls.from_config(config)


def follows_path(scheduler: Any) -> bool:
    """By name, since diffusers loads a repository's own copy of the class."""
    return type(scheduler).__name__ == "FlowMapScheduler"


def is_flow(scheduler: Any) -> bool:
    return isinstance(scheduler, FlowMatchEulerDiscreteScheduler)


def flow_student_options(config: Any) -> dict[str, Any]:
    """What a flow student changes in its teacher's scheduler: fresh noise, and one set of times."""
    options: dict[str, Any] = {"stochastic_sampling": True}
    if config.get("use_dynamic_shifting"):
        options |= {"use_dynamic_shifting": False, "shift": USUAL_SHIFT}
    return options | ({"shift_terminal": None} if config.get("shift_terminal") else {})


def even_steps(scheduler: Any, steps: int) -> dict[str, Any]:
    """A flow pipeline's argument for even steps. Without it, SD3's wastes its last one."""
    return {"sigmas": [1 - step / steps for step in range(steps)]} if is_flow(scheduler) else {}


def is_turbo(scheduler: Any) -> bool:
    """SD-Turbo and SDXL-Turbo can be told from their teachers only by their scheduler."""
    config = scheduler.config
    is_euler = type(scheduler).__name__.startswith("Euler")
    return is_euler and (config.timestep_spacing, config.prediction_type) == ("trailing", "epsilon")


def training_of(scheduler: SchedulerMixin) -> dict[str, Any]:
    """The student's `steps`, `resolution`, `guidance_scale` and `guidance_range`, where known."""
    return USUAL_TRAINING | scheduler.config.get(STUDENT_KEY, {})


def start_part_way(scheduler: Any, steps: int, strength: float, device: Any) -> bool:
    """Spread the steps over the least noisy `strength` of the schedule, as LCM pipelines do.

    There are fewer steps only where fewer noise levels remain. False for an unknown scheduler.
    """
    strength, config = max(strength, 1.001 / STRENGTH_LEVELS), scheduler.config
    if follows_path(scheduler):
        scheduler.set_timesteps(steps, device, strength)
    elif "original_inference_steps" in config:
        levels, length = config.original_inference_steps, config.num_train_timesteps
        if strength < 1 and levels < STRENGTH_LEVELS:  # a finer grid that holds the student's own
            finer = (n for n in range(STRENGTH_LEVELS, length) if n % levels == length % n == 0)
            levels = next(finer, length)
        steps = min(steps, int(levels * strength))
        scheduler.set_timesteps(steps, device, original_inference_steps=levels, strength=strength)
    elif is_turbo(scheduler):
        length = config.num_train_timesteps
        scheduler.set_timesteps(length, device)
        remaining = (length * strength * torch.arange(steps, 0, -1) / steps).round().clamp(min=1)
        places = (length - remaining.long()).unique().tolist()
        scheduler.timesteps = scheduler.timesteps[places]
        scheduler.sigmas = scheduler.sigmas[[*places, length]]
    else:
        return False
    return True
