"""Teacher, student, target and critic, built from as few copies of the U-Net as the run allows."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lcm_toolkit.diffusion.randomness import seeded
from lcm_toolkit.diffusion.samplers import LCM_GRID_SIZE, SAMPLING_STEPS
from lcm_toolkit.diffusion.schedule import NoiseSchedule
from lcm_toolkit.models.denoiser import Denoiser, add_guidance_input, smooth_guidance_features
from lcm_toolkit.models.earlier_student import EarlierStudent
from lcm_toolkit.models.families import Family
from lcm_toolkit.models.lora import with_adapters
from lcm_toolkit.runtime.attention import kernel_for, set_attention
from lcm_toolkit.runtime.cpu_kernels import use_cpu_kernels
from lcm_toolkit.runtime.sharding import own_slice, shard
from lcm_toolkit.runtime.twins import Streamliner, can_fuse

Weights = dict[str, nn.Parameter]

# An epsilon network's errors reach its clean estimate times 1 / alpha: at most 15 in Stable
# Diffusion, but 157 at the end of DDPM's linear schedule.
MAX_ERROR_GAIN = 26


def _usual_spacing(schedule: NoiseSchedule) -> int:
    return math.gcd(len(schedule), max(1, len(schedule) // LCM_GRID_SIZE))


def grid_spacing(family: Family, settings: Any) -> int:
    """The gap between the timesteps that the student's LCMScheduler chooses from."""
    if settings.has_own_timesteps:
        return len(student_schedule(family, settings.lora_rank > 0)) // SAMPLING_STEPS
    return _usual_spacing(family.schedule)


def student_schedule(family: Family, uses_lora: bool) -> NoiseSchedule:
    """The teacher's schedule, less any last timesteps too noisy for an epsilon student.

    A LoRA file cannot set a scheduler, so it trains on all of them.
    """
    schedule = family.schedule
    if schedule.prediction_type != "epsilon" or (uses_lora and family.loads_lora_files):
        return schedule
    usable, spacing = int((schedule.alphas * MAX_ERROR_GAIN >= 1).sum()), _usual_spacing(schedule)
    return schedule.truncated(usable // spacing * spacing)


@dataclass
class Networks:
    teacher: Denoiser
    student: Denoiser
    target: Denoiser
    # A second denoiser that learns, for the methods that want one.
    critic: Denoiser | None
    schedule: NoiseSchedule
    grid_spacing: int
    trainable: Weights
    critic_weights: Weights
    # The target's own copies of the trainable weights, if it keeps a moving average.
    averaged: Weights
    ema_decay: float

    def update_target(self) -> None:
        if self.averaged:
            update: Any = get_ema_multi_avg_fn(self.ema_decay)
            update(
                *(list(map(own_slice, x.values())) for x in (self.averaged, self.trainable)), None
            )


def build_networks(
    family: Family,
    device: torch.device,
    dtype: torch.dtype,
    settings: Any,
    start: EarlierStudent | None,
) -> Networks:
    """`settings` are a method's. Frozen weights are held in `dtype`, trainable ones in fp32."""
    lora_rank, ema_decay, sharded = settings.lora_rank, settings.ema_decay, settings.fsdp
    span, mask = settings.guidance[-1] - settings.guidance[0], None
    if span:
        mask = smooth_guidance_features(span if settings.guidance_boost > 1 else 0)
    frozen = _placed(family.source.load("unet", dtype), device)

    def learner() -> Any:
        if lora_rank:
            return with_adapters(frozen, lora_rank, settings.lora_alpha)
        return family.source.load("unet").requires_grad_(True)

    with seeded(settings.seed):
        unets = {"student": learner()}
        if family.reads_text and not lora_rank:
            # Even at a fixed guidance: its presence stops stock pipelines guiding again.
            add_guidance_input(unets["student"]).requires_grad_(span > 0)
        if settings.has_critic_denoiser:
            unets["critic"] = learner()
        if start and lora_rank:
            start.fill_adapters(unets["student"], frozen, settings.lora_alpha / lora_rank)
        elif start:
            start.fill_weights(unets["student"], frozen, settings.usual_guidance, mask)
    if ema_decay:
        unets["target"] = copy.deepcopy(unets["student"]).requires_grad_(False)
    for unet in () if lora_rank else unets.values():
        (shard if sharded else _placed)(unet, device)

    weights = {role: trainable_weights(unet) for role, unet in unets.items()}
    if ema_decay:
        weights["target"] = {
            name: unets["target"].get_parameter(name) for name in weights["student"]
        }
    kernel = kernel_for(frozen, settings.attention, device, dtype)
    live = (weight for some in weights.values() for weight in some.values())
    streamliner = Streamliner(dtype, kernel, can_fuse(device), live)

    def denoiser(unet: Any, schedule: NoiseSchedule) -> Denoiser:
        if unet is frozen or not sharded:  # FSDP hooks into the very modules that it was given
            unet = streamliner.twin(unet)
        set_attention(unet, kernel)
        if device.type == "cpu" and dtype == torch.float32 and not sharded:
            use_cpu_kernels(unet)
        return Denoiser(unet, family, schedule.to(device), dtype)

    student = denoiser(unets["student"], student_schedule(family, lora_rank > 0))
    student.guidance_mask = None if mask is None else mask.to(device)
    target = replace(student)
    if ema_decay:
        target.unet = denoiser(unets["target"], student.schedule).unet
    return Networks(
        denoiser(frozen, family.schedule),
        student,
        target,
        denoiser(unets["critic"], family.schedule) if "critic" in unets else None,
        student.schedule,
        grid_spacing(family, settings),
        weights["student"],
        weights.get("critic", {}),
        weights.get("target", {}),
        ema_decay,
    )


def trainable_weights(network: nn.Module) -> Weights:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def _placed(unet: Any, device: torch.device) -> Any:
    return unet.to(device, memory_format=torch.channels_last)
